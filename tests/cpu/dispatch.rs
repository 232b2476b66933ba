//! Dispatch and combine between ranks on the CPU device.

#[path = "../support/ranks.rs"]
mod ranks;

use std::{thread, time::Duration};

use nibble_moe::{Arch, DType, Device, Exchange, Route, Tensor};
use ranks::{MAX_TOKENS, PAYLOADS, Reference, SIZES, WHOLE_ROUND};

use crate::support::{shape, spec};

const PLAIN: &str = "weights: NvFp4 as Bf16, epilogue: SwiGlu";

#[track_caller]
fn assert_refused<T>(result: nibble_moe::Result<T>, words: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn ranks_equal_one_rank_in_each_payload() {
    for ((_, fields), count) in PAYLOADS.into_iter().zip([8, 2, 4, 2]) {
        ranks::equal_one_rank(&Device::cpu(), fields, count, 5).unwrap();
    }
}

#[test]
fn the_most_ranks_follow_a_table() {
    ranks::follow_a_table(&Device::cpu(), [64, 32, 128, 32], 64, 3).unwrap();
}

#[test]
fn a_missing_rank_ends_in_a_timeout() {
    ranks::time_out(&Device::cpu()).unwrap();
}

#[test]
fn mistakes_stop_the_ranks() {
    ranks::stop_on_mistakes(&Device::cpu()).unwrap();
}

#[test]
fn a_skipped_layer_stops_the_ranks() {
    ranks::stop_on_a_skipped_layer(&Device::cpu()).unwrap();
}

#[test]
fn a_skipped_first_call_stops_the_ranks() {
    ranks::stop_on_a_skipped_first_call(&Device::cpu()).unwrap();
}

#[test]
fn one_thread_may_build_the_like_layers_of_ranks_with_scattered_experts() {
    let reference = Reference::new(&Device::cpu(), PAYLOADS[0].1, [64, 32, 8, 2]).unwrap();
    let builder = reference.exchange(2).rank_of_expert((0..8).map(|expert| expert % 2));
    let mut ranks = reference.ranks(&builder, 2).unwrap();
    ranks.load(|_| 5, false).unwrap();
    for rank in &mut ranks.all {
        rank.layer = reference.layer(rank.exchange.held_experts(), 10).unwrap();
    }
    ranks.step_by_step(5).unwrap();
    ranks.check("both layers from one thread").unwrap();
}

#[test]
fn threads_queue_whole_rounds() {
    ranks::queue_whole_rounds(&Device::cpu(), 3, 2).unwrap();
}

#[test]
fn weights_can_be_replaced_while_another_rank_waits() {
    let reference = Reference::new(&Device::cpu(), PAYLOADS[0].1, SIZES).unwrap();
    let unrelated = reference.layer(&Vec::from_iter(0..SIZES[2]), 1).unwrap();
    let mut ranks = reference.ranks(&reference.exchange(2), 2).unwrap();
    ranks.load(|_| 2, false).unwrap();
    let [early, late] = &mut ranks.all[..] else { unreachable!() };
    thread::scope(|scope| {
        scope.spawn(|| early.launch(WHOLE_ROUND, 2, false).unwrap());
        thread::sleep(Duration::from_millis(200));
        unrelated.replace_weights(reference.tensors.clone()).unwrap();
        late.launch(WHOLE_ROUND, 2, false).unwrap();
    });
    ranks.check("after the replacement").unwrap();
}

#[test]
fn the_first_ranks_take_the_experts_that_are_over() {
    let builder = Exchange::builder(spec(PLAIN), &shape([32, 32, 8, 2]), 3);
    let exchanges = builder.build(&vec![Device::cpu(); 3]).unwrap();
    let held = Vec::from_iter(exchanges.iter().map(Exchange::held_experts));
    assert_eq!(held, [&[0, 1, 2][..], &[3, 4, 5], &[6, 7]]);
}

#[test]
fn a_window_has_room_for_the_declared_payload() {
    // For H = 7168 and k = 8: payload, scales and 64 bytes of choices, rounded up to 128.
    for (fields, record) in
        [("", 14_464), ("dispatch: MxFp8", 7552), ("dispatch: NvFp4, activations: NvFp4", 4096)]
    {
        let (spec, shape) = (spec(&format!("{PLAIN}, {fields}")), shape([7168, 2048, 256, 8]));
        let bytes = Exchange::builder(spec, &shape, 8).max_tokens(128).window_bytes().unwrap();
        assert_eq!(bytes, 256 + 8 * 128 * (record + 2 * 7168));
    }
}

#[test]
fn a_setup_that_cannot_work_is_refused() {
    let builder = |ranks| Exchange::builder(spec(PLAIN), &shape([32, 32, 4, 2]), ranks);
    for (builder, words) in [
        (builder(1), "must be 2 to 64"),
        (builder(usize::MAX), "must be 2 to 64"),
        (builder(5), "rank 4 of 5 holds none"),
        (builder(2).rank_of_expert([0, 1, 1]), "has 3 entries"),
        (builder(2).rank_of_expert([0, 1, 2, 0]), "expert 2 on rank 2"),
        (builder(2).max_tokens(0), "must be 1 to 65536"),
        (builder(2).max_tokens(65_537), "must be 1 to 65536"),
    ] {
        assert_refused(builder.window_bytes(), words);
    }
    assert_refused(builder(2).build(&[Device::cpu()]), "1 devices for 2 ranks");
    for (rank, windows, words) in [(2, [64, 128], "`rank` is 2"), (0, [64, 0], "aligned to 64")] {
        // SAFETY: it refuses these before it touches any.
        assert_refused(unsafe { builder(2).attach(&Device::cpu(), rank, &windows) }, words);
    }
}

#[test]
fn a_refused_round_queues_nothing() {
    let cpu = Device::cpu();
    let reference = Reference::new(&cpu, PAYLOADS[0].1, SIZES).unwrap();
    let other_payload = Reference::new(&cpu, PAYLOADS[1].1, SIZES).unwrap();
    let mut ranks = reference.ranks(&reference.exchange(2), 2).unwrap();
    ranks.load(|_| 5, false).unwrap();
    let [own, others] = [0, 1].map(|rank| ranks.all[rank].exchange.held_experts().to_vec());
    let rank = &mut ranks.all[0];
    assert_refused(rank.launch(WHOLE_ROUND, 4, false), "`x` has 5 tokens");
    assert_refused(rank.launch(WHOLE_ROUND, MAX_TOKENS + 1, false), "built for at most 16");
    for (layer, words) in [
        (reference.layer(&others, 10), "holds the experts 26..51, but rank 0 has 0..26"),
        (reference.layer(&own, 9), "may send 10 tokens"),
        (other_payload.layer(&own, 10), "dispatched as MxFp8"),
    ] {
        let usual = std::mem::replace(&mut rank.layer, layer.unwrap());
        assert_refused(rank.launch(WHOLE_ROUND, 5, false), words);
        rank.layer = usual;
    }
    let zeros = |dtype, width| Tensor::zeros(&cpu, dtype, &[5, width]).unwrap();
    let (x, logits) = (zeros(DType::Bf16, SIZES[0]), zeros(DType::F32, SIZES[2]));
    let (mut out, mut workspace) = (zeros(DType::F32, SIZES[0]), rank.layer.workspace().unwrap());
    let round =
        rank.exchange.round(&rank.layer, &x, Route::logits(&logits), &mut out, &mut workspace);
    assert_refused(round.launch(&rank.stream), "`out` is F32");

    ranks.step_by_step(5).unwrap();
    ranks.check("after the refusals").unwrap();
}

#[test]
fn a_consecutive_shard_does_not_pass_for_scattered_experts() {
    let reference = Reference::new(&Device::cpu(), PAYLOADS[0].1, [64, 32, 8, 2]).unwrap();
    let builder = reference.exchange(2).rank_of_expert((0..8).map(|expert| expert % 2));
    let mut ranks = reference.ranks(&builder, 2).unwrap();
    ranks.load(|_| 5, false).unwrap();
    ranks.all[1].layer = reference.layer(&[4, 5, 6, 7], 10).unwrap();
    assert_refused(ranks.all[1].launch(WHOLE_ROUND, 5, false), "rank 1 has [1, 3, 5, 7]");
}

#[test]
fn emit_assumes_two_ranks_where_dispatch_is_declared() {
    let (shape, arch) = (shape([64, 64, 8, 2]), Arch::Sm90a);
    let (plain, declared) = (spec(PLAIN), spec(&format!("{PLAIN}, dispatch: Bf16")));
    let alone = plain.emit(&shape, arch).unwrap().cuda();
    assert!(!alone.contains("RANKS"));
    for (emitted, ranks) in
        [(declared.emit(&shape, arch), 2), (plain.emit_for_ranks(&shape, arch, 8), 8)]
    {
        let text = emitted.unwrap().cuda();
        assert!(text.starts_with(&alone) && text.contains(&format!("RANKS = {ranks};")));
    }
}
