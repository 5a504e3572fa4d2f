//! Queue pairs.

use super::cq::CompletionQueue;
use super::domain::ProtectionDomain;
use super::object::{Object, Session, context_word, errno_of, function};
use super::send::PostSend;
use super::srq::SharedRecvQueue;
use super::{Driver, Library, RecvQueue, SendQueue};
use crate::contract::{
    self, Gid, Native, NewQueuePair, QpAttributes, QpRequest, QpState, QueueLimits, Result,
    downcast,
};
use crate::queues::{AnyRecvRing, AnySendRing};
use crate::{c_attributes, rxe, siw};
use rdma_verbs_sys::libibverbs as abi;
use std::ptr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

const VERB: &str = "create_qp";

pub(super) fn create(pd: &ProtectionDomain, request: &QpRequest<'_>) -> Result<NewQueuePair> {
    let session = &pd.object.session;
    let cq = |cq: &dyn contract::CompletionQueue| {
        downcast::<CompletionQueue>(VERB, cq).map(|cq| cq.object.pointer)
    };
    let srq = request.srq.map(|srq| downcast::<SharedRecvQueue>(VERB, srq)).transpose()?;
    let own = |limit: u32| if srq.is_some() { 0 } else { limit };
    // Not every driver makes a queue of no entries.
    let asked = abi::QpCap {
        max_send_wr: request.limits.send_depth.max(1),
        max_recv_wr: own(request.limits.recv_depth.max(1)),
        max_send_sge: request.limits.send_pieces,
        max_recv_sge: own(request.limits.recv_pieces),
        max_inline_data: request.limits.inline_bytes,
    };
    let mut attributes = abi::QpInitAttr {
        qp_context: context_word(VERB, request.token)?,
        send_cq: cq(request.send_cq)?,
        recv_cq: cq(request.recv_cq)?,
        srq: srq.map_or(ptr::null_mut(), |srq| srq.object.pointer),
        cap: asked,
        qp_type: request.qp_type.0.into(),
        sq_sig_all: 0,
    };
    // SAFETY: the two functions are a pair, and the caller keeps the queues alive.
    let object = unsafe {
        let create = |ibv: &Library| (ibv.ibv_create_qp)(pd.object.pointer, &raw mut attributes);
        Object::new(session, VERB, create, session.library.ibv_destroy_qp)
    }?;
    let granted = attributes.cap;
    let limits = QueueLimits {
        send_depth: session.driver.depth(granted.max_send_wr.max(asked.max_send_wr)),
        recv_depth: own(session.driver.depth(granted.max_recv_wr.max(asked.max_recv_wr))),
        send_pieces: granted.max_send_sge.max(asked.max_send_sge),
        recv_pieces: own(granted.max_recv_sge.max(asked.max_recv_sge)),
        inline_bytes: granted.max_inline_data.max(asked.max_inline_data),
    };
    let (qp, qkey) = (object.pointer, Arc::default());
    let send = SendQueue::new(pd, qp, &limits, Arc::clone(&qkey))?;
    let recv = srq.is_none().then(|| RecvQueue::of_queue_pair(session, qp, &limits)).transpose()?;
    Ok(NewQueuePair {
        // SAFETY: it was just made.
        number: unsafe { (*qp).qp_num },
        control: Box::new(QueuePair { object, qkey, groups: rxe::Groups::default() }),
        limits,
        send: AnySendRing::System(send),
        recv: recv.map(AnyRecvRing::System),
    })
}

impl Session {
    /// # Safety
    ///
    /// `qp` is a live queue pair of this session.
    unsafe fn modify(&self, qp: *mut abi::QpBase, change: &QpAttributes) -> Result<()> {
        let (mut attributes, mask) = c_attributes::encode(change);
        // SAFETY: the caller vouches for the queue pair.
        self.call("modify_qp", |ibv| unsafe { (ibv.ibv_modify_qp)(qp, &raw mut attributes, mask) })
    }

    /// Moves a queue pair to the error state, and says whether that worked.
    ///
    /// # Safety
    ///
    /// As for [`modify`](Self::modify).
    pub(super) unsafe fn fail(&self, qp: *mut abi::QpBase) -> bool {
        let change = QpAttributes { state: Some(QpState::ERR), ..QpAttributes::default() };
        // SAFETY: the caller's contract is passed on.
        unsafe { self.modify(qp, &change) }.is_ok()
    }
}

struct QueuePair {
    object: Object<abi::QpBase>,
    /// The send queue's copy.
    qkey: Arc<AtomicU32>,
    groups: rxe::Groups,
}

impl QueuePair {
    fn driver(&self) -> Driver {
        self.object.session.driver
    }

    fn set(&self, change: &QpAttributes) -> Result<()> {
        // SAFETY: the queue pair lives.
        unsafe { self.object.session.modify(self.object.pointer, change) }
    }

    fn get(&self) -> Result<QpAttributes> {
        let (mut reply, mut made_with) = Default::default();
        // SAFETY: the queue pair lives.
        self.object.session.call("query_qp", |ibv| unsafe {
            let mask = c_attributes::EVERY_ATTRIBUTE;
            (ibv.ibv_query_qp)(self.object.pointer, &raw mut reply, mask, &raw mut made_with)
        })?;
        let attributes = c_attributes::decode("query_qp", &reply, c_attributes::EVERY_ATTRIBUTE)?;
        Ok(QpAttributes { awaits_drain: Some(reply.sq_draining != 0), ..attributes })
    }

    /// rxe's plug-in has no call for that, but rings even after a request that it has refused.
    fn ring_rxe(&self) -> Result<(), i32> {
        let mut no_sink: abi::SendWr =
            abi::SendWr { opcode: abi::IBV_WR_ATOMIC_FETCH_AND_ADD, ..Default::default() };
        // SAFETY: that is the slot's type, and the request names no memory.
        let code = unsafe {
            let post: PostSend = function("modify_qp", self.object.session.table().post_send)
                .map_err(|error| error.errno())?;
            post(self.object.pointer, &raw mut no_sink, &mut ptr::null_mut())
        };
        if code == libc::EINVAL { Ok(()) } else { Err(errno_of(code)) }
    }
}

impl contract::QueuePair for QueuePair {
    fn modify(&self, change: &QpAttributes) -> Result<()> {
        match self.driver() {
            Driver::Rxe => {
                rxe::modify_with_care(change, || self.get(), |to| self.set(to), || self.ring_rxe())
            }
            Driver::Siw => siw::without_sigpipe(|| self.set(change)),
            Driver::Adapter => self.set(change),
        }?;
        if let Some(qkey) = change.qkey {
            self.qkey.store(qkey, Ordering::Relaxed);
        }
        Ok(())
    }

    fn query(&self) -> Result<QpAttributes> {
        let reply = self.get()?;
        Ok(if self.driver() == Driver::Siw { siw::reported(&reply) } else { reply })
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        let driver = self.driver();
        let mut destroy = || self.object.destroy("destroy_qp");
        if driver == Driver::Siw { siw::without_sigpipe(destroy) } else { destroy() }
    }

    fn set_membership(&self, group: Gid, lid: u16, is_member: bool) -> Result<()> {
        let (session, gid) = (&self.object.session, abi::Gid(group.0));
        let (verb, function) = match is_member {
            true => ("attach_mcast", session.library.ibv_attach_mcast),
            false => ("detach_mcast", session.library.ibv_detach_mcast),
        };
        // SAFETY: the queue pair lives.
        let apply = || session.call(verb, |_| unsafe { function(self.object.pointer, &gid, lid) });
        match self.driver() {
            Driver::Rxe => self.groups.set(group, is_member, || session.query_gids(1), apply),
            _ => apply(),
        }
    }

    fn native(&self) -> Native {
        NonNull::new(self.object.pointer.cast())
    }
}
