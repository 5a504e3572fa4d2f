//! Shared receive queues, and the posting end of any pool.
#![allow(unsafe_code)]

use super::host::Host;
use super::layout::Shape;
use super::lock;
use super::pool::Pool;
use super::qp::{Qp, stuck_sender};
use crate::contract::{
    self, Error, NewSharedRecvQueue, QpState, RecvRing, Result, Sge, SrqRequest,
};
use crate::queues::AnyRecvRing;
use crate::soft::{Object, Subject, Ticket, check_srq_depth};
use std::sync::Arc;

pub(super) struct PoolRing {
    pool: Arc<Pool>,
    /// The queue pair whose own pool it is.
    owner: Option<Arc<Qp>>,
    staged: Vec<u32>,
}

impl PoolRing {
    /// `staged` is empty, with room for as many receives as the pool can ever hold.
    pub(super) fn boxed(pool: Arc<Pool>, owner: Option<Arc<Qp>>, staged: Vec<u32>) -> AnyRecvRing {
        AnyRecvRing::Boxed(Box::new(Self { pool, owner, staged }))
    }
}

impl RecvRing for PoolRing {
    fn has_room(&mut self) -> bool {
        self.pool.book().has_room()
    }

    unsafe fn stage(&mut self, id: u64, _length: u32, pieces: impl Iterator<Item = Sge>) {
        self.staged.push(self.pool.book().write(id, pieces));
    }

    fn submit(&mut self) -> Result<(), i32> {
        let mut book = self.pool.book();
        self.staged.drain(..).for_each(|slot| book.offer(slot));
        drop(book);
        // A flush takes the same lock, so either it sees these receives, or this sees the failure.
        if let Some(qp) = self.owner.as_ref().filter(|qp| qp.block.door().state() == QpState::ERR) {
            qp.recv.seat.announce(true);
        }
        Ok(())
    }
}

pub(super) struct SharedRecvQueue {
    pub(super) pool: Arc<Pool>,
    host: Arc<Host>,
    token: u64,
    _ticket: Ticket,
}

impl SharedRecvQueue {
    pub(super) fn create(
        host: &Arc<Host>,
        domain: u32,
        request: &SrqRequest,
    ) -> Result<NewSharedRecvQueue> {
        const VERB: &str = "create_srq";
        let SrqRequest { depth, pieces, token } = *request;
        host.check_process(VERB)?;
        let _ticket = host.quota.take(VERB, Object::SharedRecvQueue)?;
        // The block is sparse. With room for the deepest queue, resizing moves nothing under a sender.
        let shape = Shape { slots: host.quota.limits.max_srq_wr.next_power_of_two(), pieces };
        let pool = Pool::new(shape, depth, domain, Some(token));
        let pool = Arc::new(pool.map_err(|cause| Error::os(VERB, cause))?);
        let staged = crate::heap::with_capacity(shape.slots as usize);
        let staged = staged.map_err(|cause| Error::os(VERB, cause))?;
        lock(&host.shared_pools).push(pool.clone());
        Ok(NewSharedRecvQueue {
            ring: PoolRing::boxed(pool.clone(), None, staged),
            control: Box::new(Self { pool, host: host.clone(), token, _ticket }),
            depth,
            pieces,
        })
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, limit: u32) -> Result<()> {
        self.host.check_process("modify_srq")?;
        self.pool.block.limit().set(limit);
        Ok(())
    }

    fn limit(&self) -> Result<u32> {
        self.host.check_process("query_srq")?;
        Ok(self.pool.block.limit().get())
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        const VERB: &str = "destroy_srq";
        self.host.check_process(VERB)?;
        self.host.release_stuck();
        let stuck =
            self.host.qps(|qp| qp.recv.pool().is_some_and(|pool| Arc::ptr_eq(pool, &self.pool)));
        if stuck.is_empty() { Ok(()) } else { Err(stuck_sender(VERB)) }
    }

    fn resize(&self, _: &mut AnyRecvRing, depth: u32) -> Result<u32> {
        const VERB: &str = "modify_srq";
        self.host.check_process(VERB)?;
        let mut book = self.pool.book();
        check_srq_depth(depth, book.outstanding(), &self.host.quota.limits)?;
        book.set_depth(depth).map_err(|cause| Error::os(VERB, cause))?;
        Ok(depth)
    }
}

impl Drop for SharedRecvQueue {
    fn drop(&mut self) {
        if self.host.check_process("destroy_srq").is_ok() {
            lock(&self.host.shared_pools).retain(|pool| !Arc::ptr_eq(pool, &self.pool));
            self.host.events.forget(Subject::SharedRecvQueue(self.token));
        }
    }
}
