#![allow(unsafe_code)]

use super::ledger::Retirement;
use super::service::{Rc, Service};
use super::slots::{Connection, Cursor, Extra, Owner};
use crate::control::InFlight;
use crate::limits::invalid;
use crate::{
    CompletionQueueHandle, ConnectOptions, ProtectionDomain, QpType, QueueLimits, QueuePair,
    RecvQueue, Result, SendQueue, SharedRecvQueueHandle, raw,
};
use std::sync::Arc;

/// The settings of a new [`QueuePair`]. It can build many.
///
/// ```no_run
/// # fn run(pd: rdma_verbs::ProtectionDomain, cq: rdma_verbs::CompletionQueue) -> rdma_verbs::Result<()> {
/// let qp = pd.rc_queue_pair(&cq).send_depth(16).recv_depth(128).inline_bytes(64).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "call `build`"]
pub struct QueuePairBuilder<T = Rc> {
    pd: ProtectionDomain,
    send_cq: CompletionQueueHandle,
    recv_cq: CompletionQueueHandle,
    limits: QueueLimits,
    options: ConnectOptions,
    srq: Option<SharedRecvQueueHandle<T>>,
}

impl<T: Service> QueuePairBuilder<T> {
    pub(crate) fn new(pd: ProtectionDomain, cq: CompletionQueueHandle) -> Self {
        Self {
            pd,
            send_cq: cq.clone(),
            recv_cq: cq,
            limits: QueueLimits::default(),
            options: ConnectOptions::default(),
            srq: None,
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

    /// Makes it take its receives from `srq`, so that they complete where that queue's do.
    pub fn shared_recv_queue(mut self, srq: &SharedRecvQueueHandle<T>) -> Self {
        self.srq = Some(srq.clone());
        self
    }

    /// The port, the path and the timers.
    pub fn options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    /// Makes the queue pair, ready for receives and for [`connect`](crate::QueuePairHandle::connect).
    /// A UD one is ready to send too.
    ///
    /// Its limits are exactly those asked for, so a program meets the same ones on every device.
    pub fn build(&self) -> Result<QueuePair<T>> {
        if self.srq.as_ref().is_some_and(|srq| srq.raw.pd().id() != self.pd.id()) {
            let message = "the shared receive queue belongs to another protection domain";
            return Err(invalid("create_qp", message));
        }
        // siw gives a number out again at once. Holding one that is not free yet gets the next.
        let mut passed_over = Vec::new();
        loop {
            let raw = self.create()?;
            let connection = Connection::new(&raw);
            let recv_extra = match &self.srq {
                Some(srq) => {
                    let Some(_kept) = srq.members.admit(raw.number(), &connection) else {
                        passed_over.push(raw);
                        continue;
                    };
                    Extra::Membership { _kept }
                }
                None if T::TYPE == QpType::UD => Extra::headers(&self.pd, self.limits.recv_depth)?,
                None => Extra::None,
            };
            return self.equip(raw, connection, recv_extra);
        }
    }

    fn create(&self) -> Result<raw::QueuePair> {
        let header_pieces = u32::from(T::TYPE == QpType::UD && self.srq.is_none());
        let recv_pieces = self.limits.recv_pieces.max(1).saturating_add(header_pieces);
        let mut options = raw::QpOptions::new(T::TYPE, QueueLimits { recv_pieces, ..self.limits });
        options.srq = self.srq.as_ref().map(|srq| srq.raw.clone());
        let cqs = [&self.send_cq.raw, &self.cq_of_receives().raw];
        raw::QueuePair::create_showing(&self.pd, cqs, &options, |asked, _| QueueLimits {
            recv_pieces: asked.recv_pieces - header_pieces,
            ..asked
        })
    }

    fn equip(
        &self,
        raw: raw::QueuePair,
        connection: Arc<Connection>,
        recv_extra: Extra,
    ) -> Result<QueuePair<T>> {
        let (send_cq, recv_cq, limits) = (&self.send_cq, self.cq_of_receives(), raw.limits());
        let send_room = send_cq.ledger.reserve("create_qp", "send_depth", limits.send_depth)?;
        let recv_room = recv_cq.ledger.reserve("create_qp", "recv_depth", limits.recv_depth)?;
        let refused = |cause| crate::Error::os("create_qp", cause);
        let send_extra = (T::TYPE == QpType::UD).then(|| Extra::paths(limits.send_depth));
        let send_extra = send_extra.transpose().map_err(refused)?.unwrap_or_default();
        let send_slots = Cursor::new(Owner::QueuePair(connection.clone()), send_extra, send_room)
            .map_err(refused)?;
        let recv_slots =
            Cursor::new(Owner::QueuePair(connection), recv_extra, recv_room).map_err(refused)?;
        // SAFETY: the handle drops these only after the device has destroyed the queue pair.
        raw.hold_in_flight(unsafe {
            [
                Retirement::new(send_slots.table().clone(), send_cq.ledger.clone()),
                Retirement::new(recv_slots.table().clone(), recv_cq.ledger.clone()),
            ]
        });
        raw.init(&self.options)?;
        Ok(QueuePair {
            send: SendQueue::new(raw.send, send_slots),
            recv: RecvQueue::new(raw.recv, recv_slots),
        })
    }

    fn cq_of_receives(&self) -> &CompletionQueueHandle {
        self.srq.as_ref().map_or(&self.recv_cq, |srq| &srq.cq)
    }
}

impl InFlight for [Retirement; 2] {
    unsafe fn flush_stranded(&self) {
        // SAFETY: the caller's contract is passed on unchanged.
        self.iter().for_each(|queue| unsafe { queue.flush_stranded() });
    }
}
