//! The calibrated scales that NVFP4 activations need, and that FP8 ones take where there are any.

use itertools::Itertools;
use nibble_moe_spec::{
    Activations, DType, Definition, Element, Gemm, GlobalScale, Quantization, Shape,
};
use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{FLOATS, Stem, Stored, narrow, resolve},
    matrix::Matrix,
    model::Checkpoint,
    options::{Options, Scope},
    survey::{Mlp, Small},
};

/// The second is transformers' own.
const FP8_SUFFIXES: &[&str] = &["input_scale", "activation_scale"];

type Tensors = Vec<(String, Small)>;

impl Checkpoint {
    pub(super) fn has_input_scale(&self, matrix: &Matrix) -> bool {
        let stem = self.folder.stem(&matrix.module, "");
        stem.names().any(|(_, suffix)| FP8_SUFFIXES.contains(&suffix.as_str()))
    }

    /// The tensors that routed experts list, from those of each expert and projection. A layer's scale
    /// is taken over every rank's experts, so that all ranks quantize a token alike.
    pub(super) fn input_scales(
        &self,
        block: &str,
        definition: &Definition,
        shape: &Shape,
        options: &Options,
    ) -> Result<Tensors> {
        let (folder, (_, names)) = (&self.folder, self.family(options, Scope::Experts)?);
        let container = self.container(block, &names).unwrap_or_default();
        // An expert's own modules for these roles, or the matrices that hold all experts.
        let projections = |roles: &[&str], id: usize| {
            let own = resolve(&container, &id.to_string());
            let module = if names.is_fused(folder, &container) { &container } else { &own };
            let is_one = roles.len() == 2 && names.stem(folder, module, "gate_up").exists();
            let roles = if is_one { &["gate_up"] } else { roles };
            Vec::from_iter(roles.iter().map(|role| names.stem(folder, module, role)))
        };
        let per_expert = definition.has_input_scales_per_expert();
        let ids = if per_expert { shape.local_experts() } else { 0..shape.experts() };
        widest(definition, |gemm| {
            let roles = match gemm {
                Gemm::GateUp => &["gate", "up"][usize::from(!definition.epilogue().gated)..],
                Gemm::Down => &["down"],
            };
            let of_expert = |id| {
                let own =
                    |stem| stored_scales(&stem, Some([id, shape.experts()]), definition, gemm);
                projections(roles, id).into_iter().map(own).flatten_ok().collect()
            };
            let scales = ids.clone().map(of_expert).collect::<Result<Vec<Vec<_>>>>()?;
            Ok(if per_expert { scales } else { vec![scales.concat()] })
        })
    }

    /// Those of a linear or a shared expert.
    pub(super) fn dense_input_scales(&self, definition: &Definition, mlp: &Mlp) -> Result<Tensors> {
        let of_first = mlp.projections.len() + 1 - definition.gemms().len();
        let (first, second) = mlp.projections.split_at(of_first);
        widest(definition, |gemm| {
            let own = [first, second][gemm as usize].iter().map(|projection| {
                let stem = self.folder.stem(&projection.experts[0].module, "");
                stored_scales(&stem, None, definition, gemm)
            });
            Ok(vec![own.collect::<Result<Vec<_>>>()?.concat()])
        })
    }
}

/// For each product, a tensor with the widest range of each list of scales.
fn widest(
    definition: &Definition,
    lists: impl Fn(Gemm) -> Result<Vec<Vec<f32>>>,
) -> Result<Tensors> {
    let tensor = |&gemm: &Gemm| {
        let wider = match definition.input_scale_convention(gemm) {
            GlobalScale::Multiplier => f32::max,
            GlobalScale::Divisor => f32::min,
        };
        let (name, lists) = (definition.input_scale_name(gemm), lists(gemm)?);
        let shape = vec![lists.len()];
        let data =
            narrow(DType::F32, lists.into_iter().filter_map(|it| it.into_iter().reduce(wider)));
        let scales = Stored { name: name.into(), dtype: Dtype::F32, shape, data };
        Ok((name.into(), Small::Tensor(scales)))
    };
    definition.gemms().iter().filter(|_| definition.has_input_scales()).map(tensor).collect()
}

/// One, or one for each of gate and up. A tensor may hold those of all experts, of which `expert` is
/// the id and the count.
fn stored_scales(
    module: &Stem,
    expert: Option<[usize; 2]>,
    definition: &Definition,
    gemm: Gemm,
) -> Result<Vec<f32>> {
    let (mode, format) = (definition.activation_mode(), definition.matrix(gemm).format);
    let (weights, remedy) = match mode {
        Activations::Fp8 => ("FP8", "use bf16 activations, or declare `Fp8 { per: Row }`"),
        _ => {
            ("NVFP4", "use bf16 or mxfp8 activations, or a checkpoint that is calibrated for W4A4")
        }
    };
    // Other weights may have an `input_scale` too, but for another range.
    let suffixes = match (mode, format.element, format.global) {
        (Activations::Fp8, Element::E4m3, _) => FP8_SUFFIXES,
        (Activations::NvFp4, Element::E2m1, Some(GlobalScale::Multiplier)) => &["input_scale"],
        (Activations::NvFp4, Element::E2m1, Some(GlobalScale::Divisor)) => &["input_global_scale"],
        _ => {
            return Err(Error::unsupported(format!(
                "{mode} activations need a calibrated `input_scale` or `input_global_scale`, which \
                 only {weights} weights come with, and `{}` has other weights; {remedy}",
                module.name
            )));
        }
    };
    let Some((name, _)) = module.names().find(|(_, found)| suffixes.contains(&found.as_str()))
    else {
        return Err(Error::unsupported(format!(
            "{mode} activations need calibrated input scales, but there is no `{}.{}`; {remedy}",
            module.name, suffixes[0]
        )));
    };
    let stored = module.folder.get(name)?;
    let stored = match expert {
        Some([id, count]) if stored.shape.first() == Some(&count) => stored.outer(id),
        _ => stored,
    };
    let is_pair = gemm == Gemm::GateUp && stored.shape == [2];
    let stored = if is_pair { stored.expect(FLOATS, &[2])? } else { stored.scalar()? };
    if let Some(scale) = stored.floats().find(|it| !Quantization::INPUT_SCALES.contains(it)) {
        return Err(Error::checkpoint(format!(
            "`{}` is {scale:?}, which is not a calibrated input scale; {remedy}",
            stored.name
        )));
    }
    Ok(stored.floats().collect())
}
