//! A generated block with gpt-oss-120b's sizes and format.

use std::{
    borrow::Cow,
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use libtest_mimic::Failed;
use nibble_moe::{Checkpoint, Device, Tensor, bf16};
use safetensors::{Dtype, View};

use crate::{
    build,
    fixture::{floats, within},
};

const WIDTH: usize = 2880;
const EXPERTS: usize = 128;
const PREFIX: &str = "model.layers.0.mlp";
const CONFIG: &str = r#"{
    "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "swiglu_limit": 7.0,
    "num_local_experts": 128, "num_experts_per_tok": 4,
    "quantization_config": { "quant_method": "mxfp4" }
}"#;
/// A prime number of items, so that no two rows or experts start alike.
const PERIOD: usize = 1_000_003;

/// A tensor that repeats a run of random items.
struct Repeating {
    dtype: Dtype,
    shape: Vec<usize>,
    run: Vec<u8>,
}

impl View for Repeating {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = self.run.repeat(self.data_len().div_ceil(self.run.len()));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

fn uniform(random: &mut fastrand::Rng, count: usize, limit: f32) -> Vec<bf16> {
    (0..count).map(|_| bf16::from_f32((2.0 * random.f32() - 1.0) * limit)).collect()
}

fn generate(folder: &Path, random: &mut fastrand::Rng) -> Result<(), Failed> {
    let codes: Vec<_> = (0..PERIOD).map(|_| random.u8(..)).collect();
    let scales: Vec<_> = (0..PERIOD).map(|_| random.u8(119..=121)).collect();
    let small = bytemuck::cast_slice(&uniform(random, PERIOD, 0.05)).to_vec();
    let mut tensors = Vec::new();
    let mut add = |name: &str, dtype, shape: &[usize], run: &Vec<u8>| {
        let tensor = Repeating { dtype, shape: shape.into(), run: run.clone() };
        tensors.push((format!("{PREFIX}.{name}"), tensor));
    };
    add("router.weight", Dtype::BF16, &[EXPERTS, WIDTH], &small);
    add("router.bias", Dtype::BF16, &[EXPERTS], &small);
    for (name, rows) in [("experts.gate_up_proj", 2 * WIDTH), ("experts.down_proj", WIDTH)] {
        add(&format!("{name}_blocks"), Dtype::U8, &[EXPERTS, rows, WIDTH / 32, 16], &codes);
        add(&format!("{name}_scales"), Dtype::U8, &[EXPERTS, rows, WIDTH / 32], &scales);
        add(&format!("{name}_bias"), Dtype::BF16, &[EXPERTS, rows], &small);
    }
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
    Ok(fs::write(folder.join("config.json"), CONFIG)?)
}

/// The process's memory that no file backs, in MiB.
fn anonymous() -> u64 {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    let sizes = maps.lines().filter_map(|line| line.strip_prefix("Anonymous:"));
    sizes.filter_map(|size| size.trim_end_matches("kB").trim().parse::<u64>().ok()).sum::<u64>()
        >> 10
}

/// Its figures are the whole process's, so they hold only when it is run alone.
pub fn loads_and_runs(device: &Device) -> Result<(), Failed> {
    let (folder, mut random) = (tempfile::tempdir()?, fastrand::Rng::with_seed(120));
    generate(folder.path(), &mut random)?;
    let load = |checkpoint: Checkpoint| {
        let weights = checkpoint.block(PREFIX)?;
        build(&weights, 8192, device).map(|block| (weights, block))
    };
    // The first load compiles, and the second is timed. The third is watched, which slows it.
    drop(load(Checkpoint::open(folder.path())?)?);
    let started = Instant::now();
    drop(load(Checkpoint::open(folder.path())?)?);
    let (elapsed, before) = (started.elapsed(), anonymous());
    let state = Arc::new([const { AtomicU64::new(0) }; 3]);
    let watched = state.clone();
    let (weights, block) = load(Checkpoint::open(folder.path())?.progress(move |done, total| {
        let [peak, read, left] = &*watched;
        if read.swap(done, Relaxed) >> 26 != done >> 26 {
            peak.fetch_max(anonymous(), Relaxed);
        }
        left.store(total - done, Relaxed);
    }))?;
    let [peak, read, left] = state.each_ref().map(|value| value.load(Relaxed));
    println!(
        "loaded {:.2} GB on {device} in {elapsed:.2?}; anonymous host memory was {before} MiB \
         before and at most {peak} MiB meanwhile",
        read as f64 / 1e9
    );
    assert!(read > 1_690_000_000 && left == 0, "{read} bytes were reported, and {left} were not");
    assert!(peak < before + 1024, "memory rose from {before} to {peak} MiB");

    let x = Tensor::from_slice(&[2, WIDTH], &uniform(&mut random, 2 * WIDTH, 1.0))?;
    let expected = build(&weights, 2, &Device::cpu())?.call(&x).run()?;
    within("output", &floats(&block.call(&x.to(device)?).run()?)?, &floats(&expected)?, 0.01)
}
