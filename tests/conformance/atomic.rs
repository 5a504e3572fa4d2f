//! Fetch-and-add and compare-and-swap.

use rdma_verbs::{Device, Features, Opcode, Piece, PostError, Region, Request};
use rdma_verbs_tests::*;
use std::thread;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        fetch_add.needs(Features::ATOMICS),
        compare_swap.needs(Features::ATOMICS),
        needs_one_aligned_word.needs(Features::ATOMICS),
    );
    cases!(suite:
        old_value_is_in_the_completion.needs(Features::ATOMICS),
        two_connections_share_a_counter.needs(Features::ATOMICS),
    );
}

const START: u64 = 0x0102_0304_0506_0708;

fn fetch_add<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let (old, word) = (Guarded::blank(a.pd(), 8)?, Guarded::holding(b.pd(), &START.to_ne_bytes())?);
    let mut value = START;
    for add in [1, 0, 0xff << 24, u64::MAX, 1 << 63, 1 << 63] {
        a.post(1, Op::FetchAdd(word.target(), add), old.all())?;
        assert_eq!(a.succeeds(1).opcode, Opcode::FETCH_ADD);
        old.assert_holds(&value.to_ne_bytes());
        value = value.wrapping_add(add);
        word.assert_holds(&value.to_ne_bytes());
    }
    Ok(())
}

fn compare_swap<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let (old, word) = (Guarded::blank(a.pd(), 8)?, Guarded::holding(b.pd(), &START.to_ne_bytes())?);
    for (expected, new, before, after) in [
        (START.swap_bytes(), 1, START, START),
        (START ^ (1 << 63), 1, START, START),
        (START, !START, START, !START),
        (!START, 0, !START, 0),
    ] {
        a.post(1, Op::CompareSwap(word.target(), expected, new), old.all())?;
        assert_eq!(a.succeeds(1).opcode, Opcode::COMPARE_SWAP);
        old.assert_holds(&before.to_ne_bytes());
        word.assert_holds(&after.to_ne_bytes());
    }
    Ok(())
}

fn needs_one_aligned_word<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let (old, words) = (Guarded::blank(a.pd(), 8)?, Guarded::blank(b.pd(), 16)?);
    let odd = words.target().slice(4..)?;
    let address = odd.start().address;
    assert_eq!(a.post(1, Op::FetchAdd(odd, 1), old.all()), Err(PostError::Misaligned { address }));
    let swap = Op::CompareSwap(words.target(), 0, 1);
    assert_eq!(a.post(2, swap, &[old.slice(..4)?, old.slice(4..)?]), Err(PostError::AtomicSink));
    for short in [&[old.slice(..7)?][..], &[]] {
        let error = a.post(3, swap, short).unwrap_err();
        assert!(matches!(
            error,
            PostError::AtomicSink | PostError::LocalTooShort { needed: 8, .. }
        ));
    }
    a.stays_quiet();
    words.assert_untouched();
    Ok(())
}

fn old_value_is_in_the_completion(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let word = Guarded::holding(b.pd(), &START.to_ne_bytes())?;
    let region = Guarded::blank(a.pd(), 64)?;
    let list: Vec<Piece> = vec![region.slice(..0)?.into(), a.pd().buffer(64)?.into()];
    a.qp.post(Request::fetch_add(a.pd().buffer(64)?, word.target(), 1), 0)?;
    a.qp.post(Request::fetch_add(Region::clone(&region), word.target(), 1), 1)?;
    a.qp.post(Request::compare_swap(list, word.target(), START + 2, 9), 2)?;
    for completion in take_completions(&mut a.cq, 3) {
        assert_eq!(
            (completion.result()?, completion.fetched()),
            (8, Some(START + completion.tag()))
        );
    }
    region.assert_holds(&(START + 1).to_ne_bytes());
    assert_eq!(word.load(0)?, 9);

    a.qp.post_read(a.pd().buffer(8)?, word.target(), 3)?;
    assert_eq!(next_completion(&mut a.cq).fetched(), None);
    Ok(())
}

fn two_connections_share_a_counter(device: &Device) -> Result<()> {
    const EACH: u64 = 200;
    let server = device.open()?.alloc_pd()?;
    let counter = Guarded::holding(&server, &[0; 8])?;
    let draw_tickets = || -> Result<Vec<u64>> {
        let mut client = Safe::open(device, &Setup::default())?;
        let served = Safe::new(server.clone(), &Setup::default())?;
        connect(&client.qp, &served.qp)?;
        let old = Guarded::blank(client.pd(), 8)?;
        let draw = |_| {
            client.post(1, Op::FetchAdd(counter.target(), 1), old.all())?;
            client.succeeds(1);
            Ok(old.load(0)?)
        };
        (0..EACH).map(draw).collect()
    };
    let mut tickets = thread::scope(|scope| -> Result<_> {
        let other = scope.spawn(draw_tickets);
        Ok([draw_tickets()?, other.join().unwrap()?].concat())
    })?;
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..2 * EACH));
    counter.assert_holds(&(2 * EACH).to_ne_bytes());
    Ok(())
}
