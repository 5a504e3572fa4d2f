//! The control ends of queue pairs and shared receive queues.

use super::context::Home;
use super::cq::CompletionQueue;
use super::domain::route_of;
use super::port::LIMITS;
use super::protocol::QpPlan;
use super::rings::{RecvQueue, SendQueue};
use crate::contract::{
    self, Error, ErrorKind, NewQueuePair, NewSharedRecvQueue, QpAttributes, QpRequest, QpType,
    Result, SrqRequest, downcast,
};
use crate::queues::AnyRecvRing;
use crate::soft::{Object, Subject, Ticket, check_srq_depth};
use std::sync::Arc;

pub(super) struct QueuePair {
    home: Arc<Home>,
    number: u32,
    subject: Subject,
    _ticket: Ticket,
}

impl QueuePair {
    pub(super) fn create(
        home: &Arc<Home>,
        domain: u32,
        request: &QpRequest<'_>,
    ) -> Result<NewQueuePair> {
        const VERB: &str = "create_qp";
        let (port, limits) = (home.enter(VERB)?, request.limits);
        let _ticket = port.quota.take(VERB, Object::QueuePair)?;
        let cq = |cq| downcast::<CompletionQueue>(VERB, cq).map(|cq| cq.id);
        let (send_cq, recv_cq) = (cq(request.send_cq)?, cq(request.recv_cq)?);
        let srq = request.srq.map(|srq| downcast::<SharedRecvQueue>(VERB, srq)).transpose()?;
        let (driver, subject) = (&port.driver, Subject::QueuePair(request.token));
        let mut port_mtu = LIMITS.mtu;
        if request.qp_type == QpType::UD {
            driver.socket.report_ip_fields().map_err(|cause| Error::os(VERB, cause))?;
            port_mtu = home.device.mtu(VERB)?;
        }
        let engine = &mut driver.lock().engine;
        let own = || engine.create_receives(domain, (limits.recv_depth, limits.recv_pieces), None);
        let receives = srq.map_or_else(own, |srq| Ok(srq.id));
        let receives = receives.map_err(|cause| Error::os(VERB, cause))?;
        let (service, notify) = (request.qp_type, home.notifier(subject));
        let plan = QpPlan { service, domain, limits, send_cq, recv_cq, receives, port_mtu, notify };
        let number = engine.create_qp(plan).map_err(|cause| {
            if srq.is_none() {
                engine.destroy_receives(receives);
            }
            Error::os(VERB, cause)
        })?;
        Ok(NewQueuePair {
            control: Box::new(Self { home: home.clone(), number, subject, _ticket }),
            number,
            limits,
            send: SendQueue::boxed(driver.clone(), number, limits),
            recv: srq.is_none().then(|| {
                RecvQueue::boxed(driver.clone(), receives, Some(number), limits.recv_pieces)
            }),
        })
    }
}

impl contract::QueuePair for QueuePair {
    fn modify(&self, change: &QpAttributes) -> Result<()> {
        const VERB: &str = "modify_qp";
        let port = self.home.enter(VERB)?;
        change.path.map(|path| route_of(VERB, &self.home, &path)).transpose()?;
        let is_done = port.driver.act(|state| state.engine.modify_qp(self.number, change));
        let failed = || Error::new(ErrorKind::InvalidState, VERB, "the queue pair has failed");
        is_done.then_some(()).ok_or_else(failed)
    }

    fn query(&self) -> Result<QpAttributes> {
        Ok(self.home.enter("query_qp")?.driver.lock().engine.query_qp(self.number))
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.home.enter("destroy_qp").map(drop)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if let Ok(port) = self.home.enter("destroy_qp") {
            port.driver.act(|state| state.engine.destroy_qp(self.number));
            self.home.events.forget(self.subject);
        }
    }
}

pub(super) struct SharedRecvQueue {
    home: Arc<Home>,
    id: u32,
    subject: Subject,
    _ticket: Ticket,
}

impl SharedRecvQueue {
    pub(super) fn create(
        home: &Arc<Home>,
        domain: u32,
        request: &SrqRequest,
    ) -> Result<NewSharedRecvQueue> {
        const VERB: &str = "create_srq";
        let SrqRequest { depth, pieces, token } = *request;
        let (port, subject) = (home.enter(VERB)?, Subject::SharedRecvQueue(token));
        let _ticket = port.quota.take(VERB, Object::SharedRecvQueue)?;
        let notify = Some(home.notifier(subject));
        let id = port.driver.lock().engine.create_receives(domain, (depth, pieces), notify);
        let id = id.map_err(|cause| Error::os(VERB, cause))?;
        Ok(NewSharedRecvQueue {
            control: Box::new(Self { home: home.clone(), id, subject, _ticket }),
            depth,
            pieces,
            ring: RecvQueue::boxed(port.driver.clone(), id, None, pieces),
        })
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, limit: u32) -> Result<()> {
        self.home.enter("modify_srq")?.driver.lock().engine.receives(self.id).limit = limit;
        Ok(())
    }

    fn limit(&self) -> Result<u32> {
        Ok(self.home.enter("query_srq")?.driver.lock().engine.receives(self.id).limit)
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.home.enter("destroy_srq").map(drop)
    }

    fn resize(&self, _: &mut AnyRecvRing, depth: u32) -> Result<u32> {
        let mut state = self.home.enter("modify_srq")?.driver.lock();
        let receives = state.engine.receives(self.id);
        check_srq_depth(depth, receives.posted(), &LIMITS)?;
        receives.resize(depth).map_err(|cause| Error::os("modify_srq", cause))?;
        Ok(depth)
    }
}

impl Drop for SharedRecvQueue {
    fn drop(&mut self) {
        if let Ok(port) = self.home.enter("destroy_srq") {
            port.driver.lock().engine.destroy_receives(self.id);
            self.home.events.forget(self.subject);
        }
    }
}
