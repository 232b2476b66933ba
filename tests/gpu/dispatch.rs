//! Dispatch and combine between ranks that share the GPU, each on a stream of its own.

#[path = "../support/ranks.rs"]
mod ranks;

use ranks::{PAYLOADS, equal_one_rank, follow_a_table, stop_on_mistakes, time_out};

use crate::Test;

const REPLAYS: usize = 100;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new("dispatch::a_missing_rank_ends_in_a_timeout", time_out),
        Test::new("dispatch::mistakes_stop_the_ranks", stop_on_mistakes),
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
