//! What a tuning file says about one layer on one GPU, and the tiles that follow from it.

use std::ops::RangeInclusive;

use nibble_moe_codegen::{
    DType, Shape, Spec, Target, check_tiles, same_kernels,
    spec::{Definition, Element, Fields, Format, Gemm, Kind, Knobs, Tile},
};
use serde::{Deserialize, Serialize};

use super::knobs;
use crate::{Error, Result, device::Device, schedule::Schedule};

/// A bucket says nothing about token counts that are further than this factor from its own.
const REACH: f64 = 1.5;

/// The card that a layer is tuned or built for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gpu<'a> {
    pub name: &'a str,
    pub target: Target,
}

impl Gpu<'_> {
    pub fn of(device: &Device) -> Result<Self> {
        let refusal = || Error::usage("the CPU device has no kernels to time; use a GPU".into());
        let context = device.0.ok_or_else(refusal)?;
        Ok(Self { name: &context.name, target: context.target()? })
    }
}

/// What a file chooses for a layer, and what in it was passed over.
#[derive(Debug, Default)]
pub struct Tuned {
    pub tiles: Vec<Tile>,
    pub warnings: Vec<String>,
}

/// Whatever a later release may add to is a string, so that its entries are kept and only differ.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    gpu: Card,
    shape: Sizes,
    weights: Weights,
    #[serde(default, rename = "bucket")]
    pub buckets: Vec<Bucket>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Card {
    name: String,
    arch: String,
    sm_count: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Sizes {
    hidden: usize,
    intermediate: usize,
    experts: usize,
    local_experts: usize,
    top_k: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Weights {
    /// `dense` or `linear`; left out for routed experts.
    kind: Option<String>,
    gate_up: String,
    down: String,
    gated: bool,
    /// What they are quantized to; left out for 16-bit ones.
    activations: Option<String>,
    /// `f32`, whose results take no shared memory; left out for 16 bits.
    output: Option<String>,
    /// Such a layer has fewer schedules to choose from.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    batch_invariant: bool,
}

/// The outcome at one token count. With no schedule, the heuristic's choice stood.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    pub tokens: u32,
    pub gate_up: Option<String>,
    pub down: Option<String>,
    pub us: Option<f64>,
    pub default_us: Option<f64>,
}

impl Entry {
    /// An entry with no buckets.
    pub fn new(gpu: Gpu<'_>, spec: &Spec, shape: &Shape) -> Self {
        let (definition, Target { arch, sm_count, .. }) = (Definition::of(spec), gpu.target);
        // A linear's key has its one format twice.
        let format_of = |gemm: Option<&Gemm>| {
            gemm.map_or_else(String::new, |&gemm| describe(definition.matrix(gemm).format))
        };
        Self {
            gpu: Card { name: gpu.name.into(), arch: arch.to_string(), sm_count },
            shape: Sizes {
                hidden: shape.hidden(),
                intermediate: shape.intermediate(),
                experts: shape.experts(),
                local_experts: shape.local_experts().len(),
                top_k: shape.top_k(),
            },
            weights: Weights {
                kind: match definition.kind() {
                    Kind::Routed => None,
                    Kind::Dense => Some("dense".into()),
                    Kind::Linear => Some("linear".into()),
                    Kind::Norm => Some("norm".into()),
                },
                gate_up: format_of(definition.gemms().first()),
                down: format_of(definition.gemms().last()),
                gated: definition.epilogue().gated,
                activations: definition.activations().map(|_| spec.activations().to_string()),
                output: (definition.output_dtype() == DType::F32).then(|| "f32".into()),
                batch_invariant: definition.is_batch_invariant(),
            },
            buckets: Vec::new(),
        }
    }

    /// Its card, taken to have its architecture's shared memory.
    pub fn gpu(&self) -> Option<Gpu<'_>> {
        let Card { name, arch, sm_count } = &self.gpu;
        let reference = Target::reference(arch.parse().ok()?);
        Some(Gpu { name, target: Target { sm_count: *sm_count, ..reference } })
    }

    pub fn has_key_of(&self, other: &Self) -> bool {
        (&self.gpu, &self.shape, &self.weights) == (&other.gpu, &other.shape, &other.weights)
    }

    pub fn with_16_bit_output(&self) -> Self {
        Self { weights: Weights { output: None, ..self.weights.clone() }, ..self.clone() }
    }

    /// The tiles of the buckets that still apply. The buckets are in rising order.
    pub fn tuned(&self, spec: &Spec, shape: &Shape, target: Target) -> Tuned {
        let mut tuned = Tuned::default();
        for (bucket, batch) in self.buckets.iter().zip(self.ranges()) {
            let checked = |knobs| {
                // The tuner has checked and timed no others.
                let tried = same_kernels(knobs, bucket.tokens);
                let batch = *batch.start().max(tried.start())..=*batch.end().min(tried.end());
                let tiles = Schedule(knobs).tiles(batch);
                check_tiles(spec, shape, target, &tiles).map(|()| tiles).map_err(|e| e.to_string())
            };
            match bucket.knobs(spec.is_linear()).and_then(|knobs| knobs.map(checked).transpose()) {
                Ok(tiles) => tuned.tiles.extend(tiles.into_iter().flatten()),
                Err(problem) => tuned.warnings.push(format!(
                    "the schedule for {} tokens does not apply: {problem}",
                    bucket.tokens
                )),
            }
        }
        tuned
    }

    /// Each bucket serves the token counts within its reach to which it is the nearest by ratio.
    fn ranges(&self) -> Vec<RangeInclusive<u32>> {
        let tokens = |index| self.buckets.get(index).map(|it: &Bucket| f64::from(it.tokens));
        let range = |(index, bucket): (usize, &Bucket)| {
            let own = f64::from(bucket.tokens);
            let between = |other| tokens(other).map(|other| (own * other).sqrt().floor());
            let below = index.checked_sub(1).and_then(between).unwrap_or(0.0);
            let above = between(index + 1).unwrap_or(f64::INFINITY);
            (below + 1.0).max((own / REACH).ceil()) as u32..=above.min(own * REACH) as u32
        };
        self.buckets.iter().enumerate().map(range).collect()
    }
}

impl Bucket {
    fn knobs(&self, is_linear: bool) -> Result<Option<[Knobs; 2]>, String> {
        Ok(match (&self.gate_up, &self.down) {
            (None, None) => None,
            (Some(only), None) if is_linear => Some([knobs::parse(only)?, Knobs::default()]),
            (_, Some(_)) if is_linear => return Err("a linear has no `down`".into()),
            (Some(gate_up), Some(down)) => Some([knobs::parse(gate_up)?, knobs::parse(down)?]),
            _ => return Err("it must have both `gate_up` and `down`, or neither".into()),
        })
    }
}

/// The part of a format that decides the cast. A global scale costs one multiplication per sum.
fn describe(format: Format) -> String {
    let fields = Fields::default().with("element", format.element.word());
    let entries = if let Element::Table(values) = format.element { values.len() } else { 16 };
    let fields = fields.unless("entries", entries, 16).optional("scale", format.scale);
    let fields = fields.optional("offset", format.element.offsets());
    fields.flag("act_order", format.has_group_index()).to_string()
}
