//! Where the bits of each code lie in a packed word. The cast and the packer both follow this.

use std::array;

use super::{Cast, Elements, FloatType};
use crate::spec::{Fp8Weights, Precision};

const BOTH_HALVES: u32 = 0x0001_0001;

/// The bits `mask` of a register are those of a packed word, rotated left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Move {
    pub rotation: u32,
    pub mask: u32,
}

/// One of the MMA's registers, from one of its slice's words. Registers 0 and 2 are of row g.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Gather {
    pub word: u32,
    pub moves: Vec<Move>,
}

pub(super) fn gathers(Cast { elements, precision, fp8, .. }: Cast) -> [Gather; 4] {
    if fp8 == Some(Fp8Weights::Codes) {
        return array::from_fn(|register| e4m3_in_bytes(register as u32, FloatType::of(precision)));
    }
    let registers_per_word = 16 / elements.bits();
    let of_a_word: Vec<Vec<Move>> = match elements {
        _ if fp8 == Some(Fp8Weights::Lifted) => e2m1_in_nibbles(),
        Elements::Integer { bits, .. } => integers(bits),
        Elements::Float(FloatType::E2M1) if precision == Precision::Bf16 => e2m1_as_bf16(),
        Elements::Float(float) => floats(float, FloatType::of(precision)),
        Elements::Table { .. } => nibbles_in_order(),
        Elements::Plain(_) => vec![vec![Move { rotation: 0, mask: u32::MAX }]],
    };
    array::from_fn(|register| Gather {
        word: register as u32 / registers_per_word,
        moves: of_a_word[register % registers_per_word as usize].clone(),
    })
}

/// Moves bit `from` to bit `to`, and the others of the mask alike.
fn shift(from: u32, to: u32, mask: u32) -> Move {
    Move { rotation: to.wrapping_sub(from) % 32, mask }
}

fn integers(bits: u32) -> Vec<Vec<Move>> {
    let field = |register: u32| {
        let place = Elements::integer_places(bits)[register as usize % 2];
        vec![shift(register * bits, place, ((1 << bits) - 1) * (BOTH_HALVES << place))]
    };
    (0..16 / bits).map(field).collect()
}

fn nibbles_in_order() -> Vec<Vec<Move>> {
    (0..4).map(|pair| vec![shift(8 * pair, 0, 0xF), shift(8 * pair + 4, 16, 0xF << 16)]).collect()
}

/// Each register in turn takes the free bits that need the fewest moves.
fn floats(float: FloatType, target: FloatType) -> Vec<Vec<Move>> {
    let magnitude = float.magnitude_mask() << (target.mantissa_bits - float.mantissa_bits);
    let wanted = 0x8000 | magnitude as u16;
    let mut free = u16::MAX;
    let register = |_| {
        let moves = (1..).find_map(|count| cover(wanted, free, count));
        let moves = moves.expect("a move for each bit always serves");
        free &= moves.iter().fold(u16::MAX, |left, &(by, mask)| left & !mask.rotate_right(by));
        moves.into_iter().map(in_both_halves).collect()
    };
    (0..16 / float.bits()).map(register).collect()
}

/// At most `count` rotations of a half word, and their masks, that fill `wanted` from `free`.
fn cover(wanted: u16, free: u16, count: u32) -> Option<Vec<(u32, u16)>> {
    if wanted == 0 || count == 0 {
        return (wanted == 0).then(Vec::new);
    }
    let candidates = (0..16).map(|by| (by, free.rotate_left(by) & wanted));
    candidates.filter(|&(_, mask)| mask != 0).find_map(|(by, mask)| {
        let rest = cover(wanted & !mask, free & !mask.rotate_right(by), count - 1)?;
        Some([vec![(by, mask)], rest].concat())
    })
}

/// Bits that all wrap around are taken from their own half, which makes the move a right shift.
fn in_both_halves((by, mask): (u32, u16)) -> Move {
    Move {
        rotation: if mask >> by == 0 { by + 16 } else { by },
        mask: u32::from(mask) * BOTH_HALVES,
    }
}

/// Magnitudes in whole nibbles, and signs in the nibbles' top bits, though not each in its own.
fn e2m1_in_nibbles() -> Vec<Vec<Move>> {
    let register = |(magnitude, sign)| {
        vec![shift(magnitude, 6, 0x01C0 * BOTH_HALVES), shift(sign, 15, 0x8000 * BOTH_HALVES)]
    };
    [(0, 7), (8, 3), (4, 15), (12, 11)].map(register).into()
}

/// Whole bytes, and a word for each row: the operand of the FP8 MMA.
fn e4m3_in_bytes(register: u32, target: FloatType) -> Gather {
    let (from, to) = (register / 2 * 8, target.mantissa_bits - FloatType::E4M3.mantissa_bits);
    let moves = vec![
        shift(from, to, (0x7F << to) * BOTH_HALVES),
        shift(from + 7, 15, 0x8000 * BOTH_HALVES),
    ];
    Gather { word: register % 2, moves }
}

/// Better than [`floats`] finds: one multiply makes the last register's three moves.
fn e2m1_as_bf16() -> Vec<Vec<Move>> {
    let moves = |list: &[(u32, u32)]| {
        list.iter().map(|&(rotation, mask)| Move { rotation, mask: mask * BOTH_HALVES }).collect()
    };
    let whole = |rotation| moves(&[(rotation, 0x81C0)]);
    vec![whole(0), whole(3), whole(6), moves(&[(6 + 3, 0x00C0), (6 + 8, 0x0100), (6 + 14, 0x8000)])]
}
