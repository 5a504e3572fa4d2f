#![allow(unsafe_code)]

use super::ledger::Retirement;
use super::slots::{Connection, Cursor};
use crate::{
    CompletionQueueHandle, ConnectOptions, ProtectionDomain, QueueLimits, QueuePair, RecvQueue,
    Result, SendQueue, raw,
};

/// The settings of a new [`QueuePair`]. It can build many.
///
/// ```no_run
/// # fn run(pd: rdma_verbs::ProtectionDomain, cq: rdma_verbs::CompletionQueue) -> rdma_verbs::Result<()> {
/// let qp = pd.rc_queue_pair(&cq).send_depth(16).recv_depth(128).inline_bytes(64).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "call `build`"]
pub struct QueuePairBuilder {
    pd: ProtectionDomain,
    send_cq: CompletionQueueHandle,
    recv_cq: CompletionQueueHandle,
    limits: QueueLimits,
    options: ConnectOptions,
}

impl QueuePairBuilder {
    pub(crate) fn new(pd: ProtectionDomain, cq: CompletionQueueHandle) -> Self {
        Self {
            pd,
            send_cq: cq.clone(),
            recv_cq: cq,
            limits: QueueLimits::default(),
            options: ConnectOptions::default(),
        }
    }

    /// Sets both depths.
    pub fn depth(self, depth: u32) -> Self {
        self.send_depth(depth).recv_depth(depth)
    }

    /// The send requests that may be outstanding at once. Default: 64.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.limits.send_depth = depth;
        self
    }

    /// The receives that may be outstanding at once. Default: 64.
    pub fn recv_depth(mut self, depth: u32) -> Self {
        self.limits.recv_depth = depth;
        self
    }

    /// The longest scatter list of a send request. Default: 2.
    pub fn send_pieces(mut self, pieces: u32) -> Self {
        self.limits.send_pieces = pieces;
        self
    }

    /// The longest scatter list of a receive. Default: 2.
    pub fn recv_pieces(mut self, pieces: u32) -> Self {
        self.limits.recv_pieces = pieces;
        self
    }

    /// The most [`Inline`](crate::Inline) bytes in a request. Default: 32.
    pub fn inline_bytes(mut self, bytes: u32) -> Self {
        self.limits.inline_bytes = bytes;
        self
    }

    /// Makes receives complete on a queue of their own.
    pub fn recv_cq(mut self, cq: &CompletionQueueHandle) -> Self {
        self.recv_cq = cq.clone();
        self
    }

    /// The port, the path and the timers.
    pub fn options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    /// Makes the queue pair, ready for receives and for [`connect`](crate::QueuePairHandle::connect).
    ///
    /// Its limits are exactly those asked for, so a program meets the same ones on every device.
    pub fn build(&self) -> Result<QueuePair> {
        let Self { pd, send_cq, recv_cq, limits, options } = self;
        let raw = raw::QueuePair::create(pd, [&send_cq.raw, &recv_cq.raw], *limits, false)?;
        let send_room = send_cq.ledger.reserve("send_depth", limits.send_depth)?;
        let recv_room = recv_cq.ledger.reserve("recv_depth", limits.recv_depth)?;
        let connection = Connection::new(&raw);
        let send_slots = Cursor::new(raw.id(), connection.clone(), send_room);
        let recv_slots = Cursor::new(raw.id(), connection, recv_room);
        // SAFETY: the handle drops these only after the device has destroyed the queue pair.
        raw.hold_in_flight(unsafe {
            [
                Retirement::new(send_slots.table(), send_cq.ledger.clone()),
                Retirement::new(recv_slots.table(), recv_cq.ledger.clone()),
            ]
        });
        raw.init(options)?;
        Ok(QueuePair {
            send: SendQueue::new(raw.send, send_slots),
            recv: RecvQueue::new(raw.recv, recv_slots),
        })
    }
}
