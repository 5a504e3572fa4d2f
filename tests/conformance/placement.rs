//! Requests about earlier writes: flush, atomic write, and the notice after a list of segments.

use crate::optional::*;
use rdma_verbs::raw::{FlushExtent, SendOperation};
use rdma_verbs::{
    Access, Device, Features, Opcode, Placement, PostError, Provider, RemoteRegion, Request,
    Segment, Status,
};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: flush_follows_the_writes, atomic_write_follows_the_writes);
    cases!(suite:
        flush_of_a_whole_registration_needs_the_right,
        flush_to_a_peer_that_serves_no_reads_fails.only(Provider::Rxe),
        notice_follows_the_last_segment,
    );
}

/// Posts these requests at either level.
trait Placing: End {
    fn flush(&mut self, id: u64, range: RemoteRegion) -> Result<(), PostError>;
    fn atomic_write(&mut self, id: u64, word: RemoteRegion, value: u64) -> Result<(), PostError>;
}

fn flush_of(at: RemoteRegion, extent: FlushExtent) -> SendOperation {
    SendOperation::Flush { at: at.start(), extent, placement: Placement::Global }
}

impl Placing for Raw {
    fn flush(&mut self, id: u64, range: RemoteRegion) -> Result<(), PostError> {
        post_raw(self, id, flush_of(range, FlushExtent::Bytes(range.len() as u32)), &[])
    }

    fn atomic_write(&mut self, id: u64, word: RemoteRegion, value: u64) -> Result<(), PostError> {
        post_raw(self, id, SendOperation::AtomicWrite { word: word.start(), value }, &[])
    }
}

impl Placing for Safe {
    fn flush(&mut self, id: u64, range: RemoteRegion) -> Result<(), PostError> {
        self.qp.post(Request::flush(range, Placement::Global), id).map_err(|refused| refused.error)
    }

    fn atomic_write(&mut self, id: u64, word: RemoteRegion, value: u64) -> Result<(), PostError> {
        self.qp.post(Request::atomic_write(word, value), id).map_err(|refused| refused.error)
    }
}

/// Memory that peers may write and, if the device can, flush.
fn flushable(end: &impl End, length: usize) -> Result<Guarded> {
    let mut access = Access::REMOTE_WRITE;
    access.set(
        Access::FLUSH_GLOBAL,
        end.pd().context().capabilities().features.contains(Features::FLUSH),
    );
    Guarded::granting(end.pd(), length, access)
}

fn flush_follows_the_writes<E: Placing>(device: &Device) -> Result<()> {
    let (mut a, b) = E::pair(device)?;
    let bytes = pattern(1, 20_000);
    let (source, target) = (Guarded::holding(a.pd(), &bytes)?, flushable(&b, bytes.len())?);
    a.post(1, Op::Write(target.target()), source.all())?;
    supported!(a.pd().context(), FLUSH, a.flush(2, target.target()));
    a.succeeds(1);
    assert_eq!(a.succeeds(2).opcode, Opcode::FLUSH);
    target.assert_holds(&bytes);

    let start = target.target().start();
    a.flush(3, RemoteRegion::new(start.address, 1 << 20, start.key)?)?;
    assert_eq!(a.fails(3), Status::REMOTE_ACCESS);
    Ok(())
}

fn flush_of_a_whole_registration_needs_the_right(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let (granted, plain) = (flushable(&b, 64)?, Guarded::blank(b.pd(), 64)?);
    let whole = |memory: &Guarded| flush_of(memory.target(), FlushExtent::Registration);
    supported!(a.pd().context(), FLUSH, post_raw(&mut a, 1, whole(&granted), &[]));
    a.succeeds(1);
    post_raw(&mut a, 2, whole(&plain), &[])?;
    assert_eq!(a.fails(2), Status::REMOTE_ACCESS);
    Ok(())
}

/// Such a queue pair has no table to note a flush in, so the provider withholds the right.
fn flush_to_a_peer_that_serves_no_reads_fails(device: &Device) -> Result<()> {
    let (mut a, b) = (Raw::open(device, &Setup::default())?, Raw::open(device, &Setup::default())?);
    let mut understated = a.qp.endpoint()?;
    understated.initiator_depth = 0;
    a.qp.connect(&b.qp.endpoint()?)?;
    b.qp.connect(&understated)?;
    // Checked first, as the driver would not survive the request otherwise.
    assert_eq!(b.qp.query()?.access, Some(Access::REMOTE_ALL));

    let target = flushable(&b, 64)?;
    supported!(a.pd().context(), FLUSH, a.flush(1, target.target()));
    assert_eq!(a.fails(1), Status::REMOTE_INVALID_REQUEST);
    Ok(())
}

fn atomic_write_follows_the_writes<E: Placing>(device: &Device) -> Result<()> {
    const VALUE: u64 = 0x0123_4567_89ab_cdef;
    let (mut a, b) = E::pair(device)?;
    let bytes = pattern(1, 20_000);
    let source = Guarded::holding(a.pd(), &bytes)?;
    let target = Guarded::granting(b.pd(), bytes.len(), Access::REMOTE_WRITE)?;
    let last_word = target.target().slice(19_992..)?;
    a.post(1, Op::Write(target.target()), source.all())?;
    supported!(a.pd().context(), ATOMIC_WRITE, a.atomic_write(2, last_word, VALUE));
    a.succeeds(1);
    assert_eq!(a.succeeds(2).opcode, Opcode::ATOMIC_WRITE);
    target.assert_holds(&[&bytes[..19_992], &VALUE.to_ne_bytes()].concat());

    let odd = target.target().slice(4..)?;
    let address = odd.start().address;
    assert_eq!(a.atomic_write(3, odd, VALUE), Err(PostError::Misaligned { address }));
    Ok(())
}

fn notice_follows_the_last_segment(device: &Device) -> Result<()> {
    const PIECE: usize = 3000;
    // The third call has room for the last segment, but not for the notice too.
    const COUNT: usize = 24;
    let (mut a, mut b) = Safe::pair_with(device, &Setup::default().depth(8))?;
    let bytes = pattern(1, COUNT * PIECE);
    let (source, target) =
        (a.pd().frozen(&bytes, Access::empty())?, Guarded::blank(b.pd(), bytes.len())?);
    let segment = |index| Segment {
        local_offset: index * PIECE,
        remote_offset: (index * PIECE) as u64,
        length: PIECE as u32,
    };
    let plan: Vec<_> = (0..COUNT).rev().map(segment).collect();
    for tag in [1, 2] {
        b.qp.post_recv(b.pd().buffer(16)?, tag)?;
    }

    let mut rest = &plan[..];
    for expected in [8, 8, 7, 1] {
        assert!(b.cq.poll().next().is_none(), "the notice came early");
        let send = &mut a.qp.send;
        let accepted = send.post_write_segments_and_notify(
            source.clone(),
            target.target(),
            rest,
            b"landed",
            3,
        )?;
        assert_eq!(accepted, expected);
        rest = &rest[accepted..];
        if rest.is_empty() {
            assert_eq!(next_completion(&mut b.cq).bytes(), b"landed");
            target.assert_holds(&bytes);
        }
        assert_eq!(
            a.succeeds(3),
            Report { opcode: Opcode::WRITE, length: accepted * PIECE, imm: None }
        );
    }
    b.stays_quiet();
    Ok(())
}
