//! Every code with every scale, seen one weight at a time, and the scales that are refused.
//!
//! One matrix of an expert is the probe and the other is the identity, so a one-hot token copies a
//! column of the probe to the output. The expected values come from tables, not from the CPU device.

use std::array;

use half::bf16;
use nibble_moe::{DType, Device, Layer, Tensor};
use nibble_moe_runtime::verify::{Batch, Expected, Kind, synthetic_tensors};

use crate::rig::{Checks, Rig};
use crate::support::{self, Tensors, replace, vector};
use crate::{Outcome, Test};

const WIDTH: usize = 128;
/// The scales of a window lie within this many binades. Kernels rescale an expert's scales by
/// one power of two, so an expert cannot hold the whole range at once.
const BINADES: usize = 32;
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The bits and the value of a scale.
type Scale = (u16, f32);

#[derive(Clone, Copy)]
struct Cast {
    element: &'static str,
    scale: &'static str,
    block: usize,
}

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::new();
    for element in ["Int4", "Int4Offset8", "E2m1"] {
        for (scale, block) in [("Bf16", 32), ("E4m3", 16), ("Ue8m0", 32)] {
            let name = format!("casts::{element}_with_{scale}").to_lowercase();
            tests.push(Test::new(name, move |device| Cast { element, scale, block }.run(device)));
        }
    }
    tests.push(Test::new("casts::bad_scales_are_refused", bad_scales_are_refused));
    tests
}

impl Cast {
    fn elements(self) -> [f32; 16] {
        array::from_fn(|code| match self.element {
            "Int4" => f32::from((code as i8) << 4 >> 4),
            "Int4Offset8" => code as f32 - 8.0,
            _ => E2M1[code % 8] * if code < 8 { 1.0 } else { -1.0 },
        })
    }

    /// Sets of scales that each go into one probe, and the scale 1.
    fn windows(self) -> (Vec<Vec<Scale>>, u16) {
        let table = |name| {
            let values = (0..).zip(vector::<f32>("quantizers", name).1);
            values.filter(|(_, value)| !value.is_nan()).collect::<Vec<Scale>>()
        };
        match self.scale {
            "E4m3" => (vec![table("table.e4m3")], 0x38),
            "Ue8m0" => {
                let mut scales = table("table.ue8m0");
                // The cast of integers lifts a sum by 2^133, so kernels refuse the last binades.
                scales.retain(|&(_, value)| self.element == "E2m1" || value < 2f32.powi(122));
                (scales.chunks(BINADES).map(Vec::from).collect(), 127)
            }
            _ => {
                // Every mantissa with both signs, and both zeros, from 2^-112 to 2^110.
                let window = |lowest: u16| {
                    let bits =
                        (0..256).map(|i| (i / 128) << 15 | (lowest + i * 7 % 31) << 7 | (i % 128));
                    bits.chain([0, 0x8000])
                        .map(|bits| (bits, bf16::from_bits(bits).to_f32()))
                        .collect()
                };
                ((15..230).step_by(BINADES).map(window).collect(), 0x3F80)
            }
        }
    }

    fn run(self, device: &Device) -> Outcome {
        let Self { element, scale, block } = self;
        let format = format!("MxInt4 {{ element: {element}, scale: {scale} per {block} }}");
        let spec = support::spec(&format!("weights: {format} as Bf16, epilogue: Identity"));
        let (windows, one) = self.windows();
        let probes: Vec<Matrix> = windows.iter().map(|window| self.probe(window)).collect();
        let identity = self.identity(one);
        // Expert 2w has window w in its first matrix, and expert 2w + 1 in its second.
        let shape = support::shape([WIDTH, WIDTH, 2 * probes.len(), 1]);
        let mut tensors = Tensors::new();
        self.insert(&mut tensors, "up", probes.iter().flat_map(|probe| [probe, &identity]))?;
        self.insert(&mut tensors, "down", probes.iter().flat_map(|probe| [&identity, probe]))?;
        let rig = Rig::new(device, &spec, &shape, &tensors, WIDTH)?;

        let mut checks = Checks::default();
        let all: Vec<usize> = (0..WIDTH).collect();
        let few: Vec<Vec<usize>> = all.chunks(2).map(Vec::from).collect();
        for (title, batches) in [("128 tokens", vec![all]), ("2 tokens", few)] {
            for (parity, gemm) in ["first", "second"].into_iter().enumerate() {
                checks.line(&format!("{title}, {gemm} product, window"), 0..probes.len(), |index| {
                    batches.iter().try_for_each(|columns| {
                        let (batch, expected) = probes[index].read(columns, 2 * index + parity);
                        rig.check(&batch, &expected).map(drop).map_err(|error| {
                            let (first, scales) = (columns[0], &windows[index]);
                            let (low, high) = (scales[0].0, scales[scales.len() - 1].0);
                            let place = format!("token t, column r is row r, column {first} + t");
                            format!("{error}\n  {place} of a matrix with scales {low:#x} … {high:#x}").into()
                        })
                    })
                })?;
            }
        }
        checks.outcome()
    }

    /// Each block holds every code, and each scale has a block.
    fn probe(self, window: &[Scale]) -> Matrix {
        let elements = self.elements();
        let zero = self.code_of(0.0);
        let mut matrix = Matrix::default();
        assert!(window.len() <= WIDTH * WIDTH / self.block);
        for (index, &(bits, scale)) in
            window.iter().cycle().take(WIDTH * WIDTH / self.block).enumerate()
        {
            matrix.scales.push(bits);
            for position in 0..self.block {
                let code = (position + index + index / 16) % 16;
                let weight = bf16::from_f32(elements[code] * scale);
                // A weight past BF16's range would turn the zeros of a one-hot token into NaN.
                let (code, weight) =
                    if weight.is_finite() { (code as u8, weight) } else { (zero, bf16::ZERO) };
                matrix.codes.push(code);
                matrix.weights.push(weight);
            }
        }
        matrix
    }

    fn identity(self, one: u16) -> Matrix {
        let codes = [self.code_of(0.0), self.code_of(1.0)];
        Matrix {
            codes: (0..WIDTH * WIDTH)
                .map(|at| codes[usize::from(at / WIDTH == at % WIDTH)])
                .collect(),
            scales: vec![one; WIDTH * WIDTH / self.block],
            weights: Vec::new(),
        }
    }

    fn code_of(self, value: f32) -> u8 {
        self.elements().iter().position(|&element| element == value).unwrap() as u8
    }

    fn insert<'a>(
        self,
        tensors: &mut Tensors,
        prefix: &str,
        experts: impl Iterator<Item = &'a Matrix>,
    ) -> Outcome {
        let dtype = if self.scale == "Bf16" { DType::Bf16 } else { DType::U8 };
        let (mut codes, mut scales) = (Vec::new(), Vec::new());
        for matrix in experts {
            let bytes: Vec<u8> =
                matrix.codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
            codes.push(Tensor::from_slice(&[WIDTH, WIDTH / 2], &bytes)?);
            let bytes = matrix
                .scales
                .iter()
                .flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size()));
            scales.push(Tensor::from_bytes(
                dtype,
                &[WIDTH, WIDTH / self.block],
                bytes.collect::<Vec<_>>(),
            )?);
        }
        tensors.insert(format!("{prefix}.weight"), Tensor::stack(codes)?);
        tensors.insert(format!("{prefix}.scale"), Tensor::stack(scales)?);
        Ok(())
    }
}

#[derive(Default)]
struct Matrix {
    codes: Vec<u8>,
    scales: Vec<u16>,
    weights: Vec<bf16>,
}

impl Matrix {
    /// One token for each of these columns, and the output that shows them.
    fn read(&self, columns: &[usize], expert: usize) -> (Batch, Expected) {
        // A power of two that brings the weights well into the normal range.
        let largest = self.weights.iter().map(|weight| weight.to_bits() >> 7 & 255).max().unwrap();
        let hot = bf16::from_bits((254 - largest).clamp(64, 190) << 7);
        let tokens = columns.len();
        let mut x = vec![bf16::ZERO; tokens * WIDTH];
        let mut output = Vec::new();
        for (token, &column) in columns.iter().enumerate() {
            x[token * WIDTH + column] = hot;
            output.extend(self.weights[column..].iter().step_by(WIDTH).map(|&weight| weight * hot));
        }
        let (ids, weights) = (vec![expert as i32; tokens], vec![1.0; tokens]);
        (Batch { tokens, x, ids, weights, logits: Vec::new() }, Expected::exactly(&output, WIDTH))
    }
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
