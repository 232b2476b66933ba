use std::fmt;

/// What [`verify`](super::verify()) found.
#[derive(Debug)]
pub struct Report {
    /// The layer, its sizes and the device.
    pub(super) subject: String,
    pub(super) runs: Vec<Run>,
}

#[derive(Debug)]
pub(super) struct Run {
    pub(super) tokens: usize,
    pub(super) from_logits: bool,
    /// How wide the allowed ranges were, or what lay outside them.
    pub(super) outcome: Result<f64, String>,
}

impl Report {
    /// Whether every element of every run was within its bound.
    pub fn passed(&self) -> bool {
        self.runs.iter().all(|run| run.outcome.is_ok())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n tokens  route   result", self.subject)?;
        for Run { tokens, from_logits, outcome } in &self.runs {
            write!(f, "{tokens:>7}  {:<6}  ", if *from_logits { "logits" } else { "top-k" })?;
            match outcome {
                Ok(tolerance) => writeln!(f, "ok, with bounds of ±{:.2}%", 100.0 * tolerance)?,
                Err(problem) => writeln!(f, "FAILED: {}", problem.replace('\n', "\n       "))?,
            }
        }
        match self.runs.iter().filter(|run| run.outcome.is_err()).count() {
            0 => write!(f, "passed: every element is within its rounding bound"),
            failed => write!(f, "FAILED in {failed} of {} runs", self.runs.len()),
        }
    }
}
