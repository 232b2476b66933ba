//! Dispatch and combine between ranks that share the GPU, each on a stream of its own.

#[path = "../support/ranks.rs"]
mod ranks;

use nibble_moe::{Arch, DType, Device, ErrorKind, Tensor};
use ranks::{
    MAX_TOKENS, PAYLOADS, Reference, SIZES, WHOLE_ROUND, equal_one_rank, follow_a_table,
    queue_whole_rounds, stop_on_a_skipped_first_call, stop_on_a_skipped_layer, stop_on_mistakes,
    time_out,
};

use crate::{Outcome, Test};

const REPLAYS: usize = 100;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new("dispatch::a_missing_rank_ends_in_a_timeout", time_out),
        Test::new("dispatch::mistakes_stop_the_ranks", stop_on_mistakes),
        Test::new("dispatch::a_skipped_layer_stops_the_ranks", stop_on_a_skipped_layer),
        Test::new("dispatch::a_skipped_first_call_stops_the_ranks", stop_on_a_skipped_first_call),
        Test::new("dispatch::8_threads_queue_whole_rounds", |it| queue_whole_rounds(it, 8, 100)),
        // More streams than the GPU can be given hardware queues.
        Test::new("dispatch::40_threads_queue_whole_rounds", |it| queue_whole_rounds(it, 40, 10)),
        Test::new("dispatch::tensors_between_two_ranks_launches_hold_up_neither", mid_round),
        Test::new("dispatch::each_payload_step_by_step", step_by_step),
        Test::new("dispatch::ranks_need_not_be_tuned_alike", tuned_differently),
        Test::new("dispatch::the_most_ranks_and_choices", |device| {
            follow_a_table(device, [64, 32, 128, 32], 64, 3)
        }),
        Test::new("dispatch::more_tokens_than_the_resident_blocks_take", |device| {
            follow_a_table(device, [544, 32, 12, 6], 3, 17_500)
        }),
    ];
    for (payload, fields) in PAYLOADS {
        tests.extend([2, 4, 8].map(|count| {
            Test::new(format!("dispatch::{count}_ranks_equal_one_in_{payload}"), move |device| {
                equal_one_rank(device, fields, count, REPLAYS)
            })
        }));
    }
    tests
}

fn tuned_differently(device: &Device) -> Outcome {
    let reference = Reference::new(device, PAYLOADS[0].1, SIZES)?;
    let mut ranks = reference.ranks(&reference.exchange(2), 2)?;
    let (rank, rows) = (&mut ranks.all[1], 2 * MAX_TOKENS);
    let schedules = rank.layer.schedules(rows)?;
    assert_eq!(schedules.len() > 1, device.is_cuda());
    if let Some(other) = schedules.last() {
        rank.layer = rank.layer.with_schedule(rows..=rows, other)?;
        rank.workspace = rank.layer.workspace()?;
    }
    ranks.load(|_| MAX_TOKENS, false)?;
    ranks.step_by_step(MAX_TOKENS)?;
    ranks.check("one rank with another schedule")
}

/// One thread launches a whole round for each rank in turn, so the first waits on the GPU meanwhile.
fn mid_round(device: &Device) -> Outcome {
    if !device.is_cuda() {
        // The first launch would not return before the second.
        return Ok(());
    }
    let reference = Reference::new(device, PAYLOADS[0].1, SIZES)?;
    let mut ranks = reference.ranks(&reference.exchange(2), 2)?;
    ranks.load(|_| MAX_TOKENS, false)?;
    ranks.step_by_step(MAX_TOKENS)?;
    ranks.load(|_| MAX_TOKENS, true)?;
    let [dropped, kept] = [(); 2].map(|()| Tensor::zeros(device, DType::U8, &[1 << 20]));
    let (dropped, kept) = (dropped?, kept?);

    ranks.all[0].launch(WHOLE_ROUND, MAX_TOKENS, false)?;
    drop(dropped);
    let read = kept.to_vec::<u8>().map(drop).map_err(|error| error.kind());
    ranks.all[1].launch(WHOLE_ROUND, MAX_TOKENS, false)?;
    assert_eq!(read, Err(ErrorKind::Usage));
    ranks.check("a drop and a read between the ranks' launches")
}

/// For `.ci/sanitize`, whose tools run one kernel at a time and do not see Hopper's bulk stores.
fn step_by_step(device: &Device) -> Outcome {
    let device = device.like(Arch::Sm86).unwrap_or_else(|_| device.clone());
    for (payload, fields) in &PAYLOADS[..3] {
        let reference = Reference::new(&device, fields, SIZES)?;
        let mut ranks = reference.ranks(&reference.exchange(3), 3)?;
        for tokens in [[MAX_TOKENS; 3], [7, 0, 2]] {
            ranks.load(|rank| tokens[rank], false)?;
            ranks.step_by_step(tokens[0])?;
            ranks.check(payload)?;
        }
    }
    Ok(())
}
