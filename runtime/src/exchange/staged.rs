//! An exchange between ranks that cannot reach each other's memory, for the Python package. The
//! `nibble-moe` crate does not re-export it.
//!
//! The same kernels work on an outbox, which is laid out as a window is and has a segment for each
//! target. Between a round's steps the host moves the segments with an all-to-all of equal parts.

use std::ops::Range;

use nibble_moe_codegen::exchange::Mailbox;

use super::{Addresses, Exchange, ExchangeBuilder};
use crate::{Device, Result};

/// [`ExchangeBuilder::attach`] for a rank with an outbox.
///
/// # Safety
/// Both are distinct memory of the device, of [`ExchangeBuilder::window_bytes`], and outlive the
/// exchange and its work. Nothing else touches them but the copies of [`spans`], in stream order.
pub unsafe fn attach(
    builder: &ExchangeBuilder,
    device: &Device,
    rank: usize,
    window: u64,
    outbox: u64,
) -> Result<Exchange> {
    let targets = vec![outbox; builder.plan()?.placement.ranks()];
    // SAFETY: by the caller's terms, and no other rank uses either.
    unsafe { builder.start(device, rank, Addresses { window, targets, is_staged: true }, None) }
}

/// The bytes of the mailboxes, the records and the results in a round.
///
/// After `dispatch`, mailboxes and records go from outboxes to windows. After `compute`, mailboxes
/// do so again, and results go from windows to outboxes.
pub fn spans(exchange: &Exchange, tokens_per_rank: usize) -> [Range<usize>; 3] {
    let (layout, ranks) = (&exchange.0.plan.layout, exchange.ranks());
    let rows = ranks * tokens_per_rank.clamp(1, exchange.max_tokens());
    [
        (0, ranks * size_of::<Mailbox<u32>>()),
        (layout.records_at, rows * layout.record_bytes),
        (layout.results_at, rows * layout.result_bytes),
    ]
    .map(|(start, bytes)| start..start + bytes)
}
