//! `verify` on linears and blocks.

use crate::{Scratch, Test, tests};

pub const TESTS: &[Test] = tests![the_cpu_is_not_compared_with_itself];
pub const GPU_TESTS: &[Test] = tests![linears_and_blocks_pass, an_unbounded_layer_fails];

const ITEMS: &str = "
    layer Experts { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: DeepSeekV3 }
    pub linear Head { weights: NvFp4 as Bf16 }
    pub block Whole {
        experts: Experts,
        shared: { weights: Bf16, epilogue: SwiGlu, gate: Sigmoid },
        latent: { weights: Bf16 },
    }";
const SIZES: &str = "--shape 256,128,8,2 --shared 192 --latent 128";

fn the_cpu_is_not_compared_with_itself(scratch: &Scratch) {
    scratch.write("a.moe", ITEMS);
    scratch.fails(&format!("verify a.moe {SIZES} --device cpu"), &["runs no kernels"]);
}

fn linears_and_blocks_pass(scratch: &Scratch) {
    scratch.write("a.moe", ITEMS);
    let said = scratch.succeeds(&format!("verify a.moe {SIZES} --max-tokens 40"));
    assert_eq!(said.matches("passed: every element").count(), 2, "{said}");
    for call in ["40  dense", "40  block", "40  experts"] {
        assert!(said.contains(call), "`{call}` is not in: {said}");
    }
}

fn an_unbounded_layer_fails(scratch: &Scratch) {
    let root = "epilogue Root(up) { sqrt(up) }";
    scratch
        .write("a.moe", format!("{root} pub layer L {{ weights: MxFp4 as Bf16, epilogue: Root }}"));
    scratch
        .fails("verify a.moe --shape 64,64,2,1 --max-tokens 1", &["differ from the CPU device: L"]);
}
