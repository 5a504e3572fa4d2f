//! Writes and reads.

use crate::SIZES;
use crate::send::cut;
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{Device, Features, Opcode, Piece, PostError, ProtectionDomain, Request};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        write_sizes,
        read_sizes,
        no_local_memory,
        scatter_lists,
        more_reads_than_the_read_depth,
        fence_waits_for_a_read,
        write_with_immediate_data.needs(Features::IMMEDIATE_DATA),
    );
    cases!(suite:
        read_fills_the_start_of_its_sink,
        write_with_immediate_data_empties_a_buffer.needs(Features::IMMEDIATE_DATA),
    );
}

fn write_sizes<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    for size in SIZES {
        let bytes = pattern(size as u64, size);
        let (source, target) =
            (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), size + 9)?);
        a.post(1, Op::Write(target.target().slice(3..)?), source.all())?;
        assert_eq!(a.succeeds(1).opcode, Opcode::WRITE);
        target.assert_holds_at(&[(3, &bytes)]);
    }
    b.stays_quiet();
    Ok(())
}

fn read_sizes<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    for size in SIZES {
        let bytes = pattern(size as u64, size + 3);
        let (sink, source) = (Guarded::blank(a.pd(), size)?, Guarded::holding(b.pd(), &bytes)?);
        a.post(1, Op::Read(source.target().slice(3..)?), sink.all())?;
        assert_eq!(a.succeeds(1), Report { opcode: Opcode::READ, length: size, imm: None });
        sink.assert_holds(&bytes[3..]);
    }
    b.stays_quiet();
    Ok(())
}

fn no_local_memory<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let target = Guarded::blank(b.pd(), 8)?;
    a.post(1, Op::Write(target.target()), &[])?;
    a.succeeds(1);
    a.post(2, Op::Read(target.target().slice(..0)?), &[])?;
    assert_eq!(a.succeeds(2).length, 0);
    target.assert_untouched();
    Ok(())
}

fn scatter_lists<E: End>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair_with(device, &Setup::default().pieces(4))?;
    let bytes = pattern(1, 9000);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(a.pd(), 10_000)?);
    let remote = Guarded::blank(b.pd(), 9000)?;
    a.post(1, Op::Write(remote.target()), &cut(&source, &[(4097, 4903), (9, 0), (0, 4097)])?)?;
    a.succeeds(1);
    let written = [&bytes[4097..], &bytes[..4097]].concat();
    remote.assert_holds(&written);

    let posted = a.post(
        2,
        Op::Read(remote.target()),
        &cut(&sink, &[(9999, 1), (5, 0), (10, 8999), (0, 0)])?,
    );
    if reads_into_one_piece(a.pd(), posted)? {
        sink.assert_untouched();
        return Ok(());
    }
    assert_eq!(a.succeeds(2).length, 9000);
    sink.assert_holds_at(&[(9999, &written[..1]), (10, &written[1..])]);
    Ok(())
}

/// Checks that a read into several pieces was refused if the device takes one, and posted if not.
fn reads_into_one_piece(pd: &ProtectionDomain, posted: Result<(), PostError>) -> Result<bool> {
    if pd.context().attributes().max_sge_rd > 1 {
        posted?;
        return Ok(false);
    }
    assert!(matches!(posted, Err(PostError::TooManyPieces { limit: 1, .. })), "{posted:?}");
    Ok(true)
}

fn more_reads_than_the_read_depth<E: End>(device: &Device) -> Result<()> {
    let setup = Setup::default().options(|options| options.read_depth = Some(2));
    let (mut a, b) = E::pair_with(device, &setup)?;
    let bytes = pattern(1, 64_000);
    let (sink, source) = (Guarded::blank(a.pd(), 64_000)?, Guarded::holding(b.pd(), &bytes)?);
    for id in 0..64 {
        let piece = [(1000 * id as usize, 1000)];
        a.post(id, Op::Read(cut(&source, &piece)?[0].remote()?), &cut(&sink, &piece)?)?;
    }
    for id in 0..64 {
        a.succeeds(id);
    }
    sink.assert_holds(&bytes);
    Ok(())
}

/// Forwards the last bytes of a long read. Without the fence they would leave before they came.
fn fence_waits_for_a_read<E: End>(device: &Device) -> Result<()> {
    const LENGTH: usize = 1 << 18;
    let (mut a, b) = E::pair(device)?;
    for round in 0..4 {
        let bytes = pattern(round, LENGTH);
        let (source, target) = (Guarded::holding(b.pd(), &bytes)?, Guarded::blank(b.pd(), 64)?);
        let relay = Guarded::blank(a.pd(), LENGTH)?;
        let tail = [relay.slice(LENGTH - 64..)?];
        a.post(1, Op::Read(source.target()), relay.all())?;
        a.post_with(2, Op::Write(target.target()), &tail, SendFlags::FENCE)?;
        a.succeeds(1);
        a.succeeds(2);
        target.assert_holds(&bytes[LENGTH - 64..]);
    }
    Ok(())
}

fn write_with_immediate_data<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let unused = Guarded::blank(b.pd(), 16)?;
    for (receive, length) in [(&[][..], 9001), (&[], 0), (unused.all(), 100)] {
        let bytes = pattern(1, length);
        let (source, target) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), length)?);
        b.recv(1, receive)?;
        a.post(2, Op::WriteImm(target.target(), 0x0a0b_0c0d), source.all())?;
        let expected = Report { opcode: Opcode::RECV_WRITE_IMM, length, imm: Some(0x0a0b_0c0d) };
        assert_eq!(b.succeeds(1), expected);
        target.assert_holds(&bytes);
        let sent = a.succeeds(2);
        assert_eq!((sent.opcode, sent.imm), (Opcode::WRITE, None));
    }
    unused.assert_untouched();
    Ok(())
}

fn read_fills_the_start_of_its_sink(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair_with(device, &Setup::default().pieces(3))?;
    let bytes = pattern(1, 150);
    let source = Guarded::holding(b.pd(), &bytes)?;
    a.qp.post_read(a.pd().buffer(4096)?, source.target(), 1)?;
    assert_bytes(next_completion(&mut a.cq).bytes(), &bytes);

    let region = Guarded::blank(a.pd(), 4096)?;
    a.post(2, Op::Read(source.target()), region.all())?;
    a.succeeds(2);
    region.assert_holds(&bytes);

    let piece = || Ok(Piece::from(buffer_of(a.pd(), &[FILLER; 100])?));
    let list = [piece(), piece(), piece()].into_iter().collect::<Result<Vec<_>>>()?;
    let posted = a.qp.post_read(list, source.target(), 3).map_err(|rejected| rejected.error);
    if reads_into_one_piece(a.pd(), posted)? {
        return Ok(());
    }
    let list = next_completion(&mut a.cq).into_list().expect("a list was posted");
    for (piece, expected) in list.iter().zip([&bytes[..100], &bytes[100..], &[]]) {
        assert!(matches!(piece, Piece::Buffer(buffer) if **buffer == *expected), "{piece:?}");
    }
    Ok(())
}

fn write_with_immediate_data_empties_a_buffer(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let target = Guarded::blank(b.pd(), 8)?;
    b.qp.post_recv(buffer_of(b.pd(), b"from an earlier use")?, 1)?;
    a.qp.post(Request::write(buffer_of(a.pd(), b"written")?, target.target()).with_imm(5), 2)?;
    let received = next_completion(&mut b.cq);
    assert_eq!((received.result()?, received.imm(), received.bytes()), (7, Some(5), &[][..]));
    target.assert_holds(b"written");
    Ok(())
}
