//! Random declarations against the CPU device. Each test takes a run of seeds, so that many
//! compile at once without a CUDA context for each.

use std::{
    env,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use nibble_moe::{Device, Verifier};

use crate::{Outcome, Test, arch_of, child, output_of};

#[path = "../support/random/mod.rs"]
mod declarations;
use declarations::Case;

const MOST_TESTS: u64 = 32;
/// Where a test goes on from, in a process that follows a failure.
const RESUME: &str = "NIBBLE_MOE_TEST_RESUME_AT";
/// Far longer than it takes to compile a case's kernels.
const HANG: Duration = Duration::from_secs(180);

pub fn tests() -> Vec<Test> {
    let seeds = declarations::seeds(16);
    let each = (seeds.end - seeds.start).div_ceil(MOST_TESTS).max(1);
    let test = |first: u64| {
        let run = first..seeds.end.min(first + each);
        let name = format!("random::seeds_{first}_to_{}", run.end - 1);
        Test::new(name.clone(), move |device| verify_all(&name, run.clone(), device))
    };
    seeds.clone().step_by(each as usize).map(test).collect()
}

/// A failure may have ruined the context, so the seeds after it get a new process.
fn verify_all(test: &str, seeds: Range<u64>, device: &Device) -> Outcome {
    let first = env::var(RESUME).map_or(Ok(seeds.start), |seed| seed.parse())?;
    for seed in first..seeds.end {
        let case = Case::new(seed, arch_of(device));
        let Err(problem) = verify(&case, device) else { continue };
        let mut rest = child(test);
        let later = output_of(rest.env(RESUME, (seed + 1).to_string())).err();
        let later = later.map_or(String::new(), |failures| failures.to_string());
        return Err(format!("{case}{problem}\n\n{later}").into());
    }
    Ok(())
}

fn verify(case: &Case, device: &Device) -> Outcome {
    let (_running, done) = mpsc::channel::<()>();
    let shown = case.to_string();
    thread::spawn(move || {
        if done.recv_timeout(HANG) == Err(RecvTimeoutError::Timeout) {
            eprintln!(
                "{shown}has not finished after {HANG:?}; this test's later seeds were not run"
            );
            process::abort();
        }
    });
    let verifier = Verifier::new(case.spec.clone(), &case.shape).max_tokens(case.max_tokens);
    let run = AssertUnwindSafe(|| verifier.seed(case.seed).run(device));
    let verification = panic::catch_unwind(run).map_err(|_| "it panicked, as shown above")??;
    if verification.passed() { Ok(()) } else { Err(verification.to_string().into()) }
}
