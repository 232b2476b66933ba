//! Random declarations against the oracle.

#[path = "../../../tests/support/random/mod.rs"]
mod cases;

use nibble_moe_codegen::{
    DType, Plan, Target,
    spec::{Definition, Kind},
};

use crate::{
    MAIN_LOOPS,
    layer::{Layer, Route},
};

#[test]
fn random_declarations_on_both_main_loops() {
    for seed in cases::seeds(3) {
        let case = cases::Case::new(seed, MAIN_LOOPS[0]);
        let definition = Definition::of(&case.spec);
        let route = match (definition.kind, &definition.routing) {
            (Kind::Routed, Some(_)) => Route::Logits(DType::F32),
            (Kind::Routed, None) => Route::TopK,
            _ => Route::None,
        };
        let mut layer = Layer::new(&case.spec, &case.shape, &[]);
        let batch = layer.batch(case.max_tokens);
        // Tiles are drawn to fit Hopper, and some do not fit a smaller SM.
        let fits = |&arch: &_| {
            Plan::new(&case.spec, &case.shape, Target::reference(arch), batch.tokens, &[]).is_ok()
        };
        assert!(fits(&MAIN_LOOPS[0]), "{case}");
        for arch in MAIN_LOOPS.into_iter().filter(fits) {
            layer.arch = arch;
            layer
                .check(&batch, route, seed)
                .unwrap_or_else(|problem| panic!("{case}\n{arch}: {problem}"));
        }
    }
}
