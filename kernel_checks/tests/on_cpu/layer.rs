//! A layer whose kernels run on the CPU, from packing to the comparison with the oracle.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, pod_collect_to_vec};
use half::{bf16, f16};
use nibble_moe_codegen::{
    Arch, CallAddresses, DType, Kernel, Launch, Packing, Plan, RouteAddresses, Shape, Spec, Target,
    spec::Tile,
};
use nibble_moe_runtime::{
    Tensor,
    verify::{Batch, Kind, Oracle, synthetic_tensors},
};

use crate::{
    compile::{host_source, program},
    memory::{Access, Memory, POISON},
};

/// So few that a persistent block gets several tiles.
const TARGET: Target = Target { arch: Arch::Sm90a, sm_count: 3 };
const ROUTING_BIAS: &str = "routing.bias";
/// Poisoned elements after each row of the input, the output and the logits.
const ROW_GAP: usize = 8;

/// Where a call's routing comes from.
#[derive(Debug, Clone, Copy)]
pub enum Route {
    TopK,
    Logits(DType),
}

pub struct Layer {
    spec: Spec,
    shape: Shape,
    tuning: Vec<Tile>,
    oracle: Oracle,
    memory: Memory,
    packed: u64,
}

impl Layer {
    /// Packs seeded tensors.
    pub fn new(spec: &Spec, shape: &Shape, tuning: &[Tile]) -> Self {
        let tensors = synthetic_tensors(spec, shape, Kind::Varied, 1).unwrap();
        let mut memory = Memory::default();
        let packed = memory.add(&pack(spec, shape, &tensors), 256, Access::Read);
        memory.freeze();
        let oracle = Oracle::new(spec, shape, &tensors).unwrap();
        let (spec, shape, tuning) = (spec.clone(), shape.clone(), tuning.to_vec());
        Self { spec, shape, tuning, oracle, memory, packed }
    }

    pub fn batch(&self, tokens: usize) -> Batch {
        Batch::synthetic(&self.shape, Kind::Varied, tokens, 2)
    }

    /// Runs a call, checks every element, and returns the names of the kernels that ran.
    pub fn check(&mut self, batch: &Batch, route: Route, seed: u64) -> Result<Vec<String>, String> {
        self.check_sources(batch, route, seed, &host_source)
    }

    /// The same, with `source` giving each kernel's text.
    pub fn check_sources(
        &mut self,
        batch: &Batch,
        route: Route,
        seed: u64,
        source: &dyn Fn(&Kernel) -> String,
    ) -> Result<Vec<String>, String> {
        let plan = Plan::new(&self.spec, &self.shape, TARGET, batch.tokens, &self.tuning).unwrap();
        let (mut batch, mut memory) = (batch.clone(), self.memory.clone());
        let hidden = self.shape.hidden();
        let stride = hidden + ROW_GAP;
        let output = with_gaps(&vec![POISON; 2 * batch.x.len()], hidden, 2);
        let workspace = vec![POISON; plan.workspace_bytes(batch.tokens)];
        let call = CallAddresses {
            tokens: batch.tokens as u32,
            packed: self.packed,
            workspace: memory.add(&workspace, 256, Access::Write),
            input: memory.add(&with_gaps(cast_slice(&batch.x), hidden, 2), 16, Access::Read),
            input_stride: stride as u64,
            output: memory.add(&output, 16, Access::Write),
            output_stride: stride as u64,
            route: add_route(&mut memory, &mut batch, route),
        };
        let names = run(&mut memory, plan.kernels(), plan.launches(&call), seed, source)?;

        if let RouteAddresses::Logits { record: Some((ids, weights)), .. } = call.route {
            batch.ids = pod_collect_to_vec(memory.read(ids));
            batch.weights = pod_collect_to_vec(memory.read(weights));
            self.oracle.check_routing(&batch)?;
        }
        let written = memory.read(call.output);
        let rows = written.chunks(2 * stride).flat_map(|row| &row[..2 * hidden]);
        let dense: Vec<u8> = rows.copied().collect();
        if with_gaps(&dense, hidden, 2) != written {
            return Err("a kernel wrote between the output's rows".into());
        }
        let outcome = self.oracle.expect(&batch).check(&pod_collect_to_vec(&dense));
        outcome.map(|()| names).map_err(|mismatch| format!("wrong output: {mismatch}"))
    }
}

fn run(
    memory: &mut Memory,
    kernels: &[Kernel],
    launches: impl IntoIterator<Item = Launch>,
    seed: u64,
    source: &dyn Fn(&Kernel) -> String,
) -> Result<Vec<String>, String> {
    let run_one = |launch: Launch| {
        let kernel = &kernels[launch.kernel];
        memory.launch(&program(&source(kernel)), kernel, &launch, seed)?;
        Ok(kernel.name.clone())
    };
    launches.into_iter().map(run_one).collect()
}

/// The packed weights, made in two steps as a staging buffer would have it.
fn pack(spec: &Spec, shape: &Shape, tensors: &BTreeMap<String, Tensor>) -> Vec<u8> {
    let packing = Packing::new(spec, shape);
    let mut packed = vec![0; packing.bytes()];
    if let Some(bias) = tensors.get(ROUTING_BIAS).map(bytes_of) {
        packed[packing.routing_bias_offset()..][..bias.len()].copy_from_slice(&bias);
    }
    let experts = shape.local_experts().len();
    for step in [0..1, 1..experts] {
        let mut memory = Memory::default();
        let address = memory.add(&packed, 256, Access::Write);
        let mut sources = BTreeMap::new();
        for (name, tensor) in tensors.iter().filter(|(name, _)| *name != ROUTING_BIAS) {
            let part = bytes_of(&tensor.rows(step.clone()).unwrap());
            sources.insert(name.as_str(), (memory.add(&part, 16, Access::Read), tensor.shape()));
        }
        let launches = packing.launches(address, step, &|name| sources[name]);
        run(&mut memory, packing.kernels(), launches, 0, &host_source).unwrap();
        packed = memory.read(address).to_vec();
    }
    packing.check_status(&packed[packing.status_range()]).unwrap();
    packed
}

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    match tensor.dtype() {
        DType::Bf16 => pod_collect_to_vec(&tensor.to_vec::<bf16>().unwrap()),
        DType::F32 => pod_collect_to_vec(&tensor.to_vec::<f32>().unwrap()),
        _ => tensor.to_vec().unwrap(),
    }
}

/// Rounds the batch's logits to what the kernel is given.
fn add_route(memory: &mut Memory, batch: &mut Batch, route: Route) -> RouteAddresses {
    let Route::Logits(dtype) = route else {
        return RouteAddresses::TopK {
            ids: memory.add(cast_slice(&batch.ids), 16, Access::Read),
            weights: memory.add(cast_slice(&batch.weights), 16, Access::Read),
        };
    };
    let mut bytes = Vec::new();
    for logit in &mut batch.logits {
        let (brain, half) = (bf16::from_f32(*logit), f16::from_f32(*logit));
        let (value, stored) = match dtype {
            DType::Bf16 => (brain.to_f32(), &brain.to_ne_bytes()[..]),
            DType::F16 => (half.to_f32(), &half.to_ne_bytes()[..]),
            _ => (*logit, &logit.to_ne_bytes()[..]),
        };
        bytes.extend(stored);
        *logit = value;
    }
    let experts = batch.logits.len() / batch.tokens;
    let logits = memory.add(&with_gaps(&bytes, experts, dtype.size()), 16, Access::Read);
    let mut record = || memory.add(&vec![POISON; 4 * batch.ids.len()], 16, Access::Write);
    let record = Some((record(), record()));
    RouteAddresses::Logits { logits, dtype, stride: (experts + ROW_GAP) as u64, record }
}

/// Rows of `width` elements of `size` bytes, with a gap between each two.
fn with_gaps(dense: &[u8], width: usize, size: usize) -> Vec<u8> {
    dense.chunks(width * size).collect::<Vec<_>>().join(&vec![POISON; ROW_GAP * size][..])
}
