//! Many writes or reads as one operation.

use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, Device, Features, Memory, Opcode, PostError, Region, Segment, Status};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        thousands_of_pages_there_and_back,
        full_queue_takes_a_part,
        between_single_requests_round_the_ring,
        failure_says_how_many_are_confirmed.needs(Features::ORDERED_COMPLETIONS),
        cancelled_as_one,
        bad_segment_refuses_all,
    );
}

/// `count` segments of `length` bytes, at the same offsets on both sides.
fn in_a_row(count: usize, length: usize) -> Vec<Segment> {
    (0..count).map(|index| segment(index * length, index * length, length)).collect()
}

fn segment(local_offset: usize, remote_offset: usize, length: usize) -> Segment {
    Segment { local_offset, remote_offset: remote_offset as u64, length: length as u32 }
}

fn thousands_of_pages_there_and_back(device: &Device) -> Result<()> {
    const PAGE: usize = 4096;
    const PAGES: usize = 2500;
    let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(600))?;
    let mut mapping = MmapMut::map_anon(PAGES * PAGE)?;
    fastrand::Rng::with_seed(1).fill(&mut mapping);
    let pages = Memory::from(mapping).into_frozen(a.pd(), Access::empty())?;
    let (remote, back) =
        (Guarded::blank(b.pd(), pages.len())?, Guarded::blank(a.pd(), pages.len())?);
    let mut places: Vec<_> = (0..PAGES).collect();
    fastrand::Rng::with_seed(2).shuffle(&mut places);
    let plan: Vec<_> =
        (0..).zip(places).map(|(page, place)| segment(page * PAGE, place * PAGE, PAGE)).collect();

    for opcode in [Opcode::WRITE, Opcode::READ] {
        let mut rest = &plan[..];
        while !rest.is_empty() {
            let accepted = match opcode {
                Opcode::WRITE => {
                    a.qp.send.post_write_segments(pages.clone(), remote.target(), rest, 1)?
                }
                _ => {
                    a.qp.send.post_read_segments(Region::clone(&back), remote.target(), rest, 1)?
                }
            };
            assert_eq!(accepted, rest.len().min(600));
            assert_eq!(a.succeeds(1), Report { opcode, length: accepted * PAGE, imm: None });
            rest = &rest[accepted..];
        }
    }
    let placed =
        plan.iter().map(|page| (page.remote_offset as usize, &pages[page.local_offset..][..PAGE]));
    remote.assert_holds_at(&placed.collect::<Vec<_>>());
    back.assert_holds(&pages);
    // No operation holds the mapping any more.
    pages.into_memory()?;
    Ok(())
}

fn full_queue_takes_a_part(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(8))?;
    let source = a.pd().frozen(&pattern(1, 110), Access::empty())?;
    let (target, plan) = (Guarded::blank(b.pd(), 110)?, in_a_row(11, 10));
    let mut post =
        |plan, tag| a.qp.send.post_write_segments(source.clone(), target.target(), plan, tag);
    assert_eq!(post(&plan[..3], 1)?, 3);
    assert_eq!(post(&plan[3..], 2)?, 5);
    assert_eq!(refusal(post(&plan[8..], 3)), PostError::QueueFull { depth: 8 });
    assert_eq!((a.succeeds(1).length, a.succeeds(2).length), (30, 50));
    a.stays_quiet();
    target.assert_holds(&source[..80]);
    Ok(())
}

fn between_single_requests_round_the_ring(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(7))?;
    let (source, target) = (Guarded::blank(a.pd(), 70)?, Guarded::blank(b.pd(), 70)?);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let (count, bytes) = (random.usize(1..=7), pattern(round, 70));
        source.write(0, &bytes)?;
        target.write(0, &[FILLER; 70])?;
        let plan = in_a_row(count, 10);
        assert_eq!(
            a.qp.send.post_write_segments(Region::clone(&source), target.target(), &plan, round)?,
            count
        );
        let singles = random.usize(..=7 - count);
        for _ in 0..singles {
            a.post(!round, Op::Write(target.target()), &[])?;
        }
        assert_eq!(a.succeeds(round).length, 10 * count);
        for _ in 0..singles {
            a.succeeds(!round);
        }
        target.assert_holds(&bytes[..10 * count]);
    }
    Ok(())
}

fn failure_says_how_many_are_confirmed(device: &Device) -> Result<()> {
    for bad in [0, 3, 7] {
        let (mut a, b) = Safe::pair_with(device, &Setup::default().depth(9))?;
        let source = a.pd().frozen(&pattern(1, 80), Access::empty())?;
        let target = Guarded::blank(b.pd(), 80)?;
        // The descriptor claims more than the peer has, so only the peer can notice.
        let start = target.target().start();
        let inflated = rdma_verbs::RemoteRegion::new(start.address, 1 << 20, start.key)?;
        let mut plan = in_a_row(8, 10);
        plan[bad].remote_offset = 1 << 19;
        assert_eq!(a.qp.send.post_write_segments(source.clone(), inflated, &plan, 1)?, 8);

        let completion = take_completions(&mut a.cq, 1).remove(0);
        let error = completion.result().unwrap_err();
        assert_eq!(
            (completion.tag(), error.status(), error.confirmed()),
            (1, Status::REMOTE_ACCESS, bad)
        );
        assert!(completion.into_frozen().is_some());
        target.assert_holds(&source[..10 * bad]);
    }
    Ok(())
}

fn cancelled_as_one(device: &Device) -> Result<()> {
    let (mut a, b, hold) = Hold::pair::<Safe>(device, &Setup::patient().depth(8))?;
    let source = a.pd().frozen(&pattern(1, 50), Access::empty())?;
    let target = Guarded::blank(b.pd(), 50)?;
    hold.send(&mut a, 1)?;
    a.qp.send.post_write_segments(source.clone(), target.target(), &in_a_row(5, 10), 2)?;
    drop(a.qp);
    for (tag, completion) in (1..).zip(take_completions(&mut a.cq, 2)) {
        let error = completion.result().unwrap_err();
        assert_eq!(
            (completion.tag(), error.status(), error.confirmed()),
            (tag, closing_status(b.pd()), 0)
        );
    }
    assert_all_room_is_back(&mut a.cq);
    target.assert_untouched();
    source.into_memory()?;
    Ok(())
}

fn bad_segment_refuses_all(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let source = a.pd().frozen(&[1; 100], Access::empty())?;
    let (target, good) = (Guarded::blank(b.pd(), 50)?, segment(0, 0, 10));
    let mut refuse = |source, plan: &[Segment]| {
        refusal(a.qp.send.post_write_segments(source, target.target(), plan, 1))
    };
    for (bad, error) in [
        (segment(91, 0, 10), PostError::LocalTooShort { needed: 101, available: 100 }),
        (segment(0, 41, 10), PostError::RemoteTooShort { needed: 51, available: 50 }),
        (segment(usize::MAX, 0, 2), PostError::LocalTooShort { needed: !0, available: 100 }),
        (segment(0, usize::MAX, 2), PostError::RemoteTooShort { needed: !0, available: 50 }),
    ] {
        assert_eq!(refuse(source.clone(), &[good, bad, good]), error);
    }
    assert_eq!(refuse(source.clone(), &[]), PostError::NoSegments);
    assert_eq!(
        refuse(source.register_with(b.pd(), Access::empty())?, &[good]),
        PostError::ForeignMemory
    );
    a.post(2, Op::Write(target.target()), &[])?;
    a.succeeds(2);
    target.assert_untouched();
    Ok(())
}
