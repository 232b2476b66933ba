//! After an intended change to the generated source, `make snapshots` rewrites these.

use std::collections::BTreeMap;

use nibble_moe_codegen::{Arch, Emitted, kernels_of};
use nibble_moe_kernels_generated::{VARIANTS, Variant};

/// Between them they have every main loop.
const ARCHS: [Arch; 2] = [Arch::Sm90a, Arch::Sm120];

fn emit(variant: &Variant, arch: Arch) -> Emitted {
    variant.spec().emit(&variant.shape(), arch).unwrap()
}

fn assert_snapshot(folder: &str, name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => format!("../{folder}"),
        prepend_module_to_snapshot => false,
        omit_expression => true,
        description => "Generated; refresh with `make snapshots`.",
    }, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn each_variant_has_the_summary_beside_it() {
    for variant in VARIANTS {
        let [first, second] = ARCHS.map(|arch| emit(variant, arch).summary());
        // Only the schedules depend on the architecture.
        let differing = second.split("// ---- ").filter(|section| !first.contains(section));
        let differing = String::from_iter(differing.map(|section| format!("\n// ---- {section}")));
        assert_snapshot(variant.folder, "summary", &(first + &differing));
    }
}

/// A kernel's first line says what kind it is, and each main loop is a kind of its own.
#[test]
fn the_first_kernel_of_each_kind_is_as_it_was() {
    let mut by_kind = BTreeMap::new();
    for (arch, variant) in
        ARCHS.into_iter().flat_map(|arch| VARIANTS.iter().map(move |it| (arch, it)))
    {
        for kernel in kernels_of(&emit(variant, arch)) {
            let (_, kind) = kernel.source.lines().next().unwrap().split_once(": ").unwrap();
            let words = kind.split(|it: char| !it.is_alphanumeric()).filter(|it| it.len() > 1);
            let name = Vec::from_iter(words).join("_").to_lowercase();
            by_kind.entry(name).or_insert_with(|| kernel.source.clone());
        }
    }
    assert_eq!(by_kind.keys().filter(|kind| kind.starts_with("tiled_gemm")).count(), 6);
    by_kind.iter().for_each(|(kind, source)| assert_snapshot("kernels", kind, source));
}
