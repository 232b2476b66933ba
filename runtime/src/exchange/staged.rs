//! An exchange between ranks that cannot reach each other's memory, and what else only the Python
//! package needs. The `nibble-moe` crate does not re-export it.
//!
//! The same kernels work on an outbox, which is laid out as a window is and has a segment for each
//! target. Between a round's steps the host moves the segments with an all-to-all of equal parts.

use std::{mem, ops::Range};

use itertools::Itertools;
use nibble_moe_codegen::exchange::Mailbox;

use super::{Addresses, Exchange, ExchangeBuilder};
use crate::{Result, device::Device, lock, module::Module};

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
    unsafe {
        builder.start(device, rank, Addresses { window, targets, is_staged: true }, None, false)
    }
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

/// Whether the bytes of the mailboxes, as they arrive after `dispatch`, show that all ranks have the
/// same [`spans`]. If not, the host moves only mailboxes, and `compute` reports the difference.
pub fn spans_agree(mailboxes: &[u8]) -> bool {
    // The second of the terms is the tokens per rank.
    let at = mem::offset_of!(Mailbox<u32>, terms) + size_of::<u32>();
    mailboxes
        .chunks_exact(size_of::<Mailbox<u32>>())
        .map(|it| &it[at..][..size_of::<u32>()])
        .all_equal()
}

/// Has the exchange own the memory of its windows, for as long as it or a graph of its rounds exists.
pub fn keep_windows(exchange: &Exchange, memory: impl Send + Sync + 'static) {
    assert!(exchange.0.windows.set(Box::new(memory)).is_ok(), "the windows have one owner");
}

/// Counts the layer as brought to a round, which the host may yet refuse before it is launched.
pub fn bring(exchange: &Exchange, layer: &Module, name: Option<&str>) {
    if exchange.0.check_layer(layer).is_ok() {
        lock(&exchange.0.layers).of(layer, name);
    }
}
