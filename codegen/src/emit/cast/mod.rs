//! A cast as CUDA: the main loop's half, and the packer's, which is its inverse.

mod block_scaled;
mod elements;
mod inverse;
mod scaling;

pub(super) use block_scaled::block_scaled;
pub(super) use inverse::inverse;

use super::writer::Writer;
use crate::{
    cast::{Cast, Move},
    spec::Fp8Weights,
};

/// The sizes of a fragment, and `cast`, as members of a matrix.
pub(super) fn forward(out: &mut Writer, cast: Cast) {
    out.constant("u32", "CODE_BITS", cast.elements.bits());
    out.constant("u32", "ROUND_SLICES", cast.slices_per_round());
    out.constant("u32", "SCALE_WORDS", cast.scale_words());
    out.constant("bool", "ROWS_SHARE_SCALES", cast.rows_share_scales);
    out.blank();
    out.lines(
        "// One slice of 16 columns. a[0] and a[2] are of row g, and a[1] and a[3] of row g + 8.",
    );
    out.function(
        "static DEVICE void cast(const u32* codes, const u32* words, int slice, Pair (&a)[4])",
        |out| {
            elements::write(out, cast);
            scaling::write(out, cast);
        },
    );
    if cast.fp8 == Some(Fp8Weights::Codes) {
        out.blank();
        out.function("static DEVICE float scale_of_codes(const u32* words, u32 half)", |out| {
            out.lines(format_args!("return {};", scaling::of_codes(cast)));
        });
    }
}

/// The same 16 bits in both halves of a word.
fn twice(half: u32) -> u32 {
    pair([half; 2])
}

fn pair([low, high]: [u32; 2]) -> u32 {
    low | high << 16
}

fn hex(word: u32) -> String {
    format!("{word:#010X}")
}

/// `word` rotated left, as far as the bits of the mask go. A plain shift is cheaper where it serves.
fn rotated(word: &str, Move { rotation, mask, .. }: Move) -> String {
    if rotation == 0 {
        word.into()
    } else if mask.trailing_zeros() >= rotation {
        format!("{word} << {rotation}")
    } else if mask >> rotation == 0 {
        format!("{word} >> {}", 32 - rotation)
    } else {
        format!("rotate_left({word}, {rotation})")
    }
}

/// Writes a statement for each register or word of a round, of which each slice has so many.
fn by_slice(out: &mut Writer, cast: Cast, statements: &[String]) {
    let slices = cast.slices_per_round() as usize;
    for (slice, own) in statements.chunks(statements.len() / slices).enumerate() {
        match slices {
            1 => out.lines(own.join("\n")),
            _ => out.lines(format_args!(
                "if (slice % {slices} == {slice}) {{\n  {}\n}}",
                own.join("\n  ")
            )),
        }
    }
}

/// The word that holds a slice's pair of zero points, and the rotation that brings them to their places.
fn zero_point_word(cast: Cast) -> [String; 2] {
    let (first, slices) = (cast.words_of_scales(), cast.slices_per_zero_point_word());
    let (word, run) = (run_of(slices), run_of(cast.slices_per_scale));
    match slices {
        ..4 => [format!("words[{first} + {word}]"), format!("{run} % 2 * 8")],
        _ => [format!("words[{first}]"), format!("{run} * 8")],
    }
}

/// Which run of so many slices `slice` is in.
fn run_of(slices: u32) -> String {
    if slices == 1 { "slice".into() } else { format!("slice / {slices}") }
}

/// The word that holds a slice's pair of 8- or 16-bit scales.
fn scale_word(cast: Cast) -> String {
    format!("words[{}]", run_of(cast.slices_per_scale * 16 / cast.scaling.bits_per_scale()))
}

/// The words that hold both rows' heads of a slice's paired scales, and their tails.
fn paired_words(cast: Cast) -> [String; 2] {
    let (run, first) = (run_of(cast.slices_per_scale), cast.first_paired_word());
    [first, first + 1].map(|word| format!("words[{run} * 2 + {word}]"))
}
