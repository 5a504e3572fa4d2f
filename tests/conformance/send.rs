//! Sends and receives.

use crate::SIZES;
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{Access, Device, Features, Opcode, Piece, Region};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        sizes,
        no_memory_on_either_side,
        keeps_its_order,
        scatter_list,
        longest_scatter_list,
        immediate_data.needs(Features::IMMEDIATE_DATA),
    );
    cases!(suite: buffer_takes_the_length_that_arrived, list_of_mixed_kinds, unsignalled);
}

fn sizes<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    for size in SIZES {
        let bytes = pattern(size as u64, size);
        let (source, sink) =
            (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), size + size % 2)?);
        b.recv(u64::MAX, sink.all())?;
        a.post(0, Op::Send, source.all())?;
        assert_eq!(a.succeeds(0).opcode, Opcode::SEND);
        assert_eq!(b.succeeds(u64::MAX), Report { opcode: Opcode::RECV, length: size, imm: None });
        sink.assert_holds(&bytes);
        source.assert_holds(&bytes);
    }
    Ok(())
}

fn no_memory_on_either_side<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let sink = Guarded::blank(b.pd(), 16)?;
    for pieces in [&[], sink.all()] {
        b.recv(1, pieces)?;
        a.post(2, Op::Send, &[])?;
        a.succeeds(2);
        assert_eq!(b.succeeds(1), Report { opcode: Opcode::RECV, length: 0, imm: None });
    }
    sink.assert_untouched();
    Ok(())
}

fn keeps_its_order<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    // Long and short in turn, so that a short one would overtake if it could.
    let messages: Vec<_> = (0..16).map(|id| pattern(id, [20_000, 5][id as usize % 2])).collect();
    let mut sinks = Vec::new();
    for (id, bytes) in (0..).zip(&messages) {
        b.recv(id, sinks.push_mut(Guarded::blank(b.pd(), 20_000)?).all())?;
        a.post(id, Op::Send, Guarded::holding(a.pd(), bytes)?.all())?;
    }
    for (id, (bytes, sink)) in (0..).zip(messages.iter().zip(&sinks)) {
        a.succeeds(id);
        assert_eq!(b.succeeds(id).length, bytes.len());
        sink.assert_holds(bytes);
    }
    Ok(())
}

/// Pieces of `memory`, each an offset and a length.
pub fn cut(memory: &Region, pieces: &[(usize, usize)]) -> Result<Vec<Region>> {
    pieces.iter().map(|&(offset, length)| Ok(memory.slice(offset..offset + length)?)).collect()
}

fn scatter_list<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair_with(device, &Setup::default().pieces(5))?;
    let bytes = pattern(1, 10_000);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 12_000)?);
    b.recv(1, &cut(&sink, &[(11_000, 7), (50, 0), (100, 4097), (5000, 5900), (11_500, 10)])?)?;
    a.post(2, Op::Send, &cut(&source, &[(0, 0), (9000, 1000), (1, 8000), (3, 1), (77, 0)])?)?;
    a.succeeds(2);

    let sent = [&bytes[9000..], &bytes[1..8001], &bytes[3..4]].concat();
    assert_eq!(b.succeeds(1).length, sent.len());
    sink.assert_holds_at(&[(11_000, &sent[..7]), (100, &sent[7..4104]), (5000, &sent[4104..])]);
    Ok(())
}

fn longest_scatter_list<E: End>(device: &Device) -> Result<()> {
    let count = device.open()?.attributes().max_sge as usize;
    let (mut a, mut b) = E::pair_with(device, &Setup::default().pieces(count as u32))?;
    let bytes = pattern(1, count);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), count)?);
    let forwards: Vec<_> = (0..count).map(|offset| (offset, 1)).collect();
    let backwards: Vec<_> = forwards.iter().copied().rev().collect();
    // Twice before any completes, so that a list that outgrew its slot would damage the next.
    for id in 0..2 {
        b.recv(id, &cut(&sink, &backwards)?)?;
    }
    for id in 0..2 {
        a.post(id, Op::Send, &cut(&source, &forwards)?)?;
    }
    for id in 0..2 {
        a.succeeds(id);
        assert_eq!(b.succeeds(id).length, count);
    }
    sink.assert_holds(&bytes.into_iter().rev().collect::<Vec<_>>());
    Ok(())
}

fn immediate_data<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair_with(device, &Setup::default().depth(1))?;
    // The plain sends come after slots have held immediate data.
    for (imm, length) in
        [(Some(0x0102_0304), 9000), (Some(0), 0), (None, 5), (Some(!0), 1), (None, 0)]
    {
        let bytes = pattern(1, length);
        let sink = Guarded::blank(b.pd(), 9000)?;
        b.recv(1, sink.all())?;
        a.post(2, imm.map_or(Op::Send, Op::SendImm), Guarded::holding(a.pd(), &bytes)?.all())?;
        let sent = a.succeeds(2);
        assert_eq!((sent.opcode, sent.imm), (Opcode::SEND, None));
        assert_eq!(b.succeeds(1), Report { opcode: Opcode::RECV, length, imm });
        sink.assert_holds(&bytes);
    }
    Ok(())
}

fn buffer_takes_the_length_that_arrived(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let mut sink = buffer_of(b.pd(), &[FILLER; 5000])?;
    for length in [0, 1, 4999, 5000] {
        let bytes = pattern(1, length);
        let mut source = a.pd().buffer(6000)?;
        source.extend_from_slice(&bytes)?;
        // Its length before the post must not matter.
        sink.set_len(2)?;
        b.qp.post_recv(sink, 1)?;
        a.qp.post_send(source, 2)?;
        let (sent, received) = (next_completion(&mut a.cq), next_completion(&mut b.cq));
        for completion in [&sent, &received] {
            assert_eq!(completion.result()?, length);
            assert_bytes(completion.bytes(), &bytes);
        }
        sink = received.into_buffer().expect("a buffer was posted");
        sink.set_len(5000)?;
        assert!(sink[length..].iter().all(|byte| *byte == FILLER));
    }
    Ok(())
}

fn list_of_mixed_kinds(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().pieces(4))?;
    let bytes = pattern(1, 9000);
    let frozen = a.pd().frozen(&bytes, Access::empty())?;
    // Six entries pass a limit of four, as empty pieces do not count.
    let source: Vec<Piece> = vec![
        a.pd().buffer(8)?.into(),
        buffer_of(a.pd(), &bytes[..10])?.into(),
        frozen.slice(10..5000)?.into(),
        frozen.slice(1..1)?.into(),
        Region::clone(&*Guarded::holding(a.pd(), &bytes[5000..])?).into(),
        a.pd().buffer(8)?.into(),
    ];
    let middle = Guarded::blank(b.pd(), 4000)?;
    let sink: Vec<Piece> = vec![
        b.pd().buffer(100)?.into(),
        Region::clone(&middle).into(),
        b.pd().buffer(8000)?.into(),
        buffer_of(b.pd(), b"stale")?.into(),
    ];
    b.qp.post_recv(sink, 1)?;
    a.qp.post_send(source, 2)?;

    let (sent, received) = (next_completion(&mut a.cq), next_completion(&mut b.cq));
    assert_eq!((sent.result()?, received.result()?), (9000, 9000));
    assert_eq!(sent.into_list().map(|list| list.len()), Some(6));
    let list = received.into_list().expect("a list was posted");
    let [Piece::Buffer(head), Piece::Region(_), Piece::Buffer(tail), Piece::Buffer(unused)] =
        &list[..]
    else {
        panic!("the list came back as {list:?}");
    };
    assert_bytes(head, &bytes[..100]);
    middle.assert_holds(&bytes[100..4100]);
    assert_bytes(tail, &bytes[4100..]);
    assert!(unused.is_empty());
    Ok(())
}

fn unsignalled(device: &Device) -> Result<()> {
    const GROUP: u64 = 4;
    let (mut a, mut b) = Raw::pair_with(device, &Setup::default().depth(GROUP as u32))?;
    let bytes = pattern(1, 800);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 800)?);
    for id in 0..100 {
        let piece = [(8 * id as usize, 8)];
        let last = id % GROUP == GROUP - 1;
        let flags = if last { SendFlags::SIGNALED } else { SendFlags::empty() };
        b.recv(id, &cut(&sink, &piece)?)?;
        a.post_exactly(id, Op::Send, &cut(&source, &piece)?, flags)?;
        b.succeeds(id);
        if last {
            a.succeeds(id);
        }
    }
    a.stays_quiet();
    sink.assert_holds(&bytes);
    Ok(())
}
