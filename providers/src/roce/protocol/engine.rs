//! Everything that one port has, and the verbs that make and change it.
#![allow(unsafe_code)]

use super::completions::{Completions, CqPlan};
use super::memory::Keys;
use super::outbox::{Link, Outbox, Route};
use super::queue_pair::{Qp, QpPlan};
use super::receives::Receives;
use super::traffic::{Agenda, Mad};
use super::wire::MASK_24;
use super::{Nanos, Notify};
use crate::contract::{
    Access, GlobalRoute, LocalKey, QpAttributes, QpState, RemoteKey, SendHeader, Sge, Status,
    WorkCompletion,
};
use fnv::FnvHashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;

/// The lower queue pair numbers are for management, and the highest stands for a group.
const FIRST_QP: u32 = 16;

/// What queue pairs share.
pub(super) struct Resources {
    pub(super) now: Nanos,
    pub(super) keys: Keys,
    pub(super) outbox: Outbox,
    pub(super) routes: Slab<Route>,
    cqs: Slab<Completions>,
    receives: Slab<Receives>,
    /// The size of a socket's receive buffer.
    pub(super) buffer: usize,
    /// How many packets have been served that the program hears nothing of.
    pub(super) one_sided: u64,
}

impl Resources {
    #[inline]
    pub(super) fn cq(&mut self, id: u32) -> &mut Completions {
        &mut self.cqs[id as usize]
    }

    #[inline]
    pub(super) fn receives(&mut self, id: u32) -> &mut Receives {
        &mut self.receives[id as usize]
    }
}

/// The transport of one address.
///
/// Objects go by numbers, and each must outlive those that name it. As in the provider contract, the
/// caller checks states and limits. What a call sends may wait for the next [`Self::transmit`].
pub struct Engine {
    pub(super) qps: FnvHashMap<u32, Box<Qp>>,
    pub(super) resources: Resources,
    pub(super) agenda: Agenda,
    /// What has come for queue pair 1, if anyone listens there.
    pub(super) mads: Option<VecDeque<(IpAddr, Mad)>>,
    random: fn() -> u64,
}

impl From<GlobalRoute> for Route {
    fn from(route: GlobalRoute) -> Self {
        let GlobalRoute { dest_gid, traffic_class, hop_limit, .. } = route;
        Self { peer: dest_gid.to_ip(), traffic_class, hop_limit }
    }
}

impl Engine {
    /// `buffer` is the bytes that a receiver holds, and `random` draws keys and queue pair numbers.
    pub fn new(
        address: IpAddr,
        link: Box<dyn Link>,
        buffer: usize,
        random: fn() -> u64,
    ) -> io::Result<Self> {
        let (keys, outbox) = (Keys::new(random)?, Outbox::new(address, link)?);
        let (routes, cqs, receives, qps, agenda) = Default::default();
        let resources =
            Resources { now: 0, keys, outbox, routes, cqs, receives, buffer, one_sided: 0 };
        Ok(Self { qps, resources, agenda, mads: None, random })
    }

    /// Registers the memory at an address, of a length.
    ///
    /// # Safety
    ///
    /// While it is registered, the range may be read, and written if `access` allows that.
    pub unsafe fn register(
        &mut self,
        domain: u32,
        range: (u64, u64),
        access: Access,
    ) -> (LocalKey, RemoteKey) {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.resources.keys.register(domain, range, access) }
    }

    pub(crate) fn keys(&mut self) -> &mut Keys {
        &mut self.resources.keys
    }

    /// Makes a completion queue.
    pub fn create_cq(&mut self, plan: CqPlan) -> io::Result<u32> {
        Ok(self.resources.cqs.insert(Completions::new(plan)?) as u32)
    }

    /// Takes the oldest completion.
    pub fn poll(&mut self, cq: u32) -> Option<WorkCompletion> {
        self.cq(cq).pop()
    }

    #[inline]
    pub(crate) fn cq(&mut self, id: u32) -> &mut Completions {
        self.resources.cq(id)
    }

    pub(crate) fn destroy_cq(&mut self, id: u32) {
        self.resources.cqs.remove(id as usize);
    }

    /// Makes a receive queue. A shared one has events.
    pub fn create_receives(
        &mut self,
        domain: u32,
        (depth, pieces): (u32, u32),
        shared: Option<Notify>,
    ) -> io::Result<u32> {
        let receives = Receives::new(domain, depth, pieces, shared)?;
        Ok(self.resources.receives.insert(receives) as u32)
    }

    #[inline]
    pub(crate) fn receives(&mut self, id: u32) -> &mut Receives {
        self.resources.receives(id)
    }

    pub(crate) fn destroy_receives(&mut self, id: u32) {
        self.resources.receives.remove(id as usize);
    }

    /// Makes the handle that datagrams name a route by.
    pub fn create_route(&mut self, route: Route) -> u32 {
        self.resources.routes.insert(route) as u32
    }

    pub(crate) fn destroy_route(&mut self, id: u32) {
        self.resources.routes.remove(id as usize);
    }

    /// Makes a queue pair, and gives its number.
    pub fn create_qp(&mut self, plan: QpPlan) -> io::Result<u32> {
        let number = loop {
            let number = (self.random)() as u32 & MASK_24;
            if (FIRST_QP..MASK_24).contains(&number) && !self.qps.contains_key(&number) {
                break number;
            }
        };
        self.qps.insert(number, Box::new(Qp::new(number, plan, &mut self.resources)?));
        self.agenda.reserve(self.qps.len());
        Ok(number)
    }

    /// Sets attributes. It fails if the queue pair has, unless the change is to RESET or ERR.
    pub fn modify_qp(&mut self, number: u32, change: &QpAttributes) -> bool {
        let Some(qp) = self.qps.get_mut(&number) else { return false };
        // What was posted before the change goes as if it had never been held back.
        qp.transmit(&mut self.resources);
        self.agenda.enlist(qp);
        qp.modify(change, &mut self.resources)
    }

    pub(crate) fn query_qp(&self, number: u32) -> QpAttributes {
        self.qps[&number].query()
    }

    /// Takes the queue pair's own receive queue with it.
    pub(crate) fn destroy_qp(&mut self, number: u32) {
        let Some(mut qp) = self.qps.remove(&number) else { return };
        qp.transmit(&mut self.resources);
        qp.reset(&mut self.resources);
        self.agenda.forget(&qp);
        self.resources.keys.free_windows_of(number);
        if !self.receives(qp.terms.receives).is_shared() {
            self.destroy_receives(qp.terms.receives);
        }
    }

    /// Whether one more send request fits.
    #[inline]
    pub fn has_room(&self, number: u32, count: usize) -> bool {
        self.qps.get(&number).is_some_and(|qp| qp.requester.has_room(count))
    }

    /// Queues a send request, which starts after [`Self::submit`].
    ///
    /// # Safety
    ///
    /// The queue has room, the request keeps to its limits, and `length` is the sum of the pieces.
    /// An inline request has at most one piece, which is readable.
    #[inline]
    pub unsafe fn stage(&mut self, number: u32, header: SendHeader, length: u32, pieces: &[Sge]) {
        let Some(qp) = self.qps.get_mut(&number) else { return };
        // SAFETY: the caller's contract is passed on.
        unsafe { qp.requester.stage(header, length, pieces) };
    }

    /// Queues a receive, which can be used after [`Self::submit_receives`].
    #[inline]
    pub fn stage_receive(&mut self, queue: u32, id: u64, length: u32, pieces: &[Sge]) {
        self.receives(queue).stage(id, length, pieces);
    }

    /// Offers the staged receives. `owner` is the queue pair whose own queue it is.
    #[inline]
    pub fn submit_receives(&mut self, queue: u32, owner: Option<u32>) {
        self.receives(queue).submit();
        let owner = owner.and_then(|number| self.qps.get_mut(&number));
        if let Some(qp) = owner.filter(|qp| qp.state == QpState::ERR) {
            qp.fail(Status::FLUSHED, &mut self.resources);
        }
    }
}
