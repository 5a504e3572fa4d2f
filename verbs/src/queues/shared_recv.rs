#![allow(unsafe_code)]

use super::ledger::Retirement;
use super::recv::{Receiver, receive_methods};
use super::service::{Rc, Service};
use super::slots::{Cursor, Extra, Members, Owner};
use crate::{
    BufferPool, CompletionQueueHandle, PostError, ProtectionDomain, QpType, Rejected, Result,
    SharedRecvQueueId, Sink, raw,
};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

/// Receives for many queue pairs, so that a server's buffers need not grow with its clients.
///
/// Each completion names [the queue pair](crate::Completion::queue_pair) that took the receive. The
/// queue closes when it, its [handles](SharedRecvQueueHandle) and its queue pairs have been dropped.
///
/// ```
/// # use rdma_verbs::*;
/// # let context = Context::open("shm0")?;
/// # let (pd, cq) = (context.alloc_pd()?, context.create_cq(4096)?);
/// let mut requests = pd.shared_recv_queue(&cq, 256)?;
/// let mut pool = pd.buffer_pool(512, 1024)?;
/// requests.replenish(&mut pool, 0)?;
///
/// let builder = pd.rc_queue_pair(&cq).shared_recv_queue(&requests).send_depth(4);
/// let clients = [builder.build()?, builder.build()?];
/// # Ok::<(), Error>(())
/// ```
pub struct SharedRecvQueue<T = Rc> {
    pub(super) receiver: Receiver<T, true>,
    handle: SharedRecvQueueHandle<T>,
}

/// Attaches queue pairs to a [`SharedRecvQueue`] and sets its limit, from any thread.
#[derive(Clone)]
pub struct SharedRecvQueueHandle<T = Rc> {
    pub(super) raw: raw::SharedRecvQueueHandle,
    pub(super) cq: CompletionQueueHandle,
    pub(super) members: Arc<Members>,
    service: PhantomData<T>,
}

impl<T: Service> SharedRecvQueue<T> {
    /// Makes a queue for queue pairs of any one service, with scatter lists of up to `pieces`.
    ///
    /// All of its receives complete on `cq`, where it takes `depth` of the capacity.
    pub fn new(
        pd: &ProtectionDomain,
        cq: &CompletionQueueHandle,
        depth: u32,
        pieces: u32,
    ) -> Result<Self> {
        pd.context().check_owns("create_srq", "completion queue", cq.context())?;
        let (pieces, is_datagram) = (pieces.max(1), T::TYPE == QpType::UD);
        let with_header = pieces.saturating_add(is_datagram.into());
        let raw = raw::SharedRecvQueue::create_showing(pd, depth, with_header, Some(pieces))?;
        let room = cq.ledger.reserve("create_srq", "depth", depth)?;
        let extra = if is_datagram { Extra::headers(pd, depth)? } else { Extra::None };
        let members = Members::new();
        let slots = Cursor::new(Owner::Shared(members.clone()), extra, room)
            .map_err(|cause| crate::Error::os("create_srq", cause))?;
        // SAFETY: the handle drops this only after the device has destroyed the queue.
        raw.hold_in_flight(unsafe { Retirement::new(slots.table().clone(), cq.ledger.clone()) });
        let handle = SharedRecvQueueHandle {
            raw: raw.handle,
            cq: cq.clone(),
            members,
            service: PhantomData,
        };
        Ok(Self { receiver: Receiver::new(raw.receiver, pd.id(), slots), handle })
    }

    receive_methods!();

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> SharedRecvQueueHandle<T> {
        self.handle.clone()
    }
}

impl<T> SharedRecvQueueHandle<T> {
    /// The identity that its events carry.
    pub fn id(&self) -> SharedRecvQueueId {
        self.raw.id()
    }

    /// The receives that it holds at once.
    pub fn depth(&self) -> u32 {
        self.raw.depth()
    }

    /// Asks for one [`SRQ_LIMIT_REACHED`](crate::EventKind::SRQ_LIMIT_REACHED) event, when a message
    /// leaves fewer than `limit` receives. 0 withdraws the request.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.raw.set_limit(limit)
    }

    /// The limit that is in force. It is 0 again after its event.
    pub fn limit(&self) -> Result<u32> {
        self.raw.limit()
    }
}

impl<T> Deref for SharedRecvQueue<T> {
    type Target = SharedRecvQueueHandle<T>;

    fn deref(&self) -> &SharedRecvQueueHandle<T> {
        &self.handle
    }
}

impl<T> fmt::Debug for SharedRecvQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

impl<T> fmt::Debug for SharedRecvQueueHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
