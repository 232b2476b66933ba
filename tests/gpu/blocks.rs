//! Whole blocks.

use nibble_moe::{Block, DType, Device, Shape, Spec, Verifier};
use nibble_moe_codegen::spec::Definition;
use nibble_moe_runtime::verify::{Batch, Kind, synthetic_tensors};

use crate::checks::Checks;
use crate::guards::{Guards, finish, poisoned, strided};
use crate::{Outcome, Test, support, values::bytes_of};

const COUNTS: [usize; 6] = [1, 2, 4, 5, 40, 300];
const MOST_TOKENS: usize = 300;

struct Case {
    name: &'static str,
    experts: &'static str,
    around: &'static str,
    /// H, I, E and k.
    sizes: [usize; 4],
    shared: usize,
    latent: usize,
}

const BLOCKS: &[Case] = &[
    Case {
        name: "gated_bf16_shared",
        experts: "weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: Renormalize",
        around: "shared: { weights: Bf16, epilogue: SwiGlu, gate: Sigmoid }",
        sizes: [512, 128, 32, 8],
        shared: 192,
        latent: 512,
    },
    Case {
        name: "router_bias_and_nothing_shared",
        experts: "weights: MxFp4 as Bf16, bias: true, epilogue: SwiGlu, routing: Renormalize",
        around: "router: { bias: true }",
        sizes: [288, 96, 19, 3],
        shared: 96,
        latent: 288,
    },
    Case {
        name: "latent_f16_to_f32",
        experts: "weights: NvFp4 as F16, epilogue: Relu2, output: F32, routing: DeepSeekV3 { scale: 2.5 }",
        around: "shared: { weights: NvFp4, epilogue: Relu2, bias: true, gate: Sigmoid },
                 latent: { weights: F16, bias: true }",
        sizes: [336, 80, 15, 4],
        shared: 144,
        latent: 112,
    },
];

pub fn tests() -> Vec<Test> {
    let test = |case: &'static Case| {
        Test::new(format!("blocks::{}", case.name), move |device| {
            let (spec, shape) = (case.spec()?, case.shape()?);
            // It also keeps the modules loaded for what follows.
            let block = build(device, &spec, &shape, true)?;
            let verification = Verifier::new(spec, &shape).max_tokens(MOST_TOKENS).run(device)?;
            println!("{verification}");
            every_way_of_launching_gives_the_same_bits(device, &block)?;
            if verification.passed() { Ok(()) } else { Err("it is outside the bound".into()) }
        })
    };
    BLOCKS.iter().map(test).collect()
}

impl Case {
    fn spec(&self) -> Outcome<Spec> {
        let Self { experts, around, .. } = self;
        let text = format!(
            "layer Experts {{ {experts} }} pub block Tested {{ experts: Experts, {around} }}"
        );
        Ok(nibble_moe::parse(&text)?.layers()[0].clone())
    }

    fn shape(&self) -> Outcome<Shape> {
        Ok(support::shape(self.sizes)
            .to_builder()
            .shared(self.shared)
            .latent(self.latent)
            .build()?)
    }
}

fn build(device: &Device, spec: &Spec, shape: &Shape, pdl: bool) -> Outcome<Block> {
    let tensors = synthetic_tensors(spec, shape, Kind::Varied, 1)?;
    let builder = Block::builder(spec.clone(), shape).tensors(tensors);
    Ok(builder.max_tokens(MOST_TOKENS).pdl(pdl).build(device)?)
}

/// The verifier's calls record their steps, which queues the kernels one by one, around copies.
fn every_way_of_launching_gives_the_same_bits(device: &Device, block: &Block) -> Outcome {
    let (spec, shape) = (block.spec(), block.shape());
    let (definition, in_stream_order) = (Definition::of(spec), build(device, spec, shape, false)?);
    let guards = Guards::new(device, block.workspace_bytes())?;
    let mut checks = Checks::default();
    checks.line("the same bits, T", COUNTS, |tokens| {
        let input = |seed| {
            let batch = Batch::synthetic(shape, Kind::Varied, tokens, seed);
            strided(device, &batch.input(definition.precision.dtype()))
        };
        let (x, other) = (input(2)?, input(3)?);
        let (dtype, sizes) = (definition.output_dtype(), [tokens, shape.hidden()]);
        let launch = |call| guards.launch(call, dtype, &sizes, block.workspace_bytes_for(tokens));
        let mut logits = poisoned(device, DType::F32, &[tokens, shape.experts()])?;
        let mut ids = poisoned(device, DType::I32, &[tokens, shape.top_k()])?;
        let mut weights = poisoned(device, DType::F32, ids.shape())?;
        let recording = block.call(&x).record_routing(&mut ids, &mut weights);
        let expected = bytes_of(&launch(recording.record_logits(&mut logits))?);

        // Two calls overlap in one workspace, so the second must not disturb the first.
        let (mut workspace, stream) = (block.workspace()?, device.stream()?);
        let mut outputs = [poisoned(device, dtype, &sizes)?, poisoned(device, dtype, &sizes)?];
        let graph = stream.capture(|stream| {
            block.call(&x).launch(&mut outputs[0], &mut workspace, stream)?;
            block.call(&other).launch(&mut outputs[1], &mut workspace, stream)
        })?;
        (0..20).try_for_each(|_| graph.launch(&stream))?;
        finish(&stream)?;

        for (way, output) in [
            ("as a chain", launch(block.call(&x))?),
            ("without PDL", launch(in_stream_order.call(&x))?),
            ("in a graph", outputs[0].clone()),
        ] {
            let actual = bytes_of(&output);
            if let Some(byte) = actual.iter().zip(&expected).position(|(a, b)| a != b) {
                let (token, column) =
                    (byte / dtype.size() / sizes[1], byte / dtype.size() % sizes[1]);
                return Err(format!("{way}, token {token} differs at column {column}").into());
            }
        }
        if bytes_of(&outputs[1]) != bytes_of(&launch(block.call(&other))?) {
            return Err("the second call of a graph differs".into());
        }
        Ok(())
    })?;
    checks.outcome()
}
