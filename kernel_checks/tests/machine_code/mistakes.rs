//! Mistakes made on purpose in a shipped variant, each of which a check must find.

use nibble_moe_codegen::{Kernel, kernels_of};
use nibble_moe_kernel_checks::{flattened, with_mistake};
use nibble_moe_kernels_generated::VARIANTS;

use crate::{ARCH, faults};

/// Makes each `(right, wrong)` change in the first kernel whose name has `kernel` in it.
fn assert_found(kernel: &str, changes: &[(&str, &str)], report: &str) {
    let emitted = VARIANTS[0].spec().emit(&VARIANTS[0].shape(), ARCH).unwrap();
    let kernel = kernels_of(&emitted).iter().find(|known| known.name.contains(kernel)).unwrap();
    let change = |text: String, &(right, wrong)| with_mistake(&text, right, wrong);
    let source = changes.iter().fold(flattened(kernel, &[]), change);
    let found = faults(&Kernel { source, ..kernel.clone() });
    assert!(found.iter().any(|fault| fault.contains(report)), "no `{report}` in {found:#?}");
}

#[test]
fn too_few_registers_spill() {
    let changes = [
        ("(THREADS, 1)", "(1024, 2)"),
        ("SLOTS_IN_FLIGHT = TOP_K < 8 ? TOP_K : 8;", "SLOTS_IN_FLIGHT = 16;"),
        ("TOP_K = 4;", "TOP_K = 16;"),
    ];
    assert_found("sum", &changes, "bytes spill");
}

#[test]
fn sums_read_in_flight_serialise_the_wgmmas() {
    assert_found("down_128x32", &[("wgmma_wait<0>();", "")], "(C75");
}

#[test]
fn one_group_per_iteration_is_overwritten_across_the_back_edge() {
    let changes = [
        ("TILE_K = 256;", "TILE_K = 64;"),
        ("static_assert(STAGE_UNITS * GROUPS_PER_UNIT >= 2);", ""),
    ];
    assert_found("down_128x32", &changes, "overwrites a wgmma's register");
}

#[test]
fn a_store_with_no_wait_is_early() {
    assert_found(
        "sum",
        &[("    before_summing();", "    if (token == 0) before_summing();")],
        "STG",
    );
}

#[test]
fn a_bulk_store_with_no_wait_is_early() {
    assert_found("down_128x32", &[("  before_storing();", "")], "writes before the wait");
}

#[test]
fn a_restricted_pointer_makes_a_read_only_load() {
    let changes = [
        ("Call call)", "Call call, const float* __restrict__ weights)"),
        ("sum(call);", "wait_for_previous_kernel(); call.weights[0] = weights[threadIdx.x];"),
    ];
    assert_found("sum", &changes, "may load before the wait");
}
