use itertools::iproduct;

use super::*;
use crate::{main_loop::Operands, problem::PackedMatrix, units::UNIT_COLUMNS};

impl Problem {
    /// A routed layer of H, I, E and k.
    fn of_sizes(gated: bool, sizes: [u32; 4], footprint: Footprint) -> Self {
        let [hidden, intermediate, experts, top_k] = sizes;
        let [slabs, units] = [hidden, intermediate].map(|width| width.div_ceil(UNIT_COLUMNS));
        let down = PackedMatrix {
            gemm: Gemm::Down,
            is_routed: true,
            gated: false,
            is_last: true,
            writes_output: false,
            writes_f32: false,
            is_ragged: false,
            slabs,
            units,
            footprint,
            is_borrowed: false,
        };
        let (slabs, units) = (units << u32::from(gated), slabs);
        let gate_up =
            PackedMatrix { gemm: Gemm::GateUp, gated, is_last: false, slabs, units, ..down };
        Self {
            gate_up,
            down,
            is_routed: true,
            hidden,
            experts,
            local_experts: experts,
            top_k,
            quantizes: false,
            rotations: [0; 2],
            converts_in_tiles: false,
            scales_fp8_rows: false,
            operands: Operands::Values,
            is_batch_invariant: false,
            norms: false,
            weights_input: false,
            adds_input: false,
            input_rows: 0,
        }
    }

    /// The same matrices as a dense expert.
    fn dense(self) -> Self {
        let gate_up = PackedMatrix { is_routed: false, ..self.gate_up };
        let down = PackedMatrix { is_routed: false, writes_output: true, ..self.down };
        Self { gate_up, down, is_routed: false, experts: 1, local_experts: 1, top_k: 1, ..self }
    }
}

fn problem(gated: bool, sizes: [u32; 4], scale_words: u32) -> Problem {
    Problem::of_sizes(
        gated,
        sizes,
        Footprint {
            strip_scale_bytes: 32 * scale_words,
            fragment_registers: 6,
            ..Footprint::FOUR_BITS
        },
    )
}

fn chooser<'a>(problem: &'a Problem, declared: &'a [Tile], tuned: &'a [Tile]) -> Chooser<'a> {
    Chooser { problem, target: Target::reference(Arch::Sm90a), declared, tuned }
}

fn tile(gemm: Option<Gemm>, knobs: Knobs) -> Tile {
    Tile { arch: None, batch: 10..=20, gemm, knobs }
}

fn rows(tile_rows: u32) -> Knobs {
    Knobs { tile_rows: Some(tile_rows), ..Knobs::default() }
}

#[test]
fn every_size_within_the_limits_has_schedules_that_fit_and_survive_being_written_down() {
    let widths = [16, 80, 2880, 14336, 131072];
    for (hidden, intermediate) in widths.into_iter().flat_map(|h| widths.map(|i| (h, i))) {
        for (experts, top_k) in [(1, 1), (8, 2), (32, 32), (512, 22), (1024, 1), (1024, 32)] {
            for (gated, (strip_code_bytes, strip_scale_bytes, fragment_registers), arch) in iproduct!(
                [true, false],
                [(512, 32, 6), (512, 288, 13), (1024, 16, 10), (2048, 0, 16)],
                [Arch::Sm80, Arch::Sm90a, Arch::Sm121]
            ) {
                let footprint = Footprint {
                    strip_code_bytes,
                    strip_scale_bytes,
                    fragment_registers,
                    working_registers: 8,
                };
                let problem =
                    Problem::of_sizes(gated, [hidden, intermediate, experts, top_k], footprint);
                let chooser =
                    Chooser { target: Target::reference(arch), ..chooser(&problem, &[], &[]) };
                let bands = chooser.bands(300_000).unwrap();
                assert_eq!(bands.last().unwrap().0, 300_000);
                for (tokens, schedule) in bands {
                    let again = chooser.complete(schedule.knobs().map(Some), tokens);
                    assert_eq!(again, Ok(schedule), "{problem:?} at {tokens} on {arch}");
                }
            }
        }
    }
}

#[test]
fn small_dense_batches_share_their_blocks_where_that_fits_and_survive_being_written_down() {
    let mut batched = [0, 0];
    for (hidden, width, tokens) in iproduct!([128, 4096, 14336], [64, 2048, 10240], 2..=4) {
        let problem = problem(true, [hidden, width, 1, 1], 2).dense();
        let chooser = chooser(&problem, &[], &[]);
        let per_slot = Knobs { scheduler: Some(Scheduler::PerSlot), ..rows(32) };
        let schedule = chooser.complete([Some(per_slot); 2], tokens).unwrap();
        assert_eq!(chooser.complete(schedule.knobs().map(Some), tokens), Ok(schedule));
        let Schedule::PerSlot(slots) = schedule else { panic!("{schedule:?}") };
        batched[usize::from(slots.first.tokens > 1)] += 1;
    }
    // Only 4096 columns are enough for four warps, and few enough for four tokens.
    assert_eq!(batched, [21, 6]);
}

#[test]
fn a_declared_tile_beats_a_tuned_one_for_its_own_gemm_and_tokens_only() {
    let problem = problem(true, [2048, 512, 256, 8], 2);
    let (declared, tuned) = ([tile(Some(Gemm::Down), rows(64))], [tile(None, rows(256))]);
    let chosen = |tokens| chooser(&problem, &declared, &tuned).choose(tokens).unwrap().knobs();
    assert_eq!(chosen(10).map(|knobs| knobs.tile_rows), [Some(256), Some(64)]);
    for outside in [9, 21] {
        assert_eq!(chosen(outside), chooser(&problem, &[], &[]).choose(outside).unwrap().knobs());
    }
}

#[test]
fn one_token_skips_the_sort_unless_most_experts_are_elsewhere() {
    let whole = problem(true, [7168, 2048, 384, 8], 2);
    let shard = Problem { local_experts: 48, ..whole };
    assert!(matches!(chooser(&whole, &[], &[]).choose(1), Ok(Schedule::PerSlot(_))));
    assert!(matches!(chooser(&shard, &[], &[]).choose(1), Ok(Schedule::Tiled(_))));
}

#[test]
fn fast_memory_gets_taller_tiles_for_4_bit_experts_once_they_reach_half_of_the_sms() {
    let rows = |problem: &Problem, has_fast_memory, tokens| {
        let target = Target { has_fast_memory, ..Target::reference(Arch::Sm90a) };
        let bands = Chooser { target, ..chooser(problem, &[], &[]) }.bands(8192).unwrap();
        let (_, schedule) = bands.into_iter().find(|band| band.0 >= tokens).unwrap();
        schedule.knobs().map(|knobs| knobs.tile_rows.unwrap())
    };
    let whole = problem(true, [4096, 1024, 256, 8], 2);
    assert_eq!([false, true].map(|is_fast| rows(&whole, is_fast, 8)), [[128; 2], [256; 2]]);
    assert_eq!([false, true].map(|is_fast| rows(&whole, is_fast, 1024)), [[256; 2], [384; 2]]);
    // Each token brings this rank one expert, with 8 such tiles in the first GEMM and 16 in the second.
    let shard = Problem { local_experts: 32, ..whole };
    let by_tokens = [4, 5, 8, 9].map(|tokens| rows(&shard, true, tokens));
    assert_eq!(by_tokens, [[128, 128], [128, 256], [128, 256], [256, 256]]);
    let bytes = Footprint { strip_code_bytes: 1024, ..Footprint::FOUR_BITS };
    assert_eq!(rows(&Problem::of_sizes(true, [4096, 1024, 256, 8], bytes), true, 8), [128; 2]);
}

#[test]
fn a_batch_invariant_layer_never_skips_the_sort_or_splits_its_columns() {
    let is_in_order = |problem: &Problem| {
        let bands = chooser(problem, &[], &[]).bands(8192).unwrap();
        bands.iter().flat_map(|band| band.1.knobs()).all(|it| check_order_of_sums(&it).is_ok())
    };
    let routed = problem(true, [2048, 512, 256, 8], 2);
    for usual in [routed, routed.dense()] {
        assert!(!is_in_order(&usual));
        assert!(is_in_order(&Problem { is_batch_invariant: true, ..usual }));
    }
    let split = [tile(None, Knobs { split_k: Some(2), ..rows(64) })];
    let invariant = Problem { is_batch_invariant: true, ..routed };
    assert!(chooser(&routed, &[], &split).choose(10).is_ok());
    assert!(chooser(&invariant, &[], &split).choose(10).is_err());
}

#[test]
fn a_tile_that_cannot_fit_is_told_what_it_lacks() {
    let complaint = |tile_tokens, stages| {
        let knobs = Knobs { tile_tokens: Some(tile_tokens), stages: Some(stages), ..rows(256) };
        check_tile(&tile(None, knobs)).unwrap_err().to_string()
    };
    assert!(complaint(256, 2).contains("registers"));
    assert!(complaint(128, 12).contains("shared memory"));
}

#[test]
fn the_advice_names_just_the_knobs_that_can_make_a_tile_fit() {
    let complaint = |knobs| check_tile(&tile(None, knobs)).unwrap_err().to_string();
    let least = Knobs { tile_tokens: Some(8), tile_k: Some(64), ..Knobs::default() };
    let deep = complaint(Knobs { tile_rows: Some(512), stages: Some(32), ..least });
    assert!(deep.starts_with("512 rows by 8 tokens in 32 stages of 64 columns need"), "{deep}");
    assert!(deep.ends_with("; lower `tile_rows`, or lower `stages`"), "{deep}");
    let few_warps = complaint(Knobs { warps: Some(4), ..rows(256) });
    assert!(few_warps.ends_with("; lower `tile_rows`, or raise `warps`"), "{few_warps}");
    let split = complaint(Knobs { split_k: Some(3), ..rows(192) });
    assert!(split.contains("no `warps` suit 192 `tile_rows`"), "{split}");
}

#[test]
fn a_tile_that_fails_at_these_sizes_is_quoted() {
    let problem = problem(true, [2048, 512, 64, 4], 2);
    let wide = Knobs { tile_tokens: Some(256), ..rows(512) };
    let declared = [tile(Some(Gemm::GateUp), rows(128)), tile(Some(Gemm::Down), wide)];
    let error = chooser(&problem, &declared, &[]).choose(10).unwrap_err().to_string();
    assert!(error.contains("`Tile { gemm: Down, tile_rows: 512, tile_tokens: 256 }`"), "{error}");
}

#[test]
fn the_widths_of_a_tile_reach_its_token_count() {
    for tile_tokens in (8..=256).step_by(8) {
        let tiled = Tiled {
            tile_rows: 128,
            tile_tokens,
            tile_k: 64,
            stages: 2,
            math_warps: 8,
            split_k: 1,
            cluster_k: 1,
            persistent: true,
            blocks_per_sm: 1,
            output_buffer_tokens: 0,
            main_loop: MainLoop::best(Operands::Values, Target::reference(Arch::Sm90a).facts()),
        };
        let routed = problem(true, [2048, 512, 256, 8], 2);
        for matrix in [routed.down, routed.dense().down] {
            assert_eq!(tiled.widths(&matrix).last(), Some(&tile_tokens));
        }
        // The sort has 32 classes of width.
        assert!(tile_tokens / tiled.token_granule() <= 32);
    }
}
