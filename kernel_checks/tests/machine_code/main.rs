//! Checks on what NVRTC makes of the shipped variants. They need NVRTC and nvdisasm, but no GPU.

mod dependency;
mod listing;
mod mistakes;
mod wgmma;

use listing::Listing;
use nibble_moe_codegen::{Arch, Kernel, kernels_of};
use nibble_moe_kernels_generated::{VARIANTS, Variant};
use nibble_moe_runtime::Compiler;
use rayon::prelude::*;

const ARCH: Arch = Arch::Sm90a;

/// What is wrong with a kernel, a line for each thing.
fn faults(kernel: &Kernel) -> Vec<String> {
    let compiled = Compiler::find().unwrap().compile(kernel, ARCH).unwrap();
    let listing = Listing::of_cubin(&compiled.cubin);
    // If nvdisasm renamed these, the checks would find nothing.
    for (in_ptx, in_sass) in [("wgmma.mma_async", "HGMMA"), ("griddepcontrol.wait", "ACQBULK")] {
        let is_listed = listing.instructions.iter().any(|line| line.operation() == in_sass);
        assert_eq!(is_listed, compiled.ptx.contains(in_ptx), "{in_sass} in {}", kernel.name);
    }

    let mut faults = Vec::new();
    let mut add = |kind: &str, lines: Vec<String>| {
        faults.extend(lines.iter().map(|line| format!("{}: {kind}: {line}", kernel.name)));
    };
    add("slow", compiled.performance_faults().map(String::from).collect());
    add("overwrites a wgmma's register", Vec::from_iter(wgmma::overwrites(&listing)));
    if kernel.waits {
        add("writes before the wait", Vec::from_iter(dependency::early_writes(&listing)));
        add("may load before the wait", dependency::implicit_read_only_loads(&compiled.ptx));
    }
    faults
}

#[test]
fn shipped_variants_have_no_faults() {
    let kernels_with_folder = |variant: &Variant| {
        let emitted = variant.spec().emit(&variant.shape(), ARCH).unwrap();
        Vec::from_iter(kernels_of(&emitted).iter().map(|kernel| (variant.folder, kernel.clone())))
    };
    let kernels: Vec<_> = VARIANTS.iter().flat_map(kernels_with_folder).collect();
    let check = |(folder, kernel): &(&str, Kernel)| {
        Vec::from_iter(faults(kernel).iter().map(|fault| format!("{folder}/{fault}")))
    };
    let found: Vec<_> = kernels.par_iter().with_max_len(1).flat_map(check).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
    println!("checked {} kernels", kernels.len());
}
