//! What the pack kernel must know of the host's tensors.

use super::{cast, expr, writer::Writer};
use crate::{
    Shape,
    cast::{Cast, NEGLIGIBLE_SCALE_EXPONENT, SCALE_SPREAD_LIMIT, Scales},
    packing::{PackedLayout, halves},
    schedule::GEMMS,
    spec::{Definition, Element, Gemm, GlobalScale, ScaleType},
};

pub(super) fn parameters(
    out: &mut Writer,
    definition: &Definition,
    shape: &Shape,
    layout: &PackedLayout,
) {
    out.constant("u64", "STATUS_AT", layout.status);
    out.constant("u64", "LARGEST_EXPONENTS_AT", layout.largest_exponents);
    out.constant("int", "SCALE_SPREAD_LIMIT", SCALE_SPREAD_LIMIT);
    out.constant("int", "NEGLIGIBLE_SCALE_EXPONENT", NEGLIGIBLE_SCALE_EXPONENT);
    for gemm in GEMMS {
        out.blank();
        out.structure(format_args!("Host{gemm:?} : {gemm:?}"), |out| {
            host_matrix(out, definition, shape, gemm);
        });
    }
}

fn host_matrix(out: &mut Writer, definition: &Definition, shape: &Shape, gemm: Gemm) {
    let matrix = definition.matrix(gemm);
    let format = matrix.format;
    let cast = Cast::of(format, definition.precision);
    let [low, high] = halves(definition, gemm).map(|half| definition.source(half, shape));
    let padded = matrix.scales.padded(low.tensor_rows, low.columns / format.transitional_block());
    // Packed INT4 is offset by 8, which differs from two's complement in the top bit.
    let (flip, zero, sign) = match format.element {
        Element::Int4 => (8, 8, 0),
        Element::Int4Offset8 => (0, 8, 0),
        Element::E2m1 => (0, 0, 8),
        _ => unreachable!("the parser does not accept it"),
    };
    // A minifloat's fixed bits assume the lift of E4M3's largest value, 448.
    let least_largest_exponent = if cast.scales == Scales::Minifloat { 127 + 8 } else { 1 };
    let decoder = match format.transitional_scale() {
        ScaleType::Bf16 => "decode_bf16",
        ScaleType::E4m3 => "decode_e4m3",
        ScaleType::Ue8m0 => "decode_ue8m0",
        _ => unreachable!("the parser does not accept it"),
    };

    out.constant("u32", "ROWS", low.rows);
    out.constant("u32", "COLUMNS", low.columns);
    out.constant("u32", "TENSOR_ROWS", low.tensor_rows);
    out.constant("u32", "ROW_STEP", low.row_step);
    out.constant("u32", "BLOCK", format.transitional_block());
    out.constant("u64", "SCALES_PER_EXPERT", padded[0] * padded[1]);
    out.constant("u32", "LEAST_LARGEST_EXPONENT", least_largest_exponent);
    out.constant("bool", "HAS_GLOBAL_SCALE", format.global.is_some());
    out.constant("bool", "GLOBAL_SCALE_DIVIDES", format.global == Some(GlobalScale::Divisor));
    out.constant("u64", "CODE_FLIP", flip);
    out.constant("u64", "ZERO_CODE", zero);
    out.constant("u64", "SIGN_BIT", sign);
    out.blank();
    out.lines(format_args!(
        "static DEVICE u32 first_row(u32 half) {{ return half ? {} : {}; }}\n\
         static DEVICE float decode_scale(const u8* scales, u64 index) {{ return {decoder}(scales, index); }}",
        high.first_row, low.first_row
    ));
    out.blank();
    out.function("static DEVICE u64 scale_offset(u64 row, u64 column)", |out| {
        out.lines(format_args!("return {};", expr::index(&matrix.scales.offset, padded)));
    });
    out.blank();
    cast::inverse(out, cast);
}
