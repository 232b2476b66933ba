//! Seeded tensors for any layer.

use std::collections::BTreeMap;

use fastrand::Rng;
use nibble_moe_codegen::spec::{
    Activations, Block, Definition, Format, Gemm, GlobalScale, Projection, Role, Routing,
};
use nibble_moe_codegen::{Shape, Spec, TensorSpec};
use nibble_moe_reference::{
    decode,
    host::{narrow, zeroed},
    places::Places,
    threads,
};
use nibble_moe_runtime::{Error, Result, Tensor, tensor::to_host};
use rayon::prelude::*;

use super::random::{generator, uniform};
use super::recipe::{Kind, Recipe};

/// Fills the padding between scales. It is NaN in every scale type and no zero point, so reading it
/// shows.
const JUNK: u8 = 0xFF;
/// Weights in a [`Kind::SmallIntegers`] row of the down matrix. Gate and up are at most 5 (two
/// products of up to 2, and a bias), their product 25, and so a row's result 5·2·25 + 1 < 256.
/// With routing weights of up to 3 on the input, scales are 1 and it is 5·49 + 1.
const SMALL_DOWN_WEIGHTS: usize = 5;
/// The largest code times the largest block scale.
const NVFP4_RANGE: f32 = 6.0 * FP8_RANGE;
const FP8_RANGE: f32 = 448.0;
/// How much larger a block's logits are than its input.
const ROUTER_GAIN: f32 = 1.25;

/// Host tensors for a layer, a linear or a block, by name. They depend only on the arguments.
pub fn synthetic_tensors(
    spec: &Spec,
    shape: &Shape,
    kind: Kind,
    seed: u64,
) -> Result<BTreeMap<String, Tensor>> {
    let definition = Definition::of(spec);
    definition.check(shape)?;
    if spec.is_block() {
        return block_tensors(spec, shape, kind, seed);
    }
    let routed = definition.is_routed();
    let mut seeded = Seeded { needed: spec.tensors(shape)?, routed, seed, made: BTreeMap::new() };
    for &projection in definition.projections() {
        let places = Places::new(definition, projection, shape);
        let recipe = Recipe::new(definition, projection, shape, kind);
        SeededMatrix { places, recipe, is_down: projection == Projection::Down }
            .make(definition, &mut seeded)?;
    }
    for name in &definition.epilogue().per_expert {
        seeded.floats(&format!("epilogue.{name}"), |rng| match kind {
            Kind::Varied => uniform(rng, 1.0, 3.0),
            Kind::SmallIntegers => rng.u8(1..=3).into(),
        })?;
    }
    for (gemm, projection) in [(Gemm::GateUp, Projection::Up), (Gemm::Down, Projection::Down)] {
        if definition.has_input_scales() {
            let gain = Recipe::new(definition, projection, shape, kind).excess_gain();
            // The first matrix's gain is made up for by smaller tokens.
            let size = if gemm == Gemm::GateUp { 1.0 / gain } else { 1.0 };
            let is_fp8 = definition.activation_mode() == Activations::Fp8;
            let range = if is_fp8 { FP8_RANGE } else { NVFP4_RANGE };
            let divides = definition.input_scale_convention(gemm) == GlobalScale::Divisor;
            seeded.floats(definition.input_scale_name(gemm), |rng| {
                let scale = size * uniform(rng, 8.0, 64.0) / range;
                if divides { 1.0 / scale } else { scale }
            })?;
        }
    }
    seeded.floats(Routing::BIAS, |rng| uniform(rng, -0.1, 0.1))?;
    for name in definition.routing().into_iter().flat_map(Routing::tensor_names) {
        seeded.floats(&name, |rng| uniform(rng, 0.5, 2.0))?;
    }
    if let Some(name) = definition.norm_weight_name() {
        seeded.floats(name, |rng| uniform(rng, 0.25, 1.5))?;
    }
    Ok(seeded.made)
}

fn block_tensors(
    spec: &Spec,
    shape: &Shape,
    kind: Kind,
    seed: u64,
) -> Result<BTreeMap<String, Tensor>> {
    let mut made = BTreeMap::new();
    for part in Definition::of(spec).parts(shape)? {
        let Some(role) = part.role.filter(|&role| role != Role::Router) else { continue };
        let (prefix, seed) = (part.prefix(), generator(seed, role.prefix(), 0).u64(..));
        let own = synthetic_tensors(&part.definition.into(), &part.shape, kind, seed)?;
        made.extend(own.into_iter().map(|(name, it)| (format!("{prefix}{name}"), it)));
    }
    let needed = spec.tensors(shape)?;
    let mut seeded = Seeded { needed, routed: false, seed, made };
    let dtype = Definition::of(spec).precision.dtype();
    let reach = ROUTER_GAIN * (3.0 / shape.hidden() as f32).sqrt();
    for (name, reach) in [
        (Block::ROUTER_WEIGHT, reach),
        (Block::SHARED_GATE_WEIGHT, reach),
        (Block::ROUTER_BIAS, 1.0),
    ] {
        seeded.fill(name, |_, rng, bytes| {
            let count = bytes.len() / dtype.size();
            let values: Vec<f32> = (0..count).map(|_| uniform(rng, -reach, reach)).collect();
            bytes.copy_from_slice(&narrow(dtype, &values));
        })?;
    }
    Ok(seeded.made)
}

struct Seeded {
    needed: Vec<TensorSpec>,
    routed: bool,
    seed: u64,
    made: BTreeMap<String, Tensor>,
}

impl Seeded {
    /// Makes a tensor if it is still needed, giving each expert a generator of its own.
    fn fill(&mut self, name: &str, each: impl Fn(usize, &mut Rng, &mut [u8]) + Sync) -> Result<()> {
        let Some(tensor) = self.needed.extract_if(.., |it| it.name() == name).next() else {
            return Ok(());
        };
        let mut bytes = zeroed(name, tensor.dtype(), tensor.shape())?;
        let size = bytes.len();
        let experts = tensor.shape().first().filter(|_| self.routed).map_or(1, |&count| count);
        threads::run(|| {
            bytes.par_chunks_mut(size / experts).enumerate().for_each(|(expert, bytes)| {
                each(expert, &mut generator(self.seed, name, expert), bytes);
            })
        });
        self.made.insert(name.into(), Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes)?);
        Ok(())
    }

    fn floats(&mut self, name: &str, value: impl Fn(&mut Rng) -> f32 + Sync) -> Result<()> {
        self.fill(name, |_, rng, bytes| {
            bytes.as_chunks_mut().0.fill_with(|| value(rng).to_le_bytes());
        })
    }
}

/// The tensors with one prefix.
struct SeededMatrix {
    places: Places,
    recipe: Recipe,
    is_down: bool,
}

impl SeededMatrix {
    fn make(&self, definition: &Definition, seeded: &mut Seeded) -> Result<()> {
        let (name, recipe) = (|part| self.places.source.tensor(part), &self.recipe);
        seeded.floats(&name("global_scale"), |rng| recipe.global_scale(rng))?;
        seeded.fill(&name("scale"), |_, rng, bytes| self.scales(rng, bytes))?;
        seeded.fill(&name("zero_point"), |_, rng, bytes| self.zero_points(rng, bytes))?;
        let scales = seeded.made.get(&name("scale")).map(to_host).transpose()?;
        if let Some(scales) = scales.map(|it| it.by_expert(definition)) {
            seeded.fill(&name("offset"), |at, rng, bytes| {
                self.offsets(rng, &scales.outer(at), bytes)
            })?;
        }
        seeded.fill(&name("group_index"), |_, rng, bytes| self.group_index(rng, bytes))?;
        seeded.fill(&name("bias"), |_, rng, bytes| {
            bytes.copy_from_slice(&narrow(definition.precision.dtype(), &self.biases(rng)));
        })?;
        if recipe.kind == Kind::Varied {
            return seeded.fill(&name("weight"), |_, rng, bytes| self.varied_codes(rng, bytes));
        }
        let made = |part| seeded.made.get(&name(part)).map(to_host).transpose();
        let zero_points = made("zero_point")?.map(|it| it.by_expert(definition));
        let group_index = made("group_index")?.map(|it| it.by_expert(definition));
        let small = if zero_points.is_some() { None } else { Some(self.small_codes()?) };
        seeded.fill(&name("weight"), |expert, rng, bytes| {
            let groups = self.groups(group_index.as_ref().map(|it| it.outer(expert)).as_deref());
            for row in 0..self.places.source.tensor_rows {
                let signs = self.small_row(rng).into_iter();
                let codes = if let Some(codes) = small {
                    signs.map(|sign| codes[sign]).collect::<Vec<_>>()
                } else {
                    let all = zero_points.as_ref().expect("there are zero points").outer(expert);
                    let zeros: Vec<u8> = self.places.scales_of(row).map(|at| all[at]).collect();
                    let code = |(sign, &group): (usize, &usize)| zeros[group] - 1 + sign as u8;
                    signs.zip(&groups).map(code).map(u16::from).collect()
                };
                let codes = decode::bytes_of_codes(recipe.format.element.bits(), &codes);
                self.places.write_row(row, &codes, bytes);
            }
        })
    }

    fn varied_codes(&self, rng: &mut Rng, bytes: &mut [u8]) {
        let codes = &self.recipe.codes;
        rng.fill(bytes);
        // Random bits become codes in place, which keeps a matrix of 10^9 weights quick.
        let code = |random: usize, bits: u32| codes[(random * codes.len()) >> bits];
        match self.recipe.format.element.bits() {
            _ if codes.len() == self.recipe.elements.len() => {}
            8 => bytes.iter_mut().for_each(|byte| *byte = code((*byte).into(), 8) as u8),
            bits @ ..8 => bytes.chunks_mut(bits << 10).for_each(|run| {
                let own = Vec::from_iter(
                    (0..8 * run.len() / bits).map(|_| codes[rng.usize(..codes.len())]),
                );
                run.copy_from_slice(&decode::bytes_of_codes(bits, &own));
            }),
            _ => bytes.as_chunks_mut().0.iter_mut().for_each(|pair| {
                *pair = code(u16::from_le_bytes(*pair).into(), 16).to_le_bytes();
            }),
        }
    }

    /// The codes of −1, 0 and 1.
    fn small_codes(&self) -> Result<[u16; 3]> {
        let zero = f32::from(self.recipe.format.element.offsets().is_some());
        let code = |value| self.recipe.elements.iter().position(|&element| element - zero == value);
        match [-1.0, 0.0, 1.0].map(code) {
            [Some(minus), Some(zero), Some(plus)] => Ok([minus, zero, plus].map(|it| it as u16)),
            _ => Err(Error::usage("small integers need a table that holds 0, 1 and -1".into())),
        }
    }

    /// A row of −1, 0 and 1, each plus 1.
    fn small_row(&self, rng: &mut Rng) -> Vec<usize> {
        let mut row = vec![1; self.places.source.columns];
        if self.is_down {
            (0..SMALL_DOWN_WEIGHTS)
                .for_each(|_| row[rng.usize(..self.places.source.columns)] = 2 * rng.usize(..2));
        } else {
            row.fill_with(|| rng.usize(..3));
        }
        row
    }

    /// Which of its row's scales each column has.
    fn groups(&self, group_index: Option<&[u8]>) -> Vec<usize> {
        let group = |column: usize| match group_index {
            Some(bytes) => i32::from_le_bytes(bytes.as_chunks().0[column]) as usize,
            None => column / self.places.span[1],
        };
        (0..self.places.source.columns).map(group).collect()
    }

    fn biases(&self, rng: &mut Rng) -> Vec<f32> {
        // Smaller tokens make up for the first matrix's gain, and nothing does for the second's.
        let size = if self.is_down { self.recipe.excess_gain() } else { 1.0 };
        let bias = |_| match self.recipe.kind {
            Kind::Varied => uniform(rng, -size, size),
            Kind::SmallIntegers => rng.i8(-1..=1).into(),
        };
        (0..self.places.source.tensor_rows).map(bias).collect()
    }

    fn scales(&self, rng: &mut Rng, bytes: &mut [u8]) {
        let of_type = self.recipe.format.scale.expect("it has a scale tensor").of_type;
        let size = of_type.dtype().size();
        bytes.fill(JUNK);
        self.places.scales.all().for_each(|offset| {
            let bits = self.recipe.scale(of_type, rng).to_le_bytes();
            bytes[offset * size..][..size].iter_mut().zip(bits).for_each(|(to, byte)| *to = byte);
        });
    }

    fn zero_points(&self, rng: &mut Rng, bytes: &mut [u8]) {
        let most = u8::MAX >> (8 - self.recipe.format.element.bits());
        let range = if self.recipe.kind == Kind::Varied { 0..=most } else { 1..=most - 1 };
        bytes.fill(JUNK);
        self.places.scales.all().for_each(|offset| bytes[offset] = rng.u8(range.clone()));
    }

    /// Each about centres its block's weights, or for small integers takes 1 from each code.
    fn offsets(&self, rng: &mut Rng, scales: &[u8], bytes: &mut [u8]) {
        let Format { element, scale, .. } = self.recipe.format;
        let [of_scales, own] = [scale.map(|it| it.of_type), element.offsets()]
            .map(|it| it.expect("it has both tensors").dtype());
        let codes = self.recipe.elements.len() as f32;
        bytes.fill(JUNK);
        self.places.scales.all().for_each(|at| {
            let zero =
                if self.recipe.kind == Kind::Varied { uniform(rng, 0.0, codes) } else { 1.0 };
            let offset = -zero * decode::float(of_scales, scales, at);
            bytes[at * own.size()..][..own.size()].copy_from_slice(&narrow(own, &[offset]));
        });
    }

    /// As act-order leaves it: groups of one size, with their columns scattered.
    fn group_index(&self, rng: &mut Rng, bytes: &mut [u8]) {
        let mut groups = self.groups(None);
        rng.shuffle(&mut groups);
        let words = bytes.as_chunks_mut().0.iter_mut();
        words.zip(groups).for_each(|(word, group)| *word = (group as i32).to_le_bytes());
    }
}
