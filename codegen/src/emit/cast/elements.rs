//! The first step of a cast, which leaves exact elements in `a`, or in `values` if it has them in FP32.

use super::{Writer, by_slice, hex, pair, rotated, zero_point_word};
use crate::{
    cast::{Cast, Elements, FloatType, Gather, Move, Scaling},
    spec::{Fp8Weights, Precision},
};

/// The moves that `Cast::gathers` lists for it, in two instructions fewer.
const E2M1_AS_BF16: &str = "\
// Three pairs of codes are a shift away from there. The fourth lies in the gaps, and one multiply
// by 2^14 + 2^8 + 2^3 moves its three parts at once.
const u32 rotated = rotate_left(codes[0], 6);
a[0] = codes[0] & 0x81C081C0;
a[1] = codes[0] << 3 & 0x81C081C0;
a[2] = rotated & 0x81C081C0;
a[3] = (rotated & 0x001B001B) * 0x4108 & 0x81C081C0;";

pub(super) fn write(out: &mut Writer, cast: Cast) {
    match cast.elements {
        Elements::Integer { bits, zero, .. } => integers(out, cast, bits, zero),
        Elements::Float(float) => floats(out, cast, float),
        Elements::Table { bits, entries, shortfall } => {
            table(out, cast, &entries[..1 << bits], shortfall)
        }
        Elements::Plain(_) => {
            out.lines("// The packer has converted the weights.");
            registers(out, cast, |_| 0);
        }
    }
}

/// Whether the elements are left in `values`.
pub(super) fn are_wide(cast: Cast) -> bool {
    matches!(cast.elements, Elements::Table { .. })
        && matches!(cast.scaling, Scaling::Wide | Scaling::Indexed)
}

/// Minus what the registers of row g and of row g + 8 hold for this unsigned integer.
pub(super) fn negated(integer: u32, cast: Cast) -> u32 {
    let places = Elements::integer_places(cast.elements.bits());
    pair(
        places
            .map(|place| 0x8000 | Elements::integer_base(place, cast.precision) | integer << place),
    )
}

/// Gathers each register, and sets the bits that `base` gives for its row.
fn registers(out: &mut Writer, cast: Cast, base: impl Fn(usize) -> u32) {
    let gathers = cast.gathers().into_iter().enumerate();
    let statements =
        gathers.map(|(at, it)| format!("a[{}] = {};", at % 4, gathered(&it, base(at % 2))));
    by_slice(out, cast, &Vec::from_iter(statements));
}

fn gathered(moves: &Gather, base: u32) -> String {
    let term = |&step: &Move| {
        let moved = rotated(&format!("codes[{}]", step.word), step);
        match (step.mask, base) {
            (u32::MAX, _) => moved,
            (mask, 0) if moves.len() == 1 => format!("{moved} & {}", hex(mask)),
            (mask, 0) => format!("({moved} & {})", hex(mask)),
            (mask, base) => format!("mask_and_set({moved}, {}, {})", hex(mask), hex(base)),
        }
    };
    Vec::from_iter(moves.iter().map(term)).join(" | ")
}

fn integers(out: &mut Writer, cast: Cast, bits: u32, zero: Option<u32>) {
    let places = Elements::integer_places(bits);
    let meaning = |row: usize| {
        let value = match cast.precision {
            Precision::Bf16 => format!("u * 2^-{}", cast.shortfalls()[row]),
            Precision::F16 => format!("{} + u", 1 << (FloatType::F16.mantissa_bits - places[row])),
        };
        format!("{value} in bits {} to {}", places[row], places[row] + bits - 1)
    };
    let mut meanings = vec![meaning(0), meaning(1)];
    meanings.dedup();
    let reason = match cast.precision {
        Precision::Bf16 => {
            "BF16 is linear in its lowest 8 bits, so a masked code u is already a number"
        }
        Precision::F16 => "Under a fixed exponent, an F16 is linear in a code u in its mantissa",
    };
    out.lines(format_args!("// {reason}:\n// {}.", meanings.join(", and ")));
    registers(out, cast, |row| super::twice(Elements::integer_base(places[row], cast.precision)));

    let minus = |integer| hex(negated(integer, cast));
    match zero {
        Some(_) if cast.fuses_offset() => {}
        Some(0) if cast.precision == Precision::Bf16 => {}
        Some(zero) => out.lines(format_args!(
            "// Taking off the same form of {zero} is exact.\nadd_by_row(a, {});",
            minus(zero)
        )),
        None if cast.scaling == Scaling::Indexed => {}
        None => {
            let [word, rotation] = zero_point_word(cast);
            out.lines(format_args!(
                "// Taking off the same form of the zero point is exact. A word holds several pairs of\n\
                 // them, each a byte's rotation from the next.\n\
                 add_by_row(a, mask_and_set(rotate_left({word}, {rotation}), {}, {}));",
                hex(pair(places.map(|place| ((1 << bits) - 1) << place))),
                minus(0)
            ));
        }
    }
}

fn floats(out: &mut Writer, cast: Cast, float: FloatType) {
    let lowest = FloatType::of(cast.precision).mantissa_bits - float.mantissa_bits;
    out.lines(format_args!(
        "// An E{}M{} code with its sign at bit 15 and its other bits from {} down to {lowest} is {}\n\
         // equal to its value times 2^{}, subnormals included.",
        float.exponent_bits,
        float.mantissa_bits,
        lowest + float.bits() - 2,
        if cast.precision == Precision::F16 { "an F16" } else { "a BF16" },
        -cast.shortfalls()[0]
    ));
    let is_in_nibbles = cast.fp8 == Some(Fp8Weights::Lifted);
    if (float, cast.precision) == (FloatType::E2M1, Precision::Bf16) && !is_in_nibbles {
        out.lines(E2M1_AS_BF16);
    } else {
        registers(out, cast, |_| 0);
    }
}

fn table(out: &mut Writer, cast: Cast, entries: &[u16], shortfall: i32) {
    let row = |entries: &[u16]| {
        entries.iter().map(|entry| format!("{entry:#06X}")).collect::<Vec<_>>().join(", ")
    };
    out.include("cast/table.cuh");
    out.lines(format_args!(
        "// Each nibble, in order, selects one of the declared values times 2^{}.\n\
         constexpr Table<Value, {}> TABLE = {{{{{}}}}};\n\
         u32 nibbles;",
        -shortfall,
        entries.len(),
        Vec::from_iter(entries.chunks(8).map(row)).join(&format!(",\n{:37}", ""))
    ));
    let nibbles = cast.nibbles().into_iter().map(|it| format!("nibbles = {};", gathered(&it, 0)));
    by_slice(out, cast, &Vec::from_iter(nibbles));
    out.lines(if are_wide(cast) {
        "const WideSlice values = TABLE.look_up_wide(nibbles);"
    } else {
        "TABLE.look_up(nibbles, a);"
    });
}
