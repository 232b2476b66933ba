//! Matrices that hold every code under awkward scales, and the exact weights that they stand for.
//! The values come from the types' definitions, not from the CPU device. `kernel_checks` shares this.

use std::fmt;

use half::{bf16, f16};

/// The rows and the columns of a probe.
pub const WIDTH: usize = 128;
/// Has a zero and a one, and entries that fill the mantissa.
const TABLE: [f32; 16] = [
    -1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0, 0.0796, 0.1609, 0.2461,
    0.3379, 0.4407, 5.626, 0.7230, 1.0,
];

/// A format and its precision, in the words of a declaration. Besides those, `Table2` and `Table3` are
/// tables for so many bits, and `Affine2` and so on have offsets.
#[derive(Clone, Copy)]
pub struct Family {
    pub element: &'static str,
    /// A scale type, or `None`.
    pub scale: &'static str,
    /// The rows and columns that share a scale.
    pub span: [usize; 2],
    pub act_order: bool,
    pub precision: &'static str,
}

/// One expert's matrix.
#[derive(Clone)]
pub struct Probe {
    family: Family,
    codes: Vec<u32>,
    /// The bits of each block's scale.
    scales: Vec<u32>,
    zero_points: Vec<u32>,
    /// Each is a value of its type.
    offsets: Vec<f32>,
    groups: Vec<u32>,
    /// Brings the largest weight to where the precision holds all the others.
    global_scale: f32,
}

/// A tensor of the experts' probes.
pub struct Part {
    pub name: &'static str,
    pub bytes: Vec<u8>,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { element, scale, span: [rows, columns], precision, .. } = self;
        let order = if self.act_order { "_act_order" } else { "" };
        write!(f, "{element}_with_{scale}_per_{rows}x{columns}{order}_as_{precision}")
    }
}

impl Family {
    /// The format's fields.
    pub fn declaration(self) -> String {
        let element = match self.kind() {
            "Table" => format!("Table{:?}", self.table()),
            "Affine" => format!("Uint{}, offset: {}", self.bits(), self.offset_type()),
            _ => self.element.into(),
        };
        let (scale, order) = (self.scale, if self.act_order { ", act_order: true" } else { "" });
        let scale = match self.span {
            _ if scale == "None" => scale.into(),
            [1, WIDTH] if !self.act_order => format!("{scale} per Row"),
            [1, columns] => format!("{scale} per {columns}"),
            tile => format!("{scale} per {tile:?}"),
        };
        format!("element: {element}, scale: {scale}, global: Multiplier{order}")
    }

    /// One for each set of scales. An expert's scales are all lifted by one power of two, so no
    /// expert can hold the whole range at once.
    pub fn probes(self) -> Vec<Probe> {
        self.windows().iter().enumerate().map(|(seed, window)| self.probe(window, seed)).collect()
    }

    /// The identity matrix.
    pub fn identity(self) -> Probe {
        let code_of = |value| self.codes().find(|&code| self.value(code, 0) == value).unwrap();
        let codes = [code_of(0.0), code_of(1.0)];
        let one = match self.scale {
            "Bf16" => 0x3F80,
            "F16" => 0x3C00,
            "E4m3" => 0x38,
            "Ue8m0" => 127,
            _ => 1f32.to_bits(),
        };
        Probe {
            family: self,
            codes: (0..WIDTH * WIDTH).map(|at| codes[usize::from(at % (WIDTH + 1) == 0)]).collect(),
            scales: vec![one; self.blocks()],
            zero_points: vec![0; self.blocks()],
            offsets: vec![0.0; self.blocks()],
            groups: vec![0; WIDTH],
            global_scale: 1.0,
        }
    }

    /// The tensors of these experts.
    pub fn parts(self, experts: &[&Probe]) -> Vec<Part> {
        let part = |name, bits: usize, numbers: fn(&Probe) -> Vec<u32>| {
            let numbers: Vec<u32> = experts.iter().flat_map(|probe| numbers(probe)).collect();
            let bit = |at: usize| (numbers[at / bits] >> (at % bits) & 1) as u8;
            let byte = |at: usize| (0..8).map(|place| bit(8 * at + place) << place).sum();
            Part { name, bytes: (0..numbers.len() * bits / 8).map(byte).collect() }
        };
        let mut parts = vec![
            part("weight", bits_of(self.element), |probe| probe.codes.clone()),
            part("global_scale", 32, |probe| vec![probe.global_scale.to_bits()]),
        ];
        if self.scale != "None" {
            parts.push(part("scale", bits_of(self.scale), |probe| probe.scales.clone()));
        }
        if self.kind() == "Affine" {
            let bits = |probe: &Probe| {
                probe.offsets.iter().map(|&it| encode(probe.family.offset_type(), it)).collect()
            };
            parts.push(part("offset", bits_of(self.offset_type()), bits));
        }
        if self.kind() == "Uint" {
            parts.push(part("zero_point", 8, |probe| probe.zero_points.clone()));
        }
        if self.act_order {
            parts.push(part("group_index", 32, |probe| probe.groups.clone()));
        }
        parts
    }

    /// The element without its bits.
    pub fn kind(self) -> &'static str {
        self.element.trim_end_matches(char::is_numeric)
    }

    fn bits(self) -> usize {
        bits_of(self.element)
    }

    fn table(self) -> Vec<f32> {
        let few = [7, 15, 13, 0, 1, 6, 8, 11].map(|code| TABLE[code]);
        if self.bits() == 4 { TABLE.into() } else { few[..1 << self.bits()].into() }
    }

    fn offset_type(self) -> &'static str {
        if bits_of(self.scale) > 8 { self.scale } else { "F32" }
    }

    fn is_f16(self) -> bool {
        self.precision == "F16"
    }

    fn grid(self) -> [usize; 2] {
        self.span.map(|extent| WIDTH.div_ceil(extent))
    }

    fn blocks(self) -> usize {
        self.grid().iter().product()
    }

    /// Those of finite elements. BF16 weights stop short of where a tensor core's sum would
    /// underflow, and of where F16 overflows.
    fn codes(self) -> impl Iterator<Item = u32> {
        (0..1 << bits_of(self.element)).filter(move |&code| {
            let size = self.value(code, 0).abs();
            size < 65536.0 && (size == 0.0 || size > 1e-12)
        })
    }

    fn value(self, code: u32, zero_point: u32) -> f64 {
        let converted = |value: f64| match self.precision {
            "F16" => f16::from_f32(value as f32).to_f64(),
            _ => bf16::from_f32(value as f32).to_f64(),
        };
        match self.kind() {
            "Int" => f64::from((code as i8) << (8 - self.bits()) >> (8 - self.bits())),
            "Int4Offset" => f64::from(code) - 8.0,
            "Uint" => f64::from(code) - f64::from(zero_point),
            "Affine" => f64::from(code),
            "Table" => converted(self.table()[code as usize].into()),
            "Bf" | "F" => converted(decode(self.element, code)),
            _ => decode(self.element, code),
        }
    }

    /// Sets of scales, as bits, that are close enough together for the cast to be exact.
    fn windows(self) -> Vec<Vec<u32>> {
        let binades = if self.is_f16() { 11 } else { 32 };
        // Both signs, both zeros, the fullest mantissa and scattered ones, from this exponent field up.
        let floats = |mantissa_bits: u32, lowest: u32, binades: u32| -> Vec<u32> {
            let (sign, full) = (1 << (bits_of(self.scale) - 1), (1 << mantissa_bits) - 1);
            let scattered = (0..509).map(|i| {
                let (exponent, mantissa) = (lowest + i * 7 % binades, scatter(i as usize) as u32);
                (i % 2 * sign) | exponent << mantissa_bits | mantissa & full
            });
            let largest = (lowest + binades - 1) << mantissa_bits | full;
            [largest].into_iter().chain(scattered).chain([0, sign]).collect()
        };
        let spread = |mantissa_bits| [8, 100, 215].map(|at| floats(mantissa_bits, at, binades));
        match self.scale {
            "None" => vec![vec![1f32.to_bits()]; self.bits().div_ceil(4)],
            "E4m3" => vec![(0..256).map(|i| i * 77 % 256).filter(|i| i % 128 != 127).collect()],
            "Ue8m0" => [0, 110, 255 - binades].map(|at| (at..at + binades).collect()).into(),
            "F16" if self.is_f16() => vec![floats(10, 0, 2), floats(10, 3, 11), floats(10, 20, 11)],
            "F16" => vec![floats(10, 0, 2), floats(10, 0, 31)],
            "Bf16" => spread(7).into(),
            _ => [spread(23).into(), vec![near_ties()]].concat(),
        }
    }

    fn probe(self, window: &[u32], seed: usize) -> Probe {
        let codes: Vec<u32> = self.codes().collect();
        let scales: Vec<u32> = window.iter().copied().cycle().take(self.blocks()).collect();
        let largest =
            |values: &mut dyn Iterator<Item = f64>| values.fold(0.0, |a, b| b.abs().max(a));
        let limit = largest(&mut codes.iter().map(|&code| self.value(code, 0)))
            * largest(&mut scales.iter().map(|&bits| decode(self.scale, bits)));
        let is_plain = bits_of(self.element) == 16;
        let shift = if is_plain { 0 } else { 14 - limit.log2().floor() as i32 };
        // Narrow codes come in turn, from places that change from run to run of 16 columns.
        let code = |at: usize| match codes.len() {
            ..=128 => at + scatter(at / 16),
            _ => (at + seed * WIDTH * WIDTH) * 7919 + at / 256 % 2,
        };
        let offset = |(block, &scale): (usize, &u32)| {
            let zero = (scatter(block + 5) % 1000) as f64 / 1000.0 * (codes.len() - 1) as f64;
            let most = if self.offset_type() == "F16" { 6e4 } else { 1e38 };
            let wanted = (-zero * decode(self.scale, scale)).clamp(-most, most) as f32;
            let offset = decode(self.offset_type(), encode(self.offset_type(), wanted));
            // F16 promises no exactness for one that is far below the largest weight.
            let is_exact = !self.is_f16() || offset.abs() > limit * 2f64.powi(-12);
            if self.kind() == "Affine" && is_exact { offset as f32 } else { 0.0 }
        };
        let mut probe = Probe {
            offsets: scales.iter().enumerate().map(offset).collect(),
            family: self,
            codes: (0..WIDTH * WIDTH).map(|at| codes[code(at) % codes.len()]).collect(),
            scales,
            zero_points: (0..self.blocks())
                .map(|it| (scatter(it + 9) % codes.len()) as u32)
                .collect(),
            groups: (0..WIDTH).map(|at| (scatter(at + seed) % self.grid()[1]) as u32).collect(),
            global_scale: 2f32.powi(shift.clamp(-126, 126)),
        };
        if self.is_f16() && !is_plain {
            // F16 promises no exactness this far below the largest weight.
            for at in 0..WIDTH * WIDTH {
                let size = probe.product(at).abs();
                if size != 0.0 && size < limit * 2f64.powi(-26) {
                    probe.codes[at] = 0;
                }
            }
        }
        probe
    }
}

impl Probe {
    /// Compares rows of weights, global scale included, with what they must be.
    pub fn check(&self, weights: &[f32]) -> Result<(), String> {
        assert_eq!(weights.len(), WIDTH * WIDTH);
        let wrong = (0..weights.len()).filter(|&at| f64::from(weights[at]) != self.weight(at));
        let describe = |at: usize| {
            let (row, column, block) = (at / WIDTH, at % WIDTH, self.block(at));
            format!(
                "\n  row {row}, column {column}: code {:#x}, scale {:#x}, zero point {} gave {:e}, not {:e}",
                self.codes[at],
                self.scales[block],
                self.zero_points[block],
                weights[at],
                self.weight(at)
            )
        };
        match wrong.clone().count() {
            0 => Ok(()),
            count => Err(format!(
                "{count} weights of {} are wrong:{}",
                self.family,
                wrong.step_by(count.div_ceil(6)).map(describe).collect::<String>()
            )),
        }
    }

    fn block(&self, at: usize) -> usize {
        let ([rows, columns], column) = (self.family.span, at % WIDTH);
        let group = if self.family.act_order { self.groups[column] as _ } else { column / columns };
        at / WIDTH / rows * self.family.grid()[1] + group
    }

    fn product(&self, at: usize) -> f64 {
        let block = self.block(at);
        self.family.value(self.codes[at], self.zero_points[block])
            * decode(self.family.scale, self.scales[block])
            + f64::from(self.offsets[block])
    }

    fn weight(&self, at: usize) -> f64 {
        let bits = if self.family.is_f16() { 11 } else { 8 };
        let is_fused = self.family.kind() == "Affine" && self.family.scale == self.family.precision;
        round_to_bits(round_to_bits(self.product(at), if is_fused { bits } else { 24 }), bits)
            * f64::from(self.global_scale)
    }
}

/// FP32 scales at and beside those whose product with an element of 4 bits lies between two BF16s.
fn near_ties() -> Vec<u32> {
    let scale = |index: usize| {
        let (mantissa, beside) = (9 + index % 7, index / 7 % 5);
        let half_place = if index.is_multiple_of(2) { 4 } else { 8 };
        let places = (scatter(index) % 112 + 136) * mantissa / (2 * half_place);
        let tie = (2 * places + 1) * half_place;
        (tie as f32 / mantissa as f32).to_bits() + beside as u32 - 2
    };
    (0..1021).map(scale).collect()
}

fn bits_of(name: &str) -> usize {
    match name {
        "F32" => 32,
        "Bf16" | "F16" => 16,
        "E4m3" | "E5m2" | "Ue8m0" => 8,
        "E2m3" | "E3m2" => 6,
        "E2m1" | "Int4Offset8" | "Table" | "None" => 4,
        _ => name[name.len() - 1..].parse().unwrap(),
    }
}

fn encode(float: &str, value: f32) -> u32 {
    match float {
        "Bf16" => bf16::from_f32(value).to_bits().into(),
        "F16" => f16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn decode(float: &str, bits: u32) -> f64 {
    let small = |exponent_bits: u32, mantissa_bits: u32| {
        let fraction = f64::from(bits % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
        let exponent = (bits >> mantissa_bits) as i32 % (1 << exponent_bits);
        let sign = if bits >> (exponent_bits + mantissa_bits) == 1 { -1.0 } else { 1.0 };
        let bias = (1 << (exponent_bits - 1)) - 1;
        sign * (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias)
    };
    match float {
        "E2m1" => small(2, 1),
        "E2m3" => small(2, 3),
        "E3m2" => small(3, 2),
        "E4m3" if bits % 128 == 127 => f64::NAN,
        "E4m3" => small(4, 3),
        "E5m2" => f16::from_bits((bits as u16) << 8).to_f64(),
        "Ue8m0" => 2f64.powi(bits as i32 - 127),
        "Bf16" => bf16::from_bits(bits as u16).to_f64(),
        "F16" => f16::from_bits(bits as u16).to_f64(),
        _ => f32::from_bits(bits).into(),
    }
}

/// To nearest even, with no limit on the exponent.
fn round_to_bits(value: f64, bits: i32) -> f64 {
    if value == 0.0 {
        return value;
    }
    let unit = 2f64.powi((value.to_bits() >> 52 & 0x7FF) as i32 - 1023 + 1 - bits);
    (value / unit).round_ties_even() * unit
}

/// Bits that look random, and are the same on every machine.
fn scatter(index: usize) -> usize {
    let mixed = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 33) as usize
}
