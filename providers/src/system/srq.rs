//! Shared receive queues.

use super::domain::ProtectionDomain;
use super::object::{Object, context_word};
use super::{Driver, Library, RecvQueue};
use crate::contract::{self, Native, NewSharedRecvQueue, Result, SrqRequest};
use crate::queues::AnyRecvRing;
use crate::{rxe, siw};
use rdma_verbs_sys::libibverbs as abi;
use std::ptr::NonNull;

pub(super) struct SharedRecvQueue {
    pub(super) object: Object<abi::Srq>,
    token: u64,
    pieces: u32,
}

pub(super) fn create(pd: &ProtectionDomain, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
    const VERB: &str = "create_srq";
    let (session, &SrqRequest { depth, pieces, token }) = (&pd.object.session, request);
    let attr = abi::SrqAttr { max_wr: depth, max_sge: pieces, srq_limit: 0 };
    let mut attributes = abi::SrqInitAttr { srq_context: context_word(VERB, token)?, attr };
    // SAFETY: the two functions are a pair.
    let object = unsafe {
        let create = |ibv: &Library| (ibv.ibv_create_srq)(pd.object.pointer, &raw mut attributes);
        Object::new(session, VERB, create, session.library.ibv_destroy_srq)
    }?;
    let depth = session.driver.depth(attributes.attr.max_wr.max(depth));
    let control = SharedRecvQueue { object, token, pieces };
    let ring = control.ring(depth)?;
    Ok(NewSharedRecvQueue { control: Box::new(control), depth, pieces, ring })
}

impl SharedRecvQueue {
    fn ring(&self, depth: u32) -> Result<AnyRecvRing> {
        RecvQueue::shared(&self.object.session, self.object.pointer, depth, self.pieces)
            .map(AnyRecvRing::System)
    }

    fn modify(&self, mut change: abi::SrqAttr, mask: u32) -> Result<()> {
        // SAFETY: the queue lives.
        self.object.session.call("modify_srq", |ibv| unsafe {
            (ibv.ibv_modify_srq)(self.object.pointer, &raw mut change, mask)
        })
    }

    /// Whether siw's limits must be tracked here. It fails in a child, before any lock is taken.
    fn is_siws(&self, verb: &'static str) -> Result<bool> {
        self.object.session.enter(verb).map(|_| self.object.session.driver == Driver::Siw)
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, srq_limit: u32) -> Result<()> {
        let set =
            || self.modify(abi::SrqAttr { srq_limit, ..Default::default() }, abi::IBV_SRQ_LIMIT);
        if self.is_siws("modify_srq")? {
            siw::track_limit(self.token, srq_limit, set)
        } else {
            set()
        }
    }

    fn limit(&self) -> Result<u32> {
        const VERB: &str = "query_srq";
        if self.is_siws(VERB)? {
            return Ok(siw::tracked_limit(self.token));
        }
        let mut reply = abi::SrqAttr::default();
        // SAFETY: the queue lives.
        let query =
            |ibv: &Library| unsafe { (ibv.ibv_query_srq)(self.object.pointer, &raw mut reply) };
        self.object.session.call(VERB, query).map(|()| reply.srq_limit)
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        self.object.destroy("destroy_srq").inspect(|()| siw::forget_limit(self.token))
    }

    fn resize(&self, ring: &mut AnyRecvRing, max_wr: u32) -> Result<u32> {
        let depth = self.object.session.driver.depth(max_wr);
        let successor = self.ring(depth)?;
        self.modify(abi::SrqAttr { max_wr, ..Default::default() }, abi::IBV_SRQ_MAX_WR)
            .map_err(|error| rxe::explain_srq_resize(error, max_wr))?;
        *ring = successor;
        Ok(depth)
    }

    fn native(&self) -> Native {
        NonNull::new(self.object.pointer.cast())
    }
}
