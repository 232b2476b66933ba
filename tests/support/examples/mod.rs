//! Declarations that the language must always accept as they are written here.

use nibble_moe::{Shape, Spec};

include!("layers.rs");
include!("variant.rs");
include!("block.rs");
include!("quantized.rs");

/// Each `pub` item, in order, with sizes that suit it.
pub fn all() -> Vec<(Spec, Shape)> {
    let routed =
        Shape::builder().hidden(512).intermediate(256).experts(12).top_k(3).build().unwrap();
    vec![
        (TrtMxInt4::spec(), routed.clone()),
        (Nemotron::spec(), routed.clone()),
        (GptOss::spec(), routed.clone()),
        (LmHead::spec(), Shape::linear(512, 1000).unwrap()),
        (Mine::spec(), routed.clone()),
        (Kimi::spec(), routed.clone()),
        (GlmW4A4::spec(), routed.to_builder().experts(16).build().unwrap()),
    ]
}
