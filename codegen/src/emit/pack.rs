//! The kernels that pack weights, which are launched in plain stream order.

use half::bf16;

use super::{cast, entry::Entry, expr, layer::Emitter, writer::Writer};
use crate::{
    Kernel,
    cast::{
        Cast, Elements, FloatType, NEGLIGIBLE_SCALE_EXPONENT, SCALE_SPREAD_LIMIT, ScaleBits,
        Scaling,
    },
    layout::halves,
    spec::{Fp8Weights, Gemm, GlobalScale, Matrix, Precision, Source, Span},
};

const THREADS: u32 = 128;
/// The shuffle of runs this short moves no row.
const UNSHUFFLED_RUN: usize = 8;
const FP32_BIAS: i32 = 127;

impl Emitter<'_> {
    pub fn pack(&self) -> Kernel {
        let entry = Entry::new("pack/pack.cuh", "pack<Config>", "packs the weights", THREADS);
        self.kernel(Entry { parameter_type: "PackCall", ..entry }, |out| {
            let gemms = self.definition.gemms();
            gemms.iter().for_each(|&gemm| self.host_matrix(out, gemm));
            if !gemms.contains(&Gemm::Down) {
                out.lines("\nusing HostDown = HostGateUp;  // no launch asks for it");
            }
        })
    }

    /// It follows [`Self::pack`].
    pub fn pack_input_scales(&self) -> Kernel {
        let (function, purpose) = ("pack_input_scales<Config>", "packs the input scales");
        let entry = Entry::new("pack/input_scales.cuh", function, purpose, THREADS);
        self.kernel(Entry { parameter_type: "InputScaleCall", ..entry }, |out| {
            for (gemm, which) in [(Gemm::GateUp, "FIRST"), (Gemm::Down, "SECOND")] {
                let divides = self.definition.input_scale_convention(gemm) == GlobalScale::Divisor;
                out.constant("bool", &format!("{which}_INPUT_SCALE_DIVIDES"), divides);
            }
        })
    }

    /// It follows [`Self::pack`].
    pub fn lift_rows(&self) -> Kernel {
        let purpose = "lifts each row's scales";
        let entry = Entry::new("pack/lift_rows.cuh", "lift_rows<Config>", purpose, THREADS);
        self.kernel(Entry { parameter_type: "LiftCall", ..entry }, |_| ())
    }

    /// What the pack kernel must know of the host's tensors.
    fn host_matrix(&self, out: &mut Writer, gemm: Gemm) {
        let definition = self.definition;
        let (matrix, cast) = (definition.matrix(gemm), Cast::in_layer(definition, gemm));
        let sources = halves(definition, gemm).map(|half| definition.source(half, self.shape));
        out.blank();
        out.structure(format_args!("Host{gemm:?} : {gemm:?}"), |out| {
            storage(out, matrix, sources);
            out.blank();
            codes(out, cast);
            out.blank();
            scales(out, matrix, sources[0]);
            let regroups = definition.has(Fp8Weights::Codes) && !matrix.format.spans_groups();
            out.constant("bool", "REGROUPS", regroups);
            out.constant("u64", "GROUPS_AT", self.layout.groups[gemm as usize]);
            out.blank();
            lift(out, cast, definition.is_block_scaled());
            out.blank();
            cast::inverse(out, cast);
        });
    }
}

fn by_half(out: &mut Writer, signature: &str, [low, high]: [impl std::fmt::Display; 2]) {
    out.lines(format_args!(
        "static DEVICE {signature}(u32 half) {{ return half ? {high} : {low}; }}"
    ));
}

fn storage(out: &mut Writer, matrix: &Matrix, sources: [Source; 2]) {
    let source = sources[0];
    let row_bytes = source.columns * matrix.format.element.bits() / 8;
    out.constant("u32", "ROWS", source.rows);
    out.constant("u32", "COLUMNS", source.columns);
    out.constant("u32", "TENSOR_ROWS", source.tensor_rows);
    out.constant("u32", "ROW_STEP", source.row_step);
    out.constant("u32", "SHUFFLE_RUN", matrix.storage.shuffle_rows.unwrap_or(UNSHUFFLED_RUN));
    out.constant("u32", "BLOCK_BYTES", matrix.storage.block_bytes.unwrap_or(row_bytes));
    by_half(out, "u32 first_row", sources.map(|source| source.first_row));
}

/// Which of the host's codes are zero, and which can be used.
fn codes(out: &mut Writer, cast: Cast) {
    let is_zero = match cast.elements {
        Elements::Integer { flip, zero: Some(zero), .. } => format!("code == {}", zero ^ flip),
        Elements::Integer { zero: None, .. } => "code == zero_point".into(),
        Elements::Float(float) | Elements::Plain(float) => {
            format!("(code & {:#X}) == 0", float.magnitude_mask())
        }
        Elements::Table { entries, .. } => {
            let zeros = (0..16).map(|code| u32::from(entries[code] << 1 == 0) << code);
            format!("{:#06X} >> code & 1", zeros.sum::<u32>())
        }
    };
    let at_most = |float: FloatType, largest: u32| {
        format!("(code & {:#X}) <= {largest:#X}", float.magnitude_mask())
    };
    let is_finite = match cast.elements {
        Elements::Plain(FloatType::BF16) if cast.precision == Precision::F16 => {
            at_most(FloatType::BF16, u32::from(bf16::from_f32(65536.0).to_bits()) - 1)
        }
        Elements::Float(float) | Elements::Plain(float) => at_most(float, float.largest),
        Elements::Integer { .. } | Elements::Table { .. } => "true".into(),
    };
    out.lines(format_args!(
        "static DEVICE bool is_zero(u32 code, u32 zero_point) {{ return {is_zero}; }}\n\
         static DEVICE bool is_finite(u32 code) {{ return {is_finite}; }}"
    ));
}

fn scales(out: &mut Writer, matrix: &Matrix, source: Source) {
    let format = matrix.format;
    let span = format.scale.map_or(Span::Row, |scale| scale.per);
    let [span_rows, span_columns] = span.extent(source.columns);
    let [rows, columns] = span.grid(source.tensor_rows, source.columns);
    let padded = matrix.scales.padded(rows, columns);
    let decoded = format.scale.map_or("1.0f".into(), |scale| {
        format!("decode_{}(scales, index)", scale.of_type).to_lowercase()
    });
    out.include("pack/host_scales.cuh");
    out.lines(format_args!(
        "static DEVICE float decode_scale(const u8* scales, u64 index) {{ return {decoded}; }}"
    ));
    out.function("static DEVICE u64 scale_offset(u64 row, u64 column)", |out| {
        out.lines(format_args!("return {};", expr::index(&matrix.scales.offset, padded)));
    });
    if let Some(offsets) = format.element.offsets() {
        out.lines(format_args!(
            "static DEVICE float decode_offset(const u8* offsets, u64 index) {{ return {}(offsets, index); }}",
            format!("decode_{offsets}").to_lowercase()
        ));
    }
    out.constant("bool", "HAS_OFFSETS", format.element.offsets().is_some());
    out.constant("u32", "SPAN_ROWS", span_rows.min(source.tensor_rows));
    out.constant("u32", "SPAN_COLUMNS", span_columns.min(source.columns));
    out.constant("u64", "SCALES_PER_EXPERT", padded[0] * padded[1]);
    out.constant("bool", "HAS_GLOBAL_SCALE", format.global.is_some());
    out.constant("bool", "GLOBAL_SCALE_DIVIDES", format.global == Some(GlobalScale::Divisor));
    out.constant("bool", "HAS_GROUP_INDEX", format.has_group_index());
}

fn lift(out: &mut Writer, cast: Cast, is_block_scaled: bool) {
    let least_largest = match cast.scaling {
        Scaling::Constant => 0,
        _ if cast.fp8 == Some(Fp8Weights::Rounded) => 1 - FP32_BIAS,
        // Fixed bits assume the lift of the type's largest value, whatever the matrix holds.
        Scaling::Packed(ScaleBits::Byte { fixed: 1.., .. }) => FloatType::E4M3.largest_exponent(),
        // So does the kernel that takes the scales back out.
        _ if is_block_scaled => FloatType::E4M3.largest_exponent(),
        _ => 1 - FP32_BIAS,
    };
    let signs_in_codes = matches!(
        (cast.elements, cast.scaling),
        (Elements::Float(_), Scaling::Packed(ScaleBits::Byte { .. }))
    );
    out.constant("bool", "HAS_ZERO_POINTS", cast.has_zero_points());
    out.constant("bool", "CODES_TAKE_SCALE_SIGNS", signs_in_codes);
    out.constant("u32", "LEAST_LARGEST_FIELD", least_largest + FP32_BIAS);
    out.constant("int", "SCALE_SPREAD_LIMIT", SCALE_SPREAD_LIMIT);
    out.constant("int", "NEGLIGIBLE_SCALE_EXPONENT", NEGLIGIBLE_SCALE_EXPONENT);
    out.constant("int", "SHORTFALL", cast.final_shortfall());
    out.constant("int", "TOP_EXPONENT", cast.top_exponent);
    by_half(out, "int stored_exponent", cast.stored_exponents());
    by_half(out, "int element_shortfall", cast.shortfalls());
}
