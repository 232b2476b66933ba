//! A rank on the CPU. It follows the kernels' protocol on windows of the same layout.

use std::{
    ptr, slice,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use itertools::Itertools;
use nibble_moe_codegen::exchange::{DISPATCHED, Fault, IDLE, Mailbox, REPLIED, STEPS_PER_ROUND};
use nibble_moe_reference::{block_format::Rule, decode, host::narrow, threads::PerProcess};

use super::{Rank, report::Report, round::Checked};
use crate::{
    Result, lock,
    module::EncodeScale,
    tensor::{ensure_room, expert_ids, widen},
    work::Work,
};

const NAP: Duration = Duration::from_micros(50);

/// Held while records are sent. Ranks that disagree on their terms write the same rows, and between
/// threads that would be a data race. Those rows are then never read.
static SENDING: PerProcess<Mutex<()>> = PerProcess::new();

#[derive(Default)]
pub(super) struct CpuRank {
    state: Mutex<State>,
    pub report: Report,
}

#[derive(Default)]
struct State {
    progress: u32,
    /// Of the latest dispatch: each token's ranks, rising, with its row at each.
    places: Vec<Vec<(usize, usize)>>,
    tokens_per_rank: usize,
}

impl CpuRank {
    pub fn dispatch(&self, round: &Checked) -> Result<()> {
        let (rank, state) = (&*round.rank, &mut *lock(&self.state));
        if !self.proceeds_from(IDLE, state, rank) {
            return Ok(());
        }
        let (plan, layout) = (&rank.plan, &rank.plan.layout);
        let rank_of_expert = Vec::from_iter(plan.placement.places().map(|(rank, _)| rank));
        let (x, ids) = (widen(&round.x)?, expert_ids(&round.choice[0])?);
        let (weights, top_k) = (round.choice[1].to_vec::<f32>()?, plan.shape.top_k());
        let rule = layout.payload.map(|format| Rule { format, encode_scale: encode_scale(round) });

        let (mut rows, _sending) = (vec![0; plan.placement.ranks()], lock(SENDING.get()));
        let tokens =
            x.chunks(plan.shape.hidden()).zip(ids.chunks(top_k).zip(weights.chunks(top_k)));
        let send = |(values, (ids, weights)): (&[f32], (&[i32], &[f32]))| {
            let mut record = vec![0; layout.choices_at];
            let (codes, scales) = record.split_at_mut(layout.scales_at);
            match rule {
                Some(rule) => rule.encode_row(values, codes, scales),
                None => codes.copy_from_slice(&narrow(round.x.dtype(), values)),
            }
            for (id, weight) in ids.iter().zip(weights) {
                record.extend([id.to_le_bytes(), weight.to_le_bytes()].as_flattened());
            }
            let targets = ids.iter().filter_map(|&id| rank_of_expert.get(id as usize));
            let place = |&peer: &usize| {
                let row = rank.segment_at(peer) * round.tokens_per_rank + rows[peer];
                let at = rank.addresses.targets[peer] as usize + layout.records_at;
                let target = (at + row * layout.record_bytes) as *mut u8;
                // SAFETY: no rank gets more rows than there are tokens, so the row is in its window.
                unsafe { ptr::copy_nonoverlapping(record.as_ptr(), target, record.len()) };
                rows[peer] += 1;
                (peer, row)
            };
            targets.sorted().dedup().map(place).collect()
        };
        (state.places, state.tokens_per_rank) = (tokens.map(send).collect(), round.tokens_per_rank);

        for (peer, &count) in rows.iter().enumerate() {
            let mailbox = rank.mailbox_at(peer);
            mailbox.rows.store(count as u32, SeqCst);
            mailbox.terms.iter().zip(terms(round)).for_each(|(word, it)| word.store(it, SeqCst));
        }
        rank.advance(state);
        Ok(())
    }

    pub fn compute(&self, round: &Checked) -> Result<()> {
        let (rank, state) = (&*round.rank, &mut *lock(&self.state));
        if !self.wait_for_ranks(DISPATCHED, state, round) {
            return Ok(());
        }
        let (layout, top_k) = (&rank.plan.layout, rank.plan.shape.top_k());
        let rows = rank.plan.placement.ranks() * round.tokens_per_rank;
        let (mut ids, mut weights) = (vec![-1; rows * top_k], vec![0.0f32; rows * top_k]);
        for row in 0..rows {
            let sent = rank.mailbox_of(row / round.tokens_per_rank).rows.load(SeqCst) as usize;
            if row % round.tokens_per_rank >= sent {
                continue;
            }
            let at = layout.records_at + row * layout.record_bytes + layout.choices_at;
            // SAFETY: the record is in this rank's window, which is aligned. Every rank has sent
            // its records, and none sends again before this one replies.
            let choices: &[[u32; 2]] =
                unsafe { slice::from_raw_parts((rank.addresses.window as usize + at) as _, top_k) };
            for (slot, &[id, weight]) in (row * top_k..).zip(choices) {
                if let Ok(index) = rank.experts.binary_search(&(id as usize)) {
                    ids[slot] = (round.first_local_expert() + index) as i32;
                    weights[slot] = f32::from_bits(weight);
                }
            }
        }
        rank.received[0].rows(0..rows)?.write_host(bytemuck::cast_slice(&ids));
        rank.received[1].rows(0..rows)?.write_host(bytemuck::cast_slice(&weights));
        round.experts.run()?;
        rank.advance(state);
        Ok(())
    }

    pub fn combine(&self, round: &Checked) -> Result<()> {
        let (rank, state) = (&*round.rank, &mut *lock(&self.state));
        let (layout, hidden, dtype) =
            (&rank.plan.layout, rank.plan.shape.hidden(), round.out.dtype());
        ensure_room(3 * size_of::<f32>() * round.tokens() * hidden)?;
        let mut sums = vec![f32::NAN; round.tokens() * hidden];
        if self.wait_for_ranks(REPLIED, state, round) {
            state.progress = (state.progress - REPLIED).wrapping_add(STEPS_PER_ROUND);
            sums.fill(0.0);
            for (sums, places) in sums.chunks_mut(hidden).zip(&state.places) {
                for &(peer, row) in places {
                    let at = rank.addresses.targets[peer] as usize + layout.results_at;
                    let start = (at + row * layout.result_bytes) as *const u8;
                    // SAFETY: `dispatch` chose a row of that window. Its rank has replied, and does
                    // not compute again before this one's next dispatch.
                    let result = unsafe { slice::from_raw_parts(start, layout.result_bytes) };
                    for (column, sum) in sums.iter_mut().enumerate() {
                        *sum += decode::float(dtype, result, column);
                    }
                }
            }
        }
        // Unlike a GPU's, a rank that has failed runs no layer, so those results are intact.
        round.out.write_host(&narrow(dtype, &sums));
        Ok(())
    }

    /// Whether every rank has got as far as this one, in time and on the same terms.
    fn wait_for_ranks(&self, step: u32, state: &State, round: &Checked) -> bool {
        let rank = &*round.rank;
        if !self.proceeds_from(step, state, rank) {
            return false;
        }
        if (state.places.len(), state.tokens_per_rank) != (round.tokens(), round.tokens_per_rank) {
            return self.fail(rank, Fault::OutOfOrder, 0);
        }
        let is_behind = |it: &Mailbox<AtomicU32>| {
            it.progress.load(SeqCst).wrapping_sub(state.progress).cast_signed() < 0
        };
        let failed_ranks = || rank.ranks_where(|it| it.has_failed.load(SeqCst) != 0);
        let start = Instant::now();
        let missing = loop {
            let (is_late, missing) = (start.elapsed() > rank.timeout, rank.ranks_where(is_behind));
            if missing == 0 || is_late || missing & failed_ranks() != 0 {
                break missing;
            }
            thread::sleep(NAP);
        };
        let (failed, terms) = (failed_ranks(), terms(round));
        let differs =
            |it: &Mailbox<AtomicU32>| it.terms.each_ref().map(|it| it.load(SeqCst)) != terms;
        let disagreeing = if step == DISPATCHED { rank.ranks_where(differs) & !missing } else { 0 };
        match () {
            _ if disagreeing != 0 => self.fail(rank, Fault::Disagreement, disagreeing),
            _ if missing != 0 && missing & failed == 0 => self.fail(rank, Fault::Timeout, missing),
            _ if failed != 0 => self.fail(rank, Fault::PeerFailed, failed),
            _ => true,
        }
    }

    fn proceeds_from(&self, step: u32, state: &State, rank: &Rank) -> bool {
        self.report.fault().is_none()
            && (state.progress % STEPS_PER_ROUND == step || self.fail(rank, Fault::OutOfOrder, 0))
    }

    /// Returns false, since the step cannot go on.
    fn fail(&self, rank: &Rank, fault: Fault, blamed: u64) -> bool {
        rank.peers().for_each(|peer| rank.mailbox_at(peer).has_failed.store(1, SeqCst));
        self.report.write(fault, blamed);
        false
    }
}

fn encode_scale(round: &Checked) -> f32 {
    match round.encode_scale() {
        Some(EncodeScale::Host(scale)) => scale,
        _ => 1.0,
    }
}

fn terms(round: &Checked) -> [u32; 3] {
    [round.setup, round.tokens_per_rank as u32, encode_scale(round).to_bits()]
}

impl Rank {
    fn peers(&self) -> std::ops::Range<usize> {
        0..self.plan.placement.ranks()
    }

    fn segment_at(&self, peer: usize) -> usize {
        if self.addresses.is_staged { peer } else { self.rank }
    }

    /// Where this rank writes to that one.
    fn mailbox_at(&self, peer: usize) -> &Mailbox<AtomicU32> {
        &self.mailboxes(self.addresses.targets[peer])[self.segment_at(peer)]
    }

    /// Where that rank writes to this one.
    fn mailbox_of(&self, peer: usize) -> &Mailbox<AtomicU32> {
        &self.mailboxes(self.addresses.window)[peer]
    }

    fn mailboxes(&self, window: u64) -> &[Mailbox<AtomicU32>] {
        // SAFETY: each of this rank's windows is aligned and starts with these, which are atomic.
        unsafe { slice::from_raw_parts(window as _, self.peers().len()) }
    }

    /// A bit for each rank whose mailbox here meets the condition.
    fn ranks_where(&self, condition: impl Fn(&Mailbox<AtomicU32>) -> bool) -> u64 {
        self.peers().map(|peer| u64::from(condition(self.mailbox_of(peer))) << peer).sum()
    }

    fn advance(&self, state: &mut State) {
        state.progress += 1;
        self.peers().for_each(|peer| self.mailbox_at(peer).progress.store(state.progress, SeqCst));
    }
}
