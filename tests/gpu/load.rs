//! Batches whose offsets pass 32 bits, and a GPU that two streams compete for.

use nibble_moe::{DType, Device, Layer, Route, Stream, Tensor, Workspace};
use nibble_moe_runtime::verify::{Batch, Expected, Kind, Oracle, synthetic_tensors};

use crate::guards::finish;
use crate::subject::Subject;
use crate::{Outcome, Test, patterns::Pattern, support};

/// One tile for every token count leaves little to compile.
const FIELDS: &str = "weights: MxFp4 as Bf16, epilogue: Relu2,
    tiling: [Tile { tile_rows: 256, tile_tokens: 32, tile_k: 128 }]";
const HIDDEN: usize = 1024;
const SIZES: [usize; 4] = [HIDDEN, 1024, 40, 32];
const DISTINCT_TOKENS: usize = 24;
/// The CPU device has no offsets or streams to test, and would take hours over the real counts.
const CPU_TOKENS: usize = 30;
const ROUNDS: usize = 8;

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("load::offsets_past_32_bits", |device| {
            // The input, the output, the intermediate and the results each span over 2^32 bytes.
            let (layer, batch, expected) = prepare(device, 70_000)?;
            let mut lane = Lane::new(&layer, &batch, 32 * HIDDEN)?;
            lane.launch(&layer)?;
            lane.check(&expected)
        }),
        Test::new("load::weights_past_31_bits", |device| {
            let experts = if device.is_cuda() { 512 } else { 10 };
            let spec = support::spec("weights: MxFp4 as Bf16, epilogue: SwiGlu");
            let shape = support::shape([4096, 1024, experts, 10]);
            let tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
            let mut oracle = Oracle::new(&spec, &shape, &tensors)?;
            let subject = Subject::new(device, &spec, &shape, &tensors, 6)?;
            let pool = Batch::synthetic(&shape, Kind::Varied, 6, 2);
            // The first, the middle and the last expert.
            let pool = Pattern::MostlyIdle.apply(&pool, &shape);
            let check = |batch: Batch| subject.meets(&batch, &oracle.expect(&batch)).map(drop);
            [6, 1].map(|tokens| pool.resized(tokens)).into_iter().try_for_each(check)
        }),
        Test::new("load::two_busy_streams", |device| {
            let (layer, batch, expected) = prepare(device, 16_384)?;
            let lane = || Lane::new(&layer, &batch, 2 * HIDDEN);
            let mut lanes = [lane()?, lane()?];
            for _ in 0..ROUNDS {
                lanes.iter_mut().try_for_each(|lane| lane.launch(&layer))?;
            }
            lanes.iter().try_for_each(|lane| lane.check(&expected))
        }),
    ]
}

fn prepare(device: &Device, tokens: usize) -> Outcome<(Layer, Batch, Expected)> {
    let tokens = if device.is_cuda() { tokens } else { CPU_TOKENS };
    let (spec, shape) = (support::spec(FIELDS), support::shape(SIZES));
    let tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
    let batch = Batch::synthetic(&shape, Kind::Varied, DISTINCT_TOKENS, 2).resized(tokens);
    let expected = Oracle::new(&spec, &shape, &tensors)?.expect(&batch);
    let layer = Layer::builder(spec, &shape).tensors(tensors).max_tokens(tokens).build(device)?;
    Ok((layer, batch, expected))
}

/// A stream with buffers of its own.
struct Lane {
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    output: Tensor,
    workspace: Workspace,
    stream: Stream,
}

impl Lane {
    /// The input and the output are the first and the last columns of one matrix this wide.
    fn new(layer: &Layer, batch: &Batch, width: usize) -> Outcome<Self> {
        let (device, slots) = (layer.device(), [batch.tokens, layer.shape().top_k()]);
        let frame = Tensor::zeros(device, DType::Bf16, &[batch.tokens, width])?;
        let mut x = frame.columns(0..HIDDEN)?;
        x.copy_from(&Tensor::from_slice(x.shape(), &batch.x)?.to(device)?)?;
        Ok(Self {
            x,
            ids: Tensor::from_slice(&slots, &batch.ids)?.to(device)?,
            weights: Tensor::from_slice(&slots, &batch.weights)?.to(device)?,
            output: frame.columns(width - HIDDEN..width)?,
            workspace: layer.workspace()?,
            stream: device.stream()?,
        })
    }

    fn launch(&mut self, layer: &Layer) -> Outcome {
        let call = layer.call(&self.x, Route::top_k(&self.ids, &self.weights));
        Ok(call.launch(&mut self.output, &mut self.workspace, &self.stream)?)
    }

    fn check(&self, expected: &Expected) -> Outcome {
        finish(&self.stream)?;
        Ok(expected.check(&self.output.to_vec()?)?)
    }
}
