//! Safe programs that try to make the device write memory that they hold, or to free it twice.

use crate::failure::{DENIED, with_bad_key};
use crate::pool::assert_all_back;
use rdma_verbs::raw::{Failure, Sge};
use rdma_verbs::{
    Access, Device, ErrorKind, Features, PostError, QpState, QueuePair, RemoteKey, RemoteRegion,
    Status,
};
use rdma_verbs_tests::*;
use std::cell::Cell;
use std::mem;
use std::ops::{Bound, RangeBounds};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{self, Wake, Waker};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        forged_key_opens_no_buffer,
        forged_key_writes_no_frozen_memory,
        old_descriptor_opens_no_later_buffer.needs(Features::DEREGISTER_IS_BARRIER),
        swapped_queues_keep_their_memory,
        batch_that_outlasts_an_abort,
        explaining_does_not_hide_a_later_failure,
        range_that_changes_its_mind,
        waker_that_panics_loses_no_buffer,
    );
}

const HELD: &[u8; 8] = b"the same";

/// A local key as it is, and as the software devices turn it into a remote one.
const FORGERIES: [fn(u32) -> u32; 2] = [|key| key, |key| key | 1];

fn forge(piece: Sge, forgery: fn(u32) -> u32) -> Result<RemoteRegion> {
    Ok(RemoteRegion::new(piece.address, piece.length.into(), RemoteKey(forgery(piece.key.0)))?)
}

/// Makes a request for a region.
type Aim = fn(RemoteRegion) -> Op;

/// The requests of this device that change a peer's memory.
fn changes(device: &Device) -> Result<Vec<Aim>> {
    let mut changes: Vec<Aim> = vec![Op::Write];
    if device.open()?.capabilities().features.contains(Features::ATOMICS) {
        changes.push(|word| Op::FetchAdd(word, 1));
    }
    Ok(changes)
}

fn assert_denied(end: &mut Safe, op: Op) -> Result<()> {
    let local = Guarded::blank(end.pd(), HELD.len())?;
    end.is_refused(1, DENIED, |end| end.post(1, op, local.all()))
}

fn forged_key_opens_no_buffer(device: &Device) -> Result<()> {
    for op in changes(device)?.into_iter().chain([Op::Read as Aim]) {
        for forgery in FORGERIES {
            let (mut a, b) = Safe::pair(device)?;
            let held = buffer_of(b.pd(), HELD)?;
            assert_denied(&mut a, op(forge(held.sge(), forgery)?))?;
            assert_eq!(&held[..], HELD);
        }
    }
    Ok(())
}

fn forged_key_writes_no_frozen_memory(device: &Device) -> Result<()> {
    for op in changes(device)? {
        for forgery in FORGERIES {
            let (mut a, b) = Safe::pair(device)?;
            let held = b.pd().frozen(HELD, Access::REMOTE_READ)?;
            assert_denied(&mut a, op(forge(held.sge()?, forgery)?))?;
            assert_eq!(&held[..], HELD);
        }
    }
    Ok(())
}

/// The buffer has the region's address, and may get its slot among the device's keys.
fn old_descriptor_opens_no_later_buffer(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let region = b.pd().region(HELD.len(), Access::REMOTE_WRITE)?;
    let old = region.remote()?;
    a.post_inline(2, Op::Write(old), HELD)?;
    a.succeeds(2);
    await_delivery(&mut a, b.pd())?;

    let held = region.into_memory()?.into_buffer(b.pd())?;
    assert_eq!(held.sge().address, old.start().address);
    assert_denied(&mut a, Op::Write(old))?;
    assert_eq!(&held[..], HELD);
    Ok(())
}

fn swapped_queues_keep_their_memory(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let (mut cq, mut pool) = (pd.context().create_cq(8)?, pd.buffer_pool(1, 8)?);
    let builder = pd.rc_queue_pair(&cq).depth(2);
    let (mut busy, mut idle) = (builder.build()?, builder.build()?);
    let busy_id = busy.id();
    busy.post_recv(pool.take()?, 1)?;

    // It now looks idle, and a reset would drop the receive that the other holds.
    mem::swap(&mut busy.recv, &mut idle.recv);
    if has(&pd, Features::RESET) {
        assert_error(busy.reset(), ErrorKind::InvalidArgument, &["different queue pairs"]);
    }
    let QueuePair { send, recv } = idle;
    drop((busy, send));
    assert!(cq.wait(QUIET)?.next().is_none(), "the receive queue keeps its queue pair open");

    drop(recv);
    assert_eq!(next_completion(&mut cq).queue_pair(), busy_id);
    assert_all_back(&mut pool);
    Ok(())
}

/// On siw the memory comes back before the doorbell that tells the driver of it.
fn batch_that_outlasts_an_abort(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let remote = Guarded::holding(b.pd(), HELD)?;
    let (handle, mut pool) = (a.qp.handle(), a.pd().buffer_pool(2, HELD.len())?);
    let mut batch = a.qp.batch();
    for tag in 0..2 {
        batch.post_read(pool.take()?, remote.target(), tag)?;
    }
    handle.abort()?;

    let mut held = Vec::new();
    let mut hold = |completion: rdma_verbs::Completion| -> Result<()> {
        let mut buffer = completion.into_buffer().expect("a buffer was posted");
        buffer.clear();
        buffer.resize(HELD.len(), FILLER)?;
        held.push(buffer);
        Ok(())
    };
    let early: Vec<_> = a.cq.wait(QUIET)?.collect();
    let left = 2 - early.len();
    early.into_iter().try_for_each(&mut hold)?;
    batch.submit();
    take_completions(&mut a.cq, left).into_iter().try_for_each(&mut hold)?;

    drop((a.qp, handle));
    assert!(a.cq.wait(QUIET)?.next().is_none());
    assert!(held.iter().all(|buffer| buffer[..] == [FILLER; HELD.len()]));
    drop(held);
    assert_all_back(&mut pool);
    Ok(())
}

/// A slot must not be filled again after a failure, as siw may yet report the one that was in it.
fn explaining_does_not_hide_a_later_failure(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    a.qp.explain(Failure::new(Status::GENERAL, 0));
    let target = Guarded::blank(b.pd(), HELD.len())?;
    assert_denied(&mut a, Op::Write(with_bad_key(target.target())?))?;
    assert_eq!(a.recv(2, &[]), Err(PostError::WrongState { state: QpState::ERR }));
    Ok(())
}

/// It ends at 4 when it is first asked, and far beyond the memory afterwards.
struct Fickle(Cell<bool>);

impl RangeBounds<usize> for Fickle {
    fn start_bound(&self) -> Bound<&usize> {
        Bound::Unbounded
    }

    fn end_bound(&self) -> Bound<&usize> {
        Bound::Excluded(if self.0.replace(true) { &usize::MAX } else { &4 })
    }
}

fn range_that_changes_its_mind(device: &Device) -> Result<()> {
    let mut frozen = device.open()?.alloc_pd()?.frozen(HELD, Access::empty())?;
    assert_eq!(frozen.slice(Fickle(Cell::new(false)))?.len(), 4);
    frozen.select(Fickle(Cell::new(false)))?;
    assert_eq!(frozen.len(), 4);
    Ok(())
}

struct Panics;

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        panic!("the waker panics, as the case wants");
    }
}

fn waker_that_panics_loses_no_buffer(device: &Device) -> Result<()> {
    let (mut a, _b) = Safe::pair(device)?;
    let mut pool = a.pd().buffer_pool(1, 8)?;
    a.qp.post_recv(pool.take()?, 1)?;
    let waker = Waker::from(Arc::new(Panics));
    assert!(pool.poll_take(&mut task::Context::from_waker(&waker)).is_pending());

    a.qp.abort()?;
    assert!(catch_unwind(AssertUnwindSafe(|| drop(next_completion(&mut a.cq)))).is_err());
    assert!(a.cq.poll().next().is_none());
    assert_all_back(&mut pool);
    Ok(())
}
