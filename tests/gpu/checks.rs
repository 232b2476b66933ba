//! Many checks in one test.

use crate::Outcome;

/// Failures that are printed in full.
const DETAILED: usize = 3;

/// Keeps going after a failure, since which launches fail shows which kernel is at fault.
#[derive(Default)]
pub struct Checks {
    failures: usize,
}

impl Checks {
    /// Prints one line, of which each entry appears before its launch in case that never returns.
    pub fn line<T: std::fmt::Display>(
        &mut self,
        title: &str,
        entries: impl IntoIterator<Item = T>,
        mut check: impl FnMut(T) -> Outcome,
    ) -> Outcome {
        print!("{title}:");
        let mut details = String::new();
        for entry in entries {
            let name = entry.to_string();
            print!(" {name}");
            std::io::Write::flush(&mut std::io::stdout())?;
            let Err(error) = check(entry) else { continue };
            print!("=FAILED");
            if error.is::<nibble_moe::Error>() {
                println!("{details}");
                return Err(error);
            }
            self.failures += 1;
            if self.failures <= DETAILED {
                details += &format!("\nat {name}: {error}");
            }
        }
        println!("{details}");
        Ok(())
    }

    pub fn outcome(self) -> Outcome {
        if self.failures == 0 {
            Ok(())
        } else {
            Err(format!("{} checks failed", self.failures).into())
        }
    }
}
