//! Every schedule that a host or the tuner can choose, and the ways of choosing one.

use std::ops::RangeInclusive;
use std::{fs, thread};

use nibble_moe::{Builder, Device, Layer, Schedule, Tuner};
use nibble_moe_runtime::internal;
use nibble_moe_runtime::verify::{Batch, Kind, Oracle, synthetic_tensors};

use crate::rig::{Checks, Rig};
use crate::{Outcome, Test, support};

/// Neither size fills whole tiles or stages. The tests share these, and so their kernels.
const GATED: &str = "weights: NvFp4 as Bf16, bias: true, epilogue: SwiGlu";
const GATED_SIZES: [usize; 4] = [592, 336, 12, 3];
const UNGATED: &str = "weights: MxInt4 as Bf16, epilogue: Relu2";
const UNGATED_SIZES: [usize; 4] = [352, 160, 40, 7];
const IN_FP8: &str = "weights: MxFp4 as Bf16, activations: MxFp8, epilogue: SwiGlu";
const EIGHT_BITS: &str = "weights: Fp8Block as Bf16, epilogue: SwiGlu";
const MAX_TOKENS: usize = 2500;
/// Below one tile per expert, around one, and many.
const CHECKED_TOKENS: [usize; 7] = [1, 3, 17, 90, 300, 700, MAX_TOKENS];

pub fn tests() -> Vec<Test> {
    let on_gpu = |name: &str, test: fn(&Device) -> Outcome| {
        // The CPU device has no schedules.
        let body = move |device: &Device| if device.is_cuda() { test(device) } else { Ok(()) };
        Test::new(format!("tuning::{name}"), body)
    };
    vec![
        on_gpu("every_candidate", |device| candidates(device, GATED, GATED_SIZES, MAX_TOKENS)),
        on_gpu("every_fp8_candidate", |device| {
            candidates(device, IN_FP8, [608, 352, 12, 3], MAX_TOKENS)
        }),
        // Wide tiles take most of the time to compile, so only those two layers have them.
        on_gpu("narrow_8_bit_candidates", |device| {
            candidates(device, EIGHT_BITS, [384, 256, 40, 7], 16)
        }),
        on_gpu("narrow_ungated_candidates", |device| {
            candidates(device, UNGATED, UNGATED_SIZES, 16)
        }),
        on_gpu("forcing_changes_only_its_token_counts", forcing),
        on_gpu("a_tuned_file_changes_the_plan", tuning),
    ]
}

fn prepare(fields: &str, sizes: [usize; 4]) -> Outcome<(Builder<Layer>, Oracle, Batch)> {
    let (spec, shape) = (support::spec(fields), support::shape(sizes));
    let tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
    let oracle = Oracle::new(&spec, &shape, &tensors)?;
    let distinct = Batch::for_layer(&spec, &shape, Kind::Varied, 200, 1);
    Ok((Layer::builder(spec, &shape).tensors(tensors), oracle, distinct))
}

fn in_use(layer: &Layer, tokens: usize) -> Outcome<Schedule> {
    Ok(layer.schedules(tokens)?.remove(0))
}

/// Forces each schedule that is listed up to `listed_tokens`. Tiled ones run at every size. Per-slot
/// ones have other kernels at other sizes, so they run only where they are listed.
fn candidates(device: &Device, fields: &str, sizes: [usize; 4], listed_tokens: usize) -> Outcome {
    let (builder, mut oracle, distinct) = prepare(fields, sizes)?;
    let layer = &builder.max_tokens(MAX_TOKENS).build(device)?;
    let is_per_slot = |schedule: &Schedule| schedule.to_string().contains("per slot");
    let mut listed: Vec<(Schedule, RangeInclusive<usize>)> = Vec::new();
    for tokens in 1..=listed_tokens {
        for schedule in layer.schedules(tokens)? {
            match listed.iter_mut().find(|(known, _)| *known == schedule) {
                Some((_, counts)) => *counts = *counts.start()..=tokens.max(*counts.end()),
                None if is_per_slot(&schedule) => listed.push((schedule, tokens..=tokens)),
                None => listed.push((schedule, 1..=MAX_TOKENS)),
            }
        }
    }
    let forced: Result<Vec<_>, _> = thread::scope(|scope| {
        let threads: Vec<_> = (listed.iter())
            .map(|(schedule, counts)| scope.spawn(|| layer.with_schedule(counts.clone(), schedule)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    let mut checks = Checks::default();
    for ((schedule, counts), forced) in listed.into_iter().zip(forced?) {
        assert_eq!(in_use(&forced, *counts.end())?, schedule);
        let rig = Rig::of(device, layer.shape(), forced)?;
        let counts =
            if is_per_slot(&schedule) { counts.collect() } else { CHECKED_TOKENS.to_vec() };
        checks.line(&schedule.to_string(), counts, |tokens| {
            let batch = distinct.resized(tokens);
            rig.check(&batch, &oracle.expect(&batch)).map(drop)
        })?;
    }
    checks.outcome()
}

fn forcing(device: &Device) -> Outcome {
    let declared = "tiling: [Tile { batch: 3..=8, tile_rows: 128, tile_tokens: 24 }]";
    let (builder, ..) = prepare(&format!("{GATED}, {declared}"), GATED_SIZES)?;
    let layer = builder.max_tokens(12).build(device)?;
    let listed = layer.schedules(5)?;
    assert!(listed[0].to_string().contains("128x24x"), "{listed:?}");
    let other = listed.last().unwrap();
    let forced = layer.with_schedule(5..=9, other)?;
    for tokens in 1..=12 {
        let wanted =
            if (5..=9).contains(&tokens) { other.clone() } else { in_use(&layer, tokens)? };
        assert_eq!(in_use(&forced, tokens)?, wanted);
    }
    assert_ne!(&in_use(&layer, 5)?, other);
    assert!(layer.with_schedule(5..=13, other).is_err() && layer.schedules(0).is_err());
    Ok(())
}

fn tuning(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("tuning.toml");
    let (spec, shape) = (support::spec(GATED), support::shape(GATED_SIZES));
    let mut steps = Vec::new();
    let tuner = Tuner::new(spec, &shape).tokens([1, 12]);
    let report = tuner.progress(|it| steps.push((it.done(), it.total()))).tune(device, &file)?;
    println!("{report}");
    assert!(report.passed());
    assert!(steps.is_sorted() && steps.len() > 10, "{steps:?}");
    assert!(steps.last().is_some_and(|(done, total)| done == total));

    // Which schedule wins is up to the card, so one that no search offers is added by hand.
    let tile = "tile_rows: 64, tile_tokens: 40, tile_k: 64, stages: 3, warps: 4";
    let bucket = |tokens, tile| {
        format!("[[layer.bucket]]\ntokens = {tokens}\ngate_up = '{tile}'\ndown = '{tile}'\n")
    };
    let written = fs::read_to_string(&file)?;
    assert_eq!(written.matches("default_us").count(), 2, "{written}");
    fs::write(&file, written + &bucket(4, tile) + &bucket(24, "tile_rows: 100"))?;

    let (builder, mut oracle, distinct) = prepare(GATED, GATED_SIZES)?;
    let plain = builder.clone().max_tokens(24).build(device)?;
    let tuned = builder.max_tokens(24).tuning(&file).build(device)?;
    let by_hand = "GateUp 64x40x64, 3 stages, 4 warps; Down 64x40x64, 3 stages, 4 warps";
    assert_eq!(in_use(&tuned, 4)?.to_string(), by_hand);
    assert_eq!(in_use(&tuned, 24)?, in_use(&plain, 24)?);
    let warnings = internal::warnings(&tuned);
    assert!(matches!(warnings, [only] if only.contains("24 tokens")), "{warnings:?}");
    for tokens in [1, 12] {
        let chosen = in_use(&tuned, tokens)?;
        let is_default = chosen == in_use(&plain, tokens)?;
        assert!(is_default || report.to_string().contains(&chosen.to_string()), "{chosen}");
    }
    let rig = Rig::of(device, &shape, tuned)?;
    for batch in [1, 4, 12, 24].map(|tokens| distinct.resized(tokens)) {
        rig.check(&batch, &oracle.expect(&batch))?;
    }
    Ok(())
}
