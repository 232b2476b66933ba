//! The second step of a cast, which leaves rounded weights in `a`.

use super::{Writer, elements, hex, pair, paired_words, run_of, scale_word, twice};
use crate::cast::{Cast, Elements, FloatType, ScaleBits, Scaling};

pub(super) fn write(out: &mut Writer, cast: Cast) {
    let values = if elements::are_wide(cast) { "values" } else { "widen(a)" };
    let lifted =
        format!("lifted so that the matrix's largest has the exponent {}", cast.top_exponent);
    match cast.scaling {
        Scaling::Constant if cast.top_exponent == 0 => {}
        Scaling::Constant => {
            let float = FloatType::of(cast.precision);
            let scales = pair(cast.applied_exponents().map(|power| float.power_of_two(power)));
            out.lines(format_args!(
                "// There are no scales, but a power of two brings the elements to an ordinary size.\n\
                 const Pair scales = {};",
                hex(scales)
            ));
            multiply(out, cast);
        }
        Scaling::Packed(_) if cast.has_offsets => out.lines(format_args!(
            "// Both rows' scales, {lifted}, and their offsets.\n\
             multiply_add_by_row(a, {}, words[{} + {}]);",
            scale_word(cast),
            cast.words_of_scales(),
            run_of(cast.slices_per_scale)
        )),
        Scaling::Wide if cast.has_offsets => out.lines(format_args!(
            "// Each row's FP32 scale, {lifted}, and its offset.\n\
             multiply_add_and_round({values}, by_row(words + {run} * 2), by_row(words + {} + {run} * 2), a);",
            cast.words_of_scales(),
            run = run_of(cast.slices_per_scale)
        )),
        Scaling::Packed(bits) => {
            out.lines(format_args!("// Both rows' scales, {lifted}."));
            unpack(out, cast, bits);
            multiply(out, cast);
        }
        Scaling::Split => {
            let (applied, stored) = (cast.applied_exponents(), cast.stored_exponents());
            out.lines(format_args!(
                "// Both rows' F16 scales, which these factors leave {lifted}.\n\
                 multiply_by_split_f16(a, {}, 0x1p{}f, 0x1p{}f);",
                scale_word(cast),
                applied[0] - stored[0],
                applied[1] - stored[1]
            ));
        }
        Scaling::Paired { .. } => {
            let [heads, tails] = paired_words(cast);
            out.lines(format_args!(
                "// Each row's FP32 scale, {lifted},\n\
                 // as two BF16s that round every element as it would.\n\
                 multiply_by_sum(a, {heads}, {tails});"
            ));
        }
        Scaling::Wide => out.lines(format_args!(
            "// Each row's FP32 scale, {lifted}.\n\
             multiply_and_round({values}, by_row(words + {} * 2), a);",
            run_of(cast.slices_per_scale)
        )),
        Scaling::Indexed => {
            out.include("cast/groups.cuh");
            out.lines(format_args!(
                "// Each weight's FP32 scale, {lifted}.\n\
                 const GroupEntries<Value, {}> entries(words, slice, GATED);",
                if cast.has_zero_points() { cast.elements.bits() } else { 0 }
            ));
            if cast.has_zero_points() {
                let minus_zero = hex(elements::negated(0, cast));
                let [_, place] = Elements::integer_places(cast.elements.bits());
                out.lines(format_args!("entries.subtract_zero_points(a, {minus_zero}, {place});"));
            }
            out.lines(format_args!("multiply_and_round({values}, entries.scales(), a);"));
        }
    }
}

pub(super) fn unpack(out: &mut Writer, cast: Cast, bits: ScaleBits) {
    let word = scale_word(cast);
    let ScaleBits::Byte { lowest, fixed } = bits else {
        return out.lines(format_args!("const Pair scales = {word};"));
    };
    let (second, mask) = (run_of(cast.slices_per_scale), hex(twice(0xFF << lowest)));
    let stored = format!("{second} % 2 ? rotate_left({word}, 8) : {word}");
    let scales = match fixed {
        0 => format!("({stored}) & {mask}"),
        _ if fixed & 0xFF << lowest != 0 => {
            format!("(({stored}) & {mask}) + {}", hex(twice(fixed)))
        }
        _ => format!("mask_and_set({stored}, {mask}, {})", hex(twice(fixed))),
    };
    out.lines(format_args!(
        "// They vary only in bits {lowest} to {}, so a word holds two pairs.\n\
         const Pair scales = {scales};",
        lowest + 7
    ));
}

/// What multiplies a sum of the codes of row g + 8 * half, as they are.
pub(super) fn of_codes(cast: Cast) -> String {
    let factor = format!("0x1p{}f", cast.exponent_for_codes());
    match cast.scaling {
        Scaling::Constant => factor,
        Scaling::Packed(_) => {
            format!("{factor} * (half ? high_half(words[0]) : low_half(words[0]))")
        }
        _ => format!("{factor} * __uint_as_float(words[half])"),
    }
}

fn multiply(out: &mut Writer, cast: Cast) {
    match cast.elements {
        Elements::Integer { zero: Some(zero), .. } if cast.fuses_offset() => {
            out.lines(format_args!(
                "// -{zero} * scale is exact, so the FMA gives (u - {zero}) * scale with one rounding.\n\
                 multiply_add_by_row(a, scales, mul_pairs(scales, {}));",
                hex(elements::negated(zero, cast))
            ));
        }
        _ => out.lines("multiply_by_row(a, scales);"),
    }
}
