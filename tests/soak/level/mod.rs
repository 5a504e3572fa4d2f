//! An end's queues at either level, so that the walk is written once for both.

mod raw;
mod safe;

use crate::memory::Memory;
use crate::plan::Plan;
use crate::script::{Op, Request, Shape, Span};
use rdma_verbs::service::{Rc, Uc, Ud};
use rdma_verbs::{
    Buffer, Destination, Opcode, ProtectionDomain, QpType, QueuePairHandle, RemoteKey,
    RemoteRegion, Status,
};
use rdma_verbs_tests::Result;
use std::os::fd::BorrowedFd;

/// What the peer has offered for this round.
#[derive(Default)]
pub struct Peer {
    /// Its noise, its target, and its window on that.
    pub memory: Option<[RemoteRegion; 3]>,
    /// For datagrams, each strand's counterpart and then the peer's group.
    pub destinations: Vec<Destination>,
}

impl Peer {
    pub fn window(&self) -> RemoteKey {
        self.memory.expect("it comes before the round")[2].start().key
    }

    /// The peer's bytes that a request names.
    #[inline(always)]
    pub fn range(&self, request: &Request) -> Result<RemoteRegion> {
        let [noise, target, window] = self.memory.as_ref().expect("it comes before the round");
        let (region, length) = match request.op {
            Op::Read => (noise, request.payload.length),
            Op::FetchAdd | Op::CompareSwap | Op::AtomicWrite => (target, 8),
            _ if request.is_through_window => (window, request.payload.length),
            _ => (target, request.payload.length),
        };
        Ok(region.slice(request.remote as u64..(request.remote + length) as u64)?)
    }

    pub fn destination(&self, strand: usize, request: &Request) -> &Destination {
        let group = self.destinations.len() - 1;
        &self.destinations[if request.op == Op::Multicast { group } else { strand }]
    }
}

/// A completion.
pub struct Done {
    pub id: u64,
    pub strand: Option<usize>,
    pub outcome: Result<Success, Status>,
    /// The buffer that came back, if one was posted.
    pub buffer: Option<Buffer>,
}

#[derive(Clone, Copy, Debug)]
pub struct Success {
    pub opcode: Opcode,
    pub length: usize,
    pub imm: Option<u32>,
    pub invalidated: Option<RemoteKey>,
}

/// Requests for one doorbell. Their ids count up from `first_id`.
pub struct Post<'a> {
    pub strand: usize,
    pub first_id: u64,
    pub requests: &'a [Request],
    pub peer: &'a Peer,
}

/// Queue pairs, with one completion queue and perhaps a shared receive queue.
pub trait Level {
    fn handle(&self, strand: usize) -> &QueuePairHandle;

    fn post(&mut self, post: Post<'_>, memory: &mut Memory) -> Result<()>;

    /// Posts to a strand's receive queue, or to the shared one.
    fn post_recv(
        &mut self,
        queue: usize,
        id: u64,
        sink: (Span, Shape),
        memory: &Memory,
    ) -> Result<()>;

    fn poll(&mut self, into: &mut Vec<Done>);

    /// Arms the completion queue, and gives what to sleep on. Completions that were there already
    /// go to `into`.
    fn arm(&mut self, into: &mut Vec<Done>) -> Result<BorrowedFd<'_>>;

    fn resize_cq(&mut self, capacity: u32) -> Result<()>;

    /// Says whether this level can, and has such a queue.
    fn resize_srq(&mut self, depth: u32) -> Result<bool>;

    /// Says whether it has such a queue.
    fn set_srq_limit(&mut self, limit: u32) -> Result<bool>;

    /// Takes the queue pairs, which have nothing outstanding, back to where they can connect.
    fn reset(&mut self) -> Result<()>;

    /// Closes all but the completion queue.
    fn close(&mut self);

    /// Checks that all memory is back, once every completion has been dropped.
    fn check_idle(&mut self) -> Result<()>;
}

pub fn open(pd: &ProtectionDomain, plan: &Plan, side: usize) -> Result<Box<dyn Level>> {
    Ok(match plan.service {
        _ if plan.ends[side].is_raw => Box::new(raw::Raw::new(pd, plan, side)?),
        QpType::UC => Box::new(safe::Safe::<Uc>::new(pd, plan, side)?),
        QpType::UD => Box::new(safe::Safe::<Ud>::new(pd, plan, side)?),
        _ => Box::new(safe::Safe::<Rc>::new(pd, plan, side)?),
    })
}
