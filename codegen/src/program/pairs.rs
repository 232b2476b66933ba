//! Gives two short steps of one group a single launch.
//!
//! A kernel that runs beside another starts only after that one's wait, with nothing loaded. For the
//! smallest batches, that costs as much as running them in turn.

use super::{Op, Program};
use crate::Target;

/// The most that top-k can have, since it is static.
const TOP_K_SHARED_BYTES: u32 = 48 << 10;
/// Two blocks of more would leave each thread too few registers.
const MOST_WARPS_OF_TWO: u32 = 16;

/// What the kernel of two steps asks of an SM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pair {
    pub shared_bytes: u32,
    pub blocks_per_sm: u32,
}

impl Pair {
    /// If all blocks of both steps can run at once.
    fn of(ops: [Op; 2], tokens: u32, target: Target) -> Option<Self> {
        let (mut blocks, mut warps, mut shared_bytes, mut static_bytes) = (0, 0, 0, 0);
        for op in ops {
            match op {
                Op::TopK => (blocks, static_bytes) = (blocks + tokens, TOP_K_SHARED_BYTES),
                Op::SlotGemm(_, slot) if slot.is_one_wave => {
                    blocks += slot.blocks(tokens);
                    warps = slot.warps().max(warps);
                    shared_bytes = slot.memory.used_bytes(slot.warps()).max(shared_bytes);
                }
                _ => return None,
            }
        }
        let bytes = shared_bytes + static_bytes;
        let fits_twice = warps <= MOST_WARPS_OF_TWO && 2 * bytes <= target.shared_bytes_per_block;
        let blocks_per_sm = 1 + u32::from(fits_twice);
        let fits =
            bytes <= target.shared_bytes_per_block && blocks <= blocks_per_sm * target.sm_count;
        fits.then_some(Self { shared_bytes, blocks_per_sm })
    }
}

impl Program {
    /// Joins the second step of each group to the first, where they make a [`Pair`].
    pub(crate) fn pair_steps(&mut self, target: Target) {
        let tokens = *self.tokens.end();
        for group in self.steps.chunk_by_mut(|a, b| a.group == b.group) {
            if let [first, second, ..] = group {
                second.pair = Pair::of([first.op, second.op], tokens, target);
            }
        }
    }
}
