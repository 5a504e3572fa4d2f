#![allow(unsafe_code)]

use super::recv::Receiver;
use super::{BatchError, Sge};
use crate::contract::{self, SrqRequest};
use crate::control::{RECEIVES_ONLY, fresh_id};
use crate::limits::{at_most, not_zero};
use crate::{Features, PostError, ProtectionDomain, Result, SharedRecvQueueId};
use std::any::Any;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, mem};

/// Receives for many queue pairs. It derefs to its [handle](SharedRecvQueueHandle).
///
/// A receive completes on the receive completion queue of whichever queue pair took it.
#[doc(alias = "ibv_srq")]
pub struct SharedRecvQueue {
    pub(crate) receiver: Receiver,
    pub(crate) handle: SharedRecvQueueHandle,
}

/// Attaches queue pairs to a shared receive queue and sets its limit, from any thread.
#[derive(Clone)]
pub struct SharedRecvQueueHandle(Arc<Inner>);

struct Inner {
    provider: Option<Box<dyn contract::SharedRecvQueue>>,
    id: SharedRecvQueueId,
    depth: AtomicU32,
    pieces: u32,
    /// The safe level's receives, which must outlive the device's use of them.
    in_flight: OnceLock<Box<dyn Any + Send + Sync>>,
    pd: ProtectionDomain,
}

impl SharedRecvQueue {
    /// Makes a queue for at least `depth` receives of at least `pieces` pieces each.
    #[doc(alias = "ibv_create_srq")]
    pub fn create(pd: &ProtectionDomain, depth: u32, pieces: u32) -> Result<Self> {
        Self::create_showing(pd, depth, pieces, None)
    }

    /// With `shown_pieces`, posts may use only that many pieces, and exactly `depth`.
    pub(crate) fn create_showing(
        pd: &ProtectionDomain,
        depth: u32,
        pieces: u32,
        shown_pieces: Option<u32>,
    ) -> Result<Self> {
        const VERB: &str = "create_srq";
        let context = pd.context();
        context.require(VERB, Features::SHARED_RECV_QUEUES)?;
        check_depth(VERB, pd, depth)?;
        let most = ("the device's max_srq_sge", context.attributes().max_srq_sge);
        at_most(VERB, ("pieces", pieces), most)?;

        let id = SharedRecvQueueId(fresh_id());
        let request = SrqRequest { depth, pieces: pieces.max(1), token: id.0 };
        let new = pd.provider().create_srq(&request)?;
        let (depth, pieces) = shown_pieces.map_or((new.depth, new.pieces), |shown| (depth, shown));
        let handle = SharedRecvQueueHandle(Arc::new(Inner {
            provider: Some(new.control),
            id,
            depth: AtomicU32::new(depth),
            pieces,
            in_flight: OnceLock::new(),
            pd: pd.clone(),
        }));
        let ring = new.ring;
        Ok(Self {
            receiver: Receiver::new(ring, context.gate(RECEIVES_ONLY)?, depth, pieces, None),
            handle,
        })
    }

    /// Posts a receive.
    ///
    /// # Safety
    ///
    /// The device may write the pieces, so nothing else uses or frees them until the receive has
    /// completed, or this queue and all of its queue pairs have closed.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub unsafe fn post(&mut self, id: u64, pieces: &[Sge]) -> Result<(), PostError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.receiver.post(id, pieces) }
    }

    /// Posts receives, each an id and its pieces, until one is refused.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn post_batch<'a>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, &'a [Sge])>,
    ) -> Result<(), BatchError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.receiver.post_batch(receives) }
    }

    /// Makes it hold at least `depth` receives. Those that are posted stay, and must fit.
    #[doc(alias = "ibv_modify_srq")]
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        const VERB: &str = "modify_srq";
        self.pd().context().require(VERB, Features::SRQ_RESIZE)?;
        check_depth(VERB, self.pd(), depth)?;
        let depth = self.handle.provider().resize(&mut self.receiver.ring, depth)?;
        self.receiver.rules.depth = depth;
        self.handle.0.depth.store(depth, Ordering::Relaxed);
        Ok(())
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> SharedRecvQueueHandle {
        self.handle.clone()
    }
}

fn check_depth(verb: &'static str, pd: &ProtectionDomain, depth: u32) -> Result<()> {
    not_zero(verb, "depth", depth as usize)?;
    let most = ("the device's max_srq_wr", pd.context().attributes().max_srq_wr);
    at_most(verb, ("depth", depth), most)
}

impl SharedRecvQueueHandle {
    /// The identity that its events carry.
    pub fn id(&self) -> SharedRecvQueueId {
        self.0.id
    }

    /// The receives that it holds at once.
    pub fn depth(&self) -> u32 {
        self.0.depth.load(Ordering::Relaxed)
    }

    /// The longest scatter list of a receive.
    pub fn pieces(&self) -> u32 {
        self.0.pieces
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Asks for one [`SRQ_LIMIT_REACHED`](crate::EventKind::SRQ_LIMIT_REACHED) event, when a message
    /// leaves fewer than `limit` receives. 0 withdraws the request.
    #[doc(alias = "ibv_modify_srq", alias = "srq_limit")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        at_most("modify_srq", ("limit", limit), ("the queue's depth", self.depth()))?;
        self.provider().set_limit(limit)
    }

    /// The limit that is in force. It is 0 again after its event.
    #[doc(alias = "ibv_query_srq")]
    pub fn limit(&self) -> Result<u32> {
        self.provider().limit()
    }

    /// Keeps `work` until the device has let go of this queue, or for ever if it never does.
    pub(crate) fn hold_in_flight(&self, work: impl Any + Send + Sync) {
        self.0.in_flight.get_or_init(|| Box::new(work));
    }

    /// Its `ibv_srq`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider().native()
    }

    pub(super) fn provider(&self) -> &dyn contract::SharedRecvQueue {
        self.0.provider.as_deref().expect("only Drop takes the provider")
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.provider.take().is_some_and(|provider| provider.destroy().is_err()) {
            mem::forget(self.in_flight.take());
        }
    }
}

impl Deref for SharedRecvQueue {
    type Target = SharedRecvQueueHandle;

    fn deref(&self) -> &SharedRecvQueueHandle {
        &self.handle
    }
}

impl fmt::Debug for SharedRecvQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

impl fmt::Debug for SharedRecvQueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRecvQueue")
            .field("id", &self.id().0)
            .field("depth", &self.depth())
            .finish()
    }
}
