//! After an intended change to the generated source, `make snapshots` rewrites these.

use nibble_moe_codegen::Arch;
use nibble_moe_kernels_generated::VARIANTS;

#[test]
fn each_variant_generates_the_source_beside_it() {
    for (variant, arch) in VARIANTS.iter().flat_map(|it| [(it, Arch::Sm90a), (it, Arch::Sm120)]) {
        let source = variant.spec().emit(&variant.shape(), arch).unwrap().cuda();
        insta::with_settings!({
            snapshot_path => format!("../{}", variant.folder),
            prepend_module_to_snapshot => false,
            omit_expression => true,
            description => "Generated from layer.moe; refresh with `make snapshots`.",
        }, {
            insta::assert_snapshot!(arch.to_string(), source);
        });
    }
}
