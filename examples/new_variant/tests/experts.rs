//! What keeps a variant trustworthy from one release to the next.

use new_variant::{layers::Experts, shape};
use nibble_moe::{Arch, Device, Result, Verifier};

/// Needs no GPU and no NVRTC. After an intended change, run it with `INSTA_UPDATE=always`.
#[test]
fn kernels() -> Result<()> {
    insta::assert_snapshot!(Experts::spec().emit(&shape()?, Arch::Sm90a)?.cuda());
    Ok(())
}

/// With no GPU, no kernel runs: the sizes, the layout and the schedules are still checked.
#[test]
fn matches_the_cpu_device() -> Result<()> {
    let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
    let verification = Verifier::new(Experts::spec(), &shape()?).max_tokens(256).run(&device)?;
    println!("{verification}");
    assert!(verification.passed());
    Ok(())
}
