//! How the packer puts codes, scales and zero points where the cast takes them from.

use super::{
    Writer, by_slice, hex, paired_words, rotated, run_of, scale_word, twice, zero_point_word,
};
use crate::cast::{Cast, Elements, FloatType, Move, ScaleBits, Scaling};

/// `put_codes`, `put_scale` and `put_zero_point`, as members of a host matrix.
pub(in crate::emit) fn inverse(out: &mut Writer, cast: Cast) {
    out.lines("// Two of the host's codes, one in each half of `pair`, that become a[index].");
    out.function(
        "static DEVICE void put_codes(u32* codes, int slice, int index, u32 pair)",
        |out| {
            out.lines(format_args!("const u32 bits = {};", register_bits(cast)));
            let statements = cast.gathers().into_iter().enumerate().map(|(at, moves)| {
                let terms = Vec::from_iter(moves.into_iter().map(undone));
                format!("if (index == {}) {};", at % 4, terms.join(", "))
            });
            by_slice(out, cast, &Vec::from_iter(statements));
        },
    );
    out.blank();
    out.function(
        "static DEVICE void put_scale(u32* words, int slice, u32 half, float lifted)",
        |out| put_scale(out, cast),
    );
    if cast.has_zero_points() {
        out.blank();
        out.function(
            "static DEVICE void put_zero_point(u32* words, int slice, u32 half, u32 zero_point)",
            |out| {
                let [word, rotation] = zero_point_word(cast);
                let high = 16 + Elements::integer_places(cast.elements.bits())[1];
                out.lines(format_args!(
                    "{word} |= rotate_left(zero_point << {high} * half, 32 - {rotation});"
                ));
            },
        );
    }
}

/// The pair's bits, where the cast gathers them.
fn register_bits(cast: Cast) -> String {
    let target = FloatType::of(cast.precision);
    match cast.elements {
        Elements::Integer { bits, flip, .. } => {
            let [_, odd_place] = Elements::integer_places(bits);
            format!("(pair ^ {}) << index % 2 * {odd_place}", hex(twice(flip)))
        }
        Elements::Float(float) => format!(
            "(pair & {}) << {} | (pair & {}) << {}",
            hex(twice(float.magnitude_mask() + 1)),
            target.bits() - float.bits(),
            hex(twice(float.magnitude_mask())),
            target.mantissa_bits - float.mantissa_bits
        ),
        Elements::Plain(from) if from == target => "pair".into(),
        Elements::Plain(FloatType::BF16) => {
            "Value::round_pair(low_half(pair), high_half(pair))".into()
        }
        Elements::Plain(_) => {
            "Value::round_pair(f16_to_float(pair), f16_to_float(pair >> 16))".into()
        }
        Elements::Table { .. } => "pair".into(),
    }
}

fn undone(Move { word, rotation, mask }: Move) -> String {
    let back = Move { word, rotation: (32 - rotation) % 32, mask: mask.rotate_right(rotation) };
    format!("codes[{word}] |= {} & {}", rotated("bits", back), hex(back.mask))
}

fn put_scale(out: &mut Writer, cast: Cast) {
    let run = run_of(cast.slices_per_scale);
    let rounded = format!("{:?}::round_pair(lifted, 0.0f)", cast.precision);
    let wide = format!("words[{run} * 2 + half] |= __float_as_uint(lifted);");
    let statements = match cast.scaling {
        Scaling::Constant | Scaling::Indexed => String::new(),
        Scaling::Packed(ScaleBits::Byte { lowest, fixed }) => format!(
            "{} |= rotate_left((({rounded} - {fixed:#X}) & {:#X}) << 16 * half, {run} % 2 * 24);",
            scale_word(cast),
            0xFF << lowest
        ),
        Scaling::Packed(_) => format!("{} |= {rounded} << 16 * half;", scale_word(cast)),
        Scaling::Split => {
            format!("{} |= round_to_f16x2(lifted, 0.0f) << 16 * half;", scale_word(cast))
        }
        Scaling::Paired { keeps_wide } => {
            out.include("pack/paired_scale.cuh");
            let [heads, tails] = paired_words(cast);
            format!(
                "if (slice % {} != 0) return;\n\
                 const PairedScale paired(lifted);\n\
                 {heads} |= paired.head << 16 * half, {tails} |= paired.tail << 16 * half;{}",
                cast.slices_per_scale,
                if keeps_wide { format!("\n{wide}") } else { String::new() }
            )
        }
        Scaling::Wide => wide,
    };
    out.lines(statements);
}
