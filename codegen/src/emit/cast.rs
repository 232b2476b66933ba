//! A cast as CUDA: the main loop's half, and the packer's, which is its inverse.

use super::writer::Writer;
use crate::{
    cast::{Cast, Codes, Scales},
    spec::{Format, Precision},
};

const E2M1_CAST: &str = "\
// An E2M1 code with its sign at bit 15 and its other bits at 8, 7 and 6 is a BF16 equal to its
// value times 2^-126. Three pairs of codes are a shift away from there. The fourth lies in the
// gaps, and one multiply by 2^14 + 2^8 + 2^3 moves its three parts at once.
constexpr u32 CODE_BITS = 0x81C081C0;
const u32 rotated = rotate_left(codes, 6);
a[0] = mul_bf16x2(codes & CODE_BITS, repeat_low(scales));
a[1] = mul_bf16x2(codes << 3 & CODE_BITS, repeat_high(scales));
a[2] = mul_bf16x2(rotated & CODE_BITS, repeat_low(scales));
a[3] = mul_bf16x2((rotated & 0x001B001B) * 0x4108 & CODE_BITS, repeat_high(scales));";

const INT4_CAST: &str = "\
// BF16 is linear in its lowest 8 bits, so a masked nibble u is already a number: u * 2^-133 in
// bits 0 to 3, and u * 2^-129 in bits 4 to 7. The FMA gives (u - 8) * scale with one rounding.
constexpr bf16x2 MINUS_EIGHTS = 0x80808008;
const bf16x2 offsets = mul_bf16x2(scales, MINUS_EIGHTS);
a[0] = fma_bf16x2(codes & 0x000F000F, repeat_low(scales), repeat_low(offsets));
a[1] = fma_bf16x2(codes & 0x00F000F0, repeat_high(scales), repeat_high(offsets));
a[2] = fma_bf16x2(codes >> 8 & 0x000F000F, repeat_low(scales), repeat_low(offsets));
a[3] = fma_bf16x2(codes >> 8 & 0x00F000F0, repeat_high(scales), repeat_high(offsets));";

/// The word that holds a slice's pair of scales, and whether the pair is the second in it.
fn word_and_position(cast: Cast) -> (String, String) {
    let slices_per_word = cast.slices_per_scale * cast.scales.pairs_per_word();
    let divided = |by| if by == 1 { "slice".to_string() } else { format!("slice / {by}") };
    (
        format!("words[{}]", divided(slices_per_word)),
        format!("{} % 2", divided(cast.slices_per_scale)),
    )
}

/// `scale_pair` and `cast`, as members of a matrix.
pub(super) fn forward(out: &mut Writer, format: Format, precision: Precision) {
    let cast = Cast::of(format, precision);
    out.constant("u32", "CODE_BITS", format.element.bits());
    out.constant("u32", "SCALE_WORDS", cast.scale_words());
    let (word, position) = word_and_position(cast);
    let (stored, fixed) = cast.scales.stored_and_fixed_bits();
    out.lines("// The lifted BF16 scales of rows g and g + 8, for one slice of 16 columns.");
    out.function("static DEVICE bf16x2 scale_pair(const u32 (&words)[SCALE_WORDS], int slice)", |out| {
        let rotated = format!("({position} ? rotate_left({word}, 8) : {word}) & {stored:#010X}");
        out.lines(match cast.scales {
            Scales::Whole => format!("return {word};"),
            Scales::Exponent => {
                format!("// A word holds the exponent bytes of two pairs.\nreturn {rotated};")
            }
            Scales::Minifloat => format!(
                "// A word holds bits 4 to 11 of two pairs; an E4M3 times 2^119 varies in no others.\n\
                 return ({rotated}) | {fixed:#010X};"
            ),
        });
    });
    out.blank();
    out.function("static DEVICE void cast(u32 codes, bf16x2 scales, bf16x2 (&a)[4])", |out| {
        out.lines(match cast.codes {
            Codes::E2m1 => E2M1_CAST,
            Codes::Int4 => INT4_CAST,
        });
    });
}

/// `put_scale`, `place` and `code_exponent`, as members of a host matrix.
pub(super) fn inverse(out: &mut Writer, cast: Cast) {
    let (word, position) = word_and_position(cast);
    let (stored, _) = cast.scales.stored_and_fixed_bits();
    out.function(
        "static DEVICE void put_scale(u32 (&words)[SCALE_WORDS], int slice, bf16x2 pair)",
        |out| {
            out.lines(match cast.scales {
                Scales::Whole => format!("{word} |= pair;"),
                _ => format!("{word} |= rotate_left(pair & {stored:#010X}, {position} ? 24 : 0);"),
            });
        },
    );
    out.blank();
    out.lines("// A code's bits, at the places that `cast` takes one half of a[index] from.");
    out.function("static DEVICE u32 place(u32 code, int index, int half)", |out| {
        let places = format!("{:?}", cast.codes.bit_places()).replace('[', "{").replace(']', "}");
        out.lines(format_args!(
            "constexpr int PLACES[4][2][4] = {places};\n\
             u32 word = 0;\n\
             #pragma unroll\n\
             for (int bit = 0; bit < 4; ++bit) word |= (code >> bit & 1) << PLACES[index][half][bit];\n\
             return word;"
        ));
    });
    out.blank();
    let [low, high] = cast.codes.exponents();
    out.lines(format_args!(
        "static DEVICE int code_exponent(u32 half) {{ return half ? {high} : {low}; }}"
    ));
}
