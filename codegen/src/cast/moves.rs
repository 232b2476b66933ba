//! Where the bits of each code lie in a lane's packed words. The cast and the packer both follow this.
//!
//! A lane has eight codes of each slice, so codes of b bits fill whole words only in a *round* of one,
//! two or four slices. Both halves of a word are used alike, for the even and the odd columns.

use std::collections::VecDeque;

use itertools::{Itertools, iproduct};

use super::{Cast, Elements, FloatType};
use crate::spec::{Fp8Weights, Precision};

const BOTH_HALVES: u32 = 0x0001_0001;
const NIBBLES: u32 = 0x1111_1111;

/// The bits `mask` of a register are those of one of the round's words, rotated left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Move {
    pub word: u32,
    pub rotation: u32,
    pub mask: u32,
}

/// How one register is put together.
pub(crate) type Gather = Vec<Move>;

impl Cast {
    pub fn slices_per_round(self) -> u32 {
        4 >> self.elements.bits().trailing_zeros().min(2)
    }

    pub fn words_per_round(self) -> u32 {
        self.slices_per_round() * self.elements.bits() / 4
    }

    /// The MMA's four registers of each slice of a round. Registers 0 and 2 are of row g.
    pub fn gathers(self) -> Vec<Gather> {
        let (words, target) = (self.words_per_round(), FloatType::of(self.precision));
        match self.elements {
            _ if self.fp8 == Some(Fp8Weights::Codes) => {
                (0..4).map(|register| e4m3_in_bytes(register, target)).collect()
            }
            _ if self.fp8 == Some(Fp8Weights::Lifted) => e2m1_in_nibbles(),
            Elements::Integer { bits, .. } => integers(bits, words),
            Elements::Float(FloatType::E2M1) if self.precision == Precision::Bf16 => e2m1_as_bf16(),
            Elements::Float(float) => floats(float, target, words),
            Elements::Table { .. } => self.nibbles().iter().flat_map(pairs_of_nibbles).collect(),
            Elements::Plain(_) => (0..4).map(|word| vec![shift(word, 0, 0, u32::MAX)]).collect(),
        }
    }

    /// For each slice of a round, a word whose nibbles are its codes in a table, in order.
    pub fn nibbles(self) -> Vec<Gather> {
        let bits = self.elements.bits();
        let mask = ((1 << bits) - 1) * NIBBLES;
        let whole = iproduct!(0..self.words_per_round(), 0..4 / bits);
        let whole = whole.map(|(word, field)| vec![shift(word, field * bits, 0, mask)]);
        let of_top_bits = (0..bits).map(|word| shift(word, bits, word, NIBBLES << word));
        whole.chain((bits == 3).then(|| of_top_bits.collect())).collect()
    }
}

/// Moves bit `from` of a word to bit `to`, and the others of the mask alike.
fn shift(word: u32, from: u32, to: u32, mask: u32) -> Move {
    Move { word, rotation: to.wrapping_sub(from) % 32, mask }
}

/// Neighbours that can share a shift come first. The last codes are pieced together from the bits
/// that are left at the top of each half word.
fn integers(bits: u32, words: u32) -> Vec<Gather> {
    let (whole, places) = (16 / bits, Elements::integer_places(bits));
    let fields = iproduct!(0..words, 0..whole).sorted_by_key(|&(_, it)| it == whole / 2 * 2);
    let mut runs = VecDeque::from_iter(fields.map(|(word, field)| (word, field * bits, bits)));
    runs.extend((0..words).map(|word| (word, whole * bits, 16 % bits)));
    let gather = |register: u32| {
        let (mut moves, mut filled) = (Vec::new(), 0);
        while filled < bits {
            let (word, from, length) = runs.pop_front().expect("the words hold every code");
            let (taken, to) = (length.min(bits - filled), places[register as usize % 2] + filled);
            moves.push(shift(word, from, to, ((1 << taken) - 1) * (BOTH_HALVES << to)));
            if taken < length {
                runs.push_front((word, from + taken, length - taken));
            }
            filled += taken;
        }
        moves
    };
    (0..16 * words / bits).map(gather).collect()
}

/// Each pair of a word of nibbles, as the low bits of the halves of a register.
fn pairs_of_nibbles(nibbles: &Gather) -> [Gather; 4] {
    [0, 1, 2, 3].map(|pair| {
        let moved = |(&Move { word, rotation, mask }, half): (&Move, u32)| {
            let (from, to) = (8 * pair + 4 * half, 16 * half);
            shift(word, from, to + rotation, (mask >> from & 0xF) << to)
        };
        iproduct!(nibbles, 0..2).map(moved).collect()
    })
}

/// Each register in turn takes the free bits that need the fewest moves.
fn floats(float: FloatType, target: FloatType, words: u32) -> Vec<Gather> {
    let magnitude = float.magnitude_mask() << (target.mantissa_bits - float.mantissa_bits);
    let wanted = 0x8000 | magnitude as u16;
    // Codes that divide a word keep to one, which then needs no others loaded.
    let at_once = if 16 % float.bits() == 0 { 1 } else { words };
    let of_words = |first: u32| {
        let mut free = vec![u16::MAX; at_once as usize];
        (0..16 * at_once / float.bits()).map(move |_| {
            let moves = (1..).find_map(|count| cover(wanted, &mut free, count));
            let moves = moves.expect("a move for each bit always serves").into_iter();
            moves.map(|(word, by, mask)| in_both_halves(first + word, by, mask)).collect()
        })
    };
    (0..words).step_by(at_once as usize).flat_map(of_words).collect()
}

/// At most `count` half words, with their rotations and masks, that fill `wanted`. Their bits are
/// taken from `free`.
fn cover(wanted: u16, free: &mut [u16], count: u32) -> Option<Vec<(u32, u32, u16)>> {
    if wanted == 0 || count == 0 {
        return (wanted == 0).then(Vec::new);
    }
    iproduct!(0..free.len(), 0..16).find_map(|(word, by)| {
        let mask = free[word].rotate_left(by) & wanted;
        // Some move gives at least its share of the bits, and may as well come first.
        if mask.count_ones() * count < wanted.count_ones() {
            return None;
        }
        free[word] ^= mask.rotate_right(by);
        let Some(rest) = cover(wanted & !mask, free, count - 1) else {
            free[word] ^= mask.rotate_right(by);
            return None;
        };
        Some([vec![(word as u32, by, mask)], rest].concat())
    })
}

/// Bits that all wrap around are taken from their own half, which makes the move a right shift.
fn in_both_halves(word: u32, by: u32, mask: u16) -> Move {
    let rotation = if mask >> by == 0 { by + 16 } else { by };
    Move { word, rotation, mask: u32::from(mask) * BOTH_HALVES }
}

/// Magnitudes in whole nibbles, and signs in the nibbles' top bits, though not each in its own.
fn e2m1_in_nibbles() -> Vec<Gather> {
    let register = |(magnitude, sign)| {
        vec![shift(0, magnitude, 6, 0x01C0 * BOTH_HALVES), shift(0, sign, 15, 0x8000 * BOTH_HALVES)]
    };
    [(0, 7), (8, 3), (4, 15), (12, 11)].map(register).into()
}

/// Whole bytes, and a word for each row: the operand of the FP8 MMA.
fn e4m3_in_bytes(register: u32, target: FloatType) -> Gather {
    let (from, to) = (register / 2 * 8, target.mantissa_bits - FloatType::E4M3.mantissa_bits);
    vec![
        shift(register % 2, from, to, (0x7F << to) * BOTH_HALVES),
        shift(register % 2, from + 7, 15, 0x8000 * BOTH_HALVES),
    ]
}

/// Better than [`floats`] finds: one multiply makes the last register's three moves.
fn e2m1_as_bf16() -> Vec<Gather> {
    let moves = |list: &[(u32, u32)]| {
        list.iter().map(|&(by, mask)| shift(0, 0, by, mask * BOTH_HALVES)).collect()
    };
    let whole = |rotation| moves(&[(rotation, 0x81C0)]);
    vec![whole(0), whole(3), whole(6), moves(&[(6 + 3, 0x00C0), (6 + 8, 0x0100), (6 + 14, 0x8000)])]
}
