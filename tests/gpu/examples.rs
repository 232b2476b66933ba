//! The language's standing examples and the tutorial's variant, against the CPU device.

use nibble_moe::{Shape, Verifier};

use crate::Test;

#[path = "../../examples/new_variant/src/layers.rs"]
mod layers;
#[path = "../../examples/new_variant/src/parts.rs"]
mod parts;
#[path = "../support/examples/mod.rs"]
mod standing;

/// Past the first declared tile of `GptOss`.
const MAX_TOKENS: usize = 130;

pub fn tests() -> Vec<Test> {
    let shape = Shape::builder().hidden(384).intermediate(192).experts(12).top_k(3).build();
    let tutorial = (layers::Experts::spec(), shape.unwrap());
    let tests = standing::all().into_iter().chain([tutorial]).map(|(spec, shape)| {
        Test::new(format!("examples::{}", spec.name()), move |device| {
            let verification =
                Verifier::new(spec.clone(), &shape).max_tokens(MAX_TOKENS).run(device)?;
            if verification.passed() { Ok(()) } else { Err(verification.to_string().into()) }
        })
    });
    tests.collect()
}
