//! rxe's queue pairs, and the care that its state changes need.
#![allow(unsafe_code)]

use super::control::map_ring;
use super::send::mark_unstarted;
use super::{Groups, RecvQueue, Rxe, SendQueue};
use crate::contract::{
    self, Access, Error, Gid, NewQueuePair, QpAttributes, QpRequest, QpState, QueueLimits, Result,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::ring::Ring;
use crate::uverbs;
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::rxe::CreateQpResp;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

pub(super) fn create(
    pd: &uverbs::ProtectionDomain,
    request: &QpRequest<'_>,
) -> Result<NewQueuePair> {
    let (qp, CreateQpResp { rq_mi, sq_mi }) = uverbs::QueuePair::new::<Rxe, _>(pd, request)?;
    let map = |place| map_ring("create_qp", pd.file(), place);
    let qkey = Arc::default();
    let ring = map(sq_mi)?;
    let send_ring = ring.share().expect("it is mapped");
    let send = SendQueue::new(ring, qp.doorbell(), Arc::clone(&qkey));
    let recv = request.srq.is_none().then(|| map(rq_mi).map(RecvQueue::new)).transpose()?;

    let accepted = qp.limits();
    Ok(NewQueuePair {
        number: qp.number(),
        // Depths come from the rings, as Linux 6.1 replies with them before they are rounded up.
        limits: QueueLimits {
            send_depth: send.depth(),
            recv_depth: recv.as_ref().map_or(0, RecvQueue::depth),
            send_pieces: accepted.send_pieces.min(send.max_pieces()),
            recv_pieces: accepted.recv_pieces.min(recv.as_ref().map_or(0, RecvQueue::max_pieces)),
            inline_bytes: accepted.inline_bytes.min(send.max_inline()),
        },
        control: Box::new(QueuePair {
            qp,
            context: Arc::clone(pd.context()),
            qkey,
            send_ring,
            groups: Groups::default(),
        }),
        send: AnySendRing::Rxe(send),
        recv: recv.map(AnyRecvRing::Rxe),
    })
}

struct QueuePair {
    qp: uverbs::QueuePair,
    context: Arc<uverbs::Context>,
    /// The send queue's copy.
    qkey: Arc<AtomicU32>,
    send_ring: Ring,
    groups: Groups,
}

impl QueuePair {
    /// The driver ends a drain when the oldest slot is not started, and looks at that even in an
    /// empty ring. There it finds the last lap's request (`req_check_sq_drain_done`).
    fn let_drain_end(&self) -> Result<()> {
        let ring = &self.send_ring;
        let next = ring.producer().load(Ordering::Acquire) & ring.capacity();
        // SAFETY: whatever is posted there comes after the move to SQD, and so is held back.
        unsafe { mark_unstarted(ring.slot(next as usize)) };
        self.qp.doorbell().ring().map_err(doorbell_error)
    }
}

fn doorbell_error(errno: i32) -> Error {
    Error::os("modify_qp", Errno::from_raw_os_error(errno))
}

/// The rights to set with `change`.
///
/// The driver notes each flush in the table that it keeps for a peer's reads, and does not check
/// that there is one. So a queue pair that serves no reads must not grant flushes.
fn safe_access(
    change: &QpAttributes,
    query: impl FnOnce() -> Result<QpAttributes>,
) -> Result<Option<Access>> {
    let grants_flush = change.access.is_some_and(|access| access.intersects(Access::FLUSH_ALL));
    // INIT takes no packets, and the depth comes with the move out of it.
    if change.state == Some(QpState::INIT) || !grants_flush && change.responder_depth != Some(0) {
        return Ok(change.access);
    }
    let now = query()?;
    let serves_none = change.responder_depth.or(now.responder_depth) == Some(0);

    if !serves_none || change.state.or(now.state) == Some(QpState::INIT) {
        return Ok(change.access);
    }
    Ok(change.access.or(now.access).map(|access| access - Access::FLUSH_ALL))
}

/// Makes a change by way of the driver's plain verbs and its doorbell.
pub(crate) fn modify_with_care(
    change: &QpAttributes,
    query: impl FnOnce() -> Result<QpAttributes>,
    modify: impl Fn(&QpAttributes) -> Result<()>,
    ring: impl FnOnce() -> Result<(), i32>,
) -> Result<()> {
    modify(&QpAttributes { access: safe_access(change, query)?, ..change.clone() })?;
    match change.state {
        // On Linux 6.12 a reset with sends still queued leaves the driver's cursor behind the
        // ring's consumer, and the dropped slots go out after the next connect. A second
        // reset, of the ring that is now empty, brings the cursor level.
        Some(QpState::RESET) => modify(change),
        // After a drain, the driver does not look for the requests that it held back.
        Some(QpState::RTS) if change.send_psn.is_none() => ring().map_err(doorbell_error),
        _ => Ok(()),
    }
}

impl contract::QueuePair for QueuePair {
    fn modify(&self, change: &QpAttributes) -> Result<()> {
        let qp = &self.qp;
        modify_with_care(change, || qp.query(), |to| qp.modify(to), || qp.doorbell().ring())?;
        if change.state == Some(QpState::SQD) {
            self.let_drain_end()?;
        }
        if let Some(qkey) = change.qkey {
            self.qkey.store(qkey, Ordering::Relaxed);
        }
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        self.qp.query()
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.qp.destroy()
    }

    fn set_membership(&self, group: Gid, lid: u16, is_member: bool) -> Result<()> {
        let apply =
            || if is_member { self.qp.attach(group, lid) } else { self.qp.detach(group, lid) };
        self.groups.set(group, is_member, || self.context.query_gids(1), apply)
    }
}
