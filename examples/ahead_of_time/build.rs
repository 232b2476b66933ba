//! Compiles the kernels of the checkpoint that `MODEL` names. It needs NVRTC, and no GPU.

use std::{env, error::Error, path::Path};

use nibble_moe::{Arch, Bundler, Checkpoint};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=MODEL");
    // Cargo runs this in the crate's folder, which is where a relative path would start.
    let model = env::var_os("MODEL").ok_or("set MODEL to the absolute path of a checkpoint")?;
    let checkpoint = Checkpoint::open(model)?;
    println!("cargo::rerun-if-changed={}", checkpoint.folder().join("config.json").display());

    let weights = checkpoint.block(&checkpoint.choose_block(None)?)?;
    // Each further `arch` adds a kind of GPU.
    let bundler = Bundler::new().item(weights.spec(), weights.shape()).arch(Arch::Sm90a);
    let bundle = bundler.max_tokens(256).compile()?;
    Ok(bundle.save(Path::new(&env::var("OUT_DIR")?).join("kernels.bundle"))?)
}
