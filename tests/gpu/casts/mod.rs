//! Every kind of cast, seen one weight at a time, and the values that are refused.
//!
//! One matrix of an expert is a probe and the other is the identity, so a one-hot token copies a
//! column of the probe to the output.

mod probe;

use half::{bf16, f16};
use nibble_moe::{DType, Device, Layer, Route, Tensor};
use nibble_moe_tools::verify::{Kind, synthetic_tensors};

use crate::checks::Checks;
use crate::guards::finish;
use crate::support::{self, Tensors, replace};
use crate::{Outcome, Test};
use probe::{Family, WIDTH};

const PER_ROW: [usize; 2] = [1, WIDTH];

/// Between them, each way to make elements with each way to scale them. `kernel_checks` runs all
/// the other combinations on the CPU.
const IN_BF16: [(&str, &str, [usize; 2]); 21] = [
    ("E2m1", "Ue8m0", [1, 32]),
    ("E2m1", "E4m3", [1, 16]),
    ("E2m1", "F16", [1, 32]),
    ("Int4", "Bf16", [1, 32]),
    ("Int4Offset8", "Ue8m0", [1, 32]),
    ("Uint4", "Bf16", [1, 16]),
    ("Uint4", "F16", [1, 64]),
    ("Table", "Bf16", [1, 64]),
    ("Table", "F32", [1, 64]),
    ("Int8", "Bf16", PER_ROW),
    ("Int8", "F16", [1, 32]),
    ("E4m3", "F32", [16, 32]),
    ("E4m3", "None", PER_ROW),
    ("E5m2", "E4m3", [1, 32]),
    ("F16", "None", PER_ROW),
    ("Int2", "Bf16", [1, 32]),
    ("Uint3", "Bf16", [1, 64]),
    ("Uint7", "F32", [1, 16]),
    ("E2m3", "Ue8m0", [1, 32]),
    ("Table3", "Bf16", [1, 32]),
    ("Affine2", "Bf16", [1, 32]),
];
const IN_F16: [(&str, &str, [usize; 2]); 12] = [
    ("E2m1", "E4m3", [1, 16]),
    ("Int4Offset8", "Ue8m0", [1, 32]),
    ("Uint4", "F16", [1, 32]),
    ("Table", "F16", [1, 64]),
    ("Int8", "F32", [1, 16]),
    ("E4m3", "Bf16", [1, 32]),
    ("E5m2", "F16", [1, 32]),
    ("Bf16", "None", PER_ROW),
    ("Uint3", "F16", [1, 64]),
    ("Int5", "F16", [1, 32]),
    ("E3m2", "Ue8m0", [1, 32]),
    ("Affine6", "F32", [1, 32]),
];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![Test::new("casts::bad_scales_are_refused", bad_scales_are_refused)];
    for (precision, formats) in [("Bf16", &IN_BF16[..]), ("F16", &IN_F16)] {
        let family =
            |(element, scale, span)| Family { element, scale, span, act_order: false, precision };
        let act_order = Family { act_order: true, ..family(("Uint4", "F16", [1, 32])) };
        for family in formats.iter().copied().map(family).chain([act_order]) {
            let name = format!("casts::{family}").to_lowercase();
            tests.push(Test::new(name, move |device| is_exact(family, device)));
        }
    }
    tests
}

fn is_exact(family: Family, device: &Device) -> Outcome {
    let spec = support::spec(&format!(
        "weights: MxInt4 {{ {} }} as {}, epilogue: Identity,
         tiling: [
             Tile {{ batch: 1..=2, scheduler: PerSlot }},
             Tile {{ batch: 3.., scheduler: Persistent, tile_rows: 128, tile_tokens: 32, tile_k: 128 }},
         ]",
        family.declaration(),
        family.precision
    ));
    // Expert 2p has probe p as its first matrix, and expert 2p + 1 as its second.
    let (probes, identity) = (family.probes(), family.identity());
    let shape = support::shape([WIDTH, WIDTH, 2 * probes.len(), 1]);
    let up: Vec<_> = probes.iter().flat_map(|probe| [probe, &identity]).collect();
    let down: Vec<_> = probes.iter().flat_map(|probe| [&identity, probe]).collect();
    let (wanted, mut tensors) = (spec.tensors(&shape)?, Tensors::new());
    for (prefix, experts) in [("up", up), ("down", down)] {
        for part in family.parts(&experts) {
            let name = format!("{prefix}.{}", part.name);
            let like = wanted.iter().find(|it| it.name() == name).ok_or("a tensor too many")?;
            tensors.insert(name, Tensor::from_bytes(like.dtype(), like.shape(), part.bytes)?);
        }
    }
    let layer = Layer::builder(spec, &shape).tensors(tensors).max_tokens(WIDTH).build(device)?;

    let mut checks = Checks::default();
    for tokens in [WIDTH, 2] {
        for (parity, gemm) in ["first", "second"].into_iter().enumerate() {
            checks.line(
                &format!("{tokens} tokens, {gemm} product, probe"),
                0..probes.len(),
                |index| {
                    let expert = (2 * index + parity) as i32;
                    let weights = match family.precision {
                        "F16" => read(&layer, device, expert, tokens, f16::ONE),
                        _ => read(&layer, device, expert, tokens, bf16::ONE),
                    };
                    Ok(probes[index].check(&weights?)?)
                },
            )?;
        }
    }
    checks.outcome()
}

/// The product of an expert's matrices, row by row, from calls of so many tokens.
fn read<T>(layer: &Layer, device: &Device, expert: i32, tokens: usize, one: T) -> Outcome<Vec<f32>>
where
    T: nibble_moe::Element + Default + Into<f32>,
{
    let mut hot = vec![T::default(); WIDTH * WIDTH];
    hot.iter_mut().step_by(WIDTH + 1).for_each(|value| *value = one);
    let x = Tensor::from_slice(&[WIDTH, WIDTH], &hot)?.to(device)?;
    let output = Tensor::zeros(device, x.dtype(), x.shape())?;
    let ids = Tensor::from_slice(&[tokens, 1], &vec![expert; tokens])?.to(device)?;
    let weights = Tensor::from_slice(&[tokens, 1], &vec![1f32; tokens])?.to(device)?;
    let (mut workspace, stream) = (layer.workspace()?, device.stream()?);
    for first in (0..WIDTH).step_by(tokens) {
        let (x, mut output) = (x.rows(first..first + tokens)?, output.rows(first..first + tokens)?);
        layer.call(&x, Route::top_k(&ids, &weights)).launch(
            &mut output,
            &mut workspace,
            &stream,
        )?;
    }
    finish(&stream)?;
    let columns = output.to_vec::<T>()?;
    Ok((0..WIDTH * WIDTH).map(|at| columns[at % WIDTH * WIDTH + at / WIDTH].into()).collect())
}

fn bad_scales_are_refused(device: &Device) -> Outcome {
    let float = |value: f32| value.to_le_bytes().to_vec();
    let divided = "NvFp4 { global: Divisor }";
    let shape = support::shape([64, 96, 3, 2]);
    for (format, name, bad) in [
        (divided, "gate.scale", vec![0x7F]),
        (divided, "down.scale", vec![0xFF]),
        (divided, "up.global_scale", float(0.0)),
        (divided, "gate.global_scale", float(f32::NAN)),
        (divided, "down.global_scale", float(f32::INFINITY)),
        ("MxFp4", "up.scale", vec![0xFF]),
        ("MxInt4", "up.scale", bf16::NAN.to_le_bytes().to_vec()),
        ("MxInt4", "down.scale", bf16::NEG_INFINITY.to_le_bytes().to_vec()),
    ] {
        let spec = support::spec(&format!("weights: {format} as Bf16, epilogue: SwiGlu"));
        let mut tensors = synthetic_tensors(&spec, &shape, Kind::Varied, 1)?;
        let mut bytes: Vec<u8> = match tensors[name].dtype() {
            DType::F32 => bytemuck::pod_collect_to_vec(&tensors[name].to_vec::<f32>()?),
            DType::Bf16 => bytemuck::pod_collect_to_vec(&tensors[name].to_vec::<bf16>()?),
            _ => tensors[name].to_vec()?,
        };
        bytes.splice(bytes.len() - bad.len().., bad.clone());
        replace(&mut tensors, name, &bytes);
        match Layer::builder(spec, &shape).tensors(tensors).max_tokens(1).build(device) {
            Err(error) if error.to_string().contains(name) => {}
            Err(error) => {
                return Err(format!("a bad `{name}` of {format} is not named in: {error}").into());
            }
            Ok(_) => return Err(format!("{format} accepts the bytes {bad:x?} in `{name}`").into()),
        }
    }
    Ok(())
}
