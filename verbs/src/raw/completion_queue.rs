#![allow(unsafe_code)]

use super::{CompletionChannel, WorkCompletion};
use crate::contract::{self, CqRequest};
use crate::gate::{FORKED, Gate};
use crate::limits::{at_most, invalid, not_zero};
use crate::{Context, Features, Result, Status};
use rdma_verbs_providers::completions::CompletionRing;
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// A completion queue's gate while only its ring needs looking at.
pub(crate) const QUIET: u32 = 1;

/// How a completion queue announces work.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CqOptions {
    /// Where its events go. Without a channel it can only be polled.
    pub channel: Option<CompletionChannel>,
    /// Names the queue in the channel's events.
    #[doc(alias = "cq_context")]
    pub token: u64,
    /// The completion vector.
    pub vector: u32,
}

/// The polling end of a completion queue. It derefs to the queue's [handle](CompletionQueueHandle).
///
/// A completion that finds the queue full is lost, so size it for all outstanding requests.
#[doc(alias = "ibv_cq")]
pub struct CompletionQueue {
    pub(crate) ring: CompletionRing,
    pub(crate) gate: Gate,
    /// `QUIET` if the ring is the kernel's, and otherwise a value that no gate has.
    inline_when: u32,
    handle: CompletionQueueHandle,
}

/// Arms a completion queue and attaches queue pairs to it, from any thread.
#[derive(Clone)]
pub struct CompletionQueueHandle(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::CompletionQueue>,
    capacity: AtomicU32,
    channel: Option<CompletionChannel>,
    context: Context,
}

impl CompletionQueue {
    /// Makes a queue of at least `capacity` entries, for polling only.
    #[doc(alias = "ibv_create_cq")]
    pub fn create(context: &Context, capacity: u32) -> Result<Self> {
        Self::create_with(context, capacity, &CqOptions::default())
    }

    /// Makes a queue of at least `capacity` entries.
    pub fn create_with(context: &Context, capacity: u32, options: &CqOptions) -> Result<Self> {
        const VERB: &str = "create_cq";
        let CqOptions { channel, token, vector } = options.clone();
        check_capacity(VERB, context, capacity)?;
        let last_vector = context.capabilities().completion_vectors.saturating_sub(1);
        at_most(VERB, ("vector", vector), ("the device's last completion vector", last_vector))?;
        if let Some(channel) = &channel {
            context.check_owns(VERB, "channel", channel.context())?;
        }
        let request = CqRequest {
            capacity,
            channel: channel.as_ref().map(CompletionChannel::provider),
            token,
            vector,
        };
        let new = context.provider().create_cq(&request)?;
        let inner = Inner {
            provider: new.control,
            capacity: AtomicU32::new(new.capacity),
            channel,
            context: context.clone(),
        };
        let handle = CompletionQueueHandle(Arc::new(inner));
        let inline_when = if new.ring.is_kernels() { QUIET } else { u32::MAX };
        Ok(Self { ring: new.ring, inline_when, gate: context.gate(QUIET)?, handle })
    }

    /// The completions that are there now. Those that the iterator does not reach stay queued.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Completions<'_> {
        let live = self.refresh_inline() || self.refresh_otherwise();
        Completions(live.then_some(&mut self.ring))
    }

    /// Refreshes the ring if its gate is quiet and the kernel fills it: one test for both.
    #[inline(always)]
    pub(crate) fn refresh_inline(&mut self) -> bool {
        if self.gate.get() != self.inline_when {
            // The hint keeps the spills of the call that follows out of this path.
            std::hint::cold_path();
            return false;
        }
        // SAFETY: only a kernel's ring has a value there that a gate can have.
        unsafe { self.ring.refresh_kernels() };
        true
    }

    /// Refreshes any ring, unless this is a forked child.
    #[inline(never)]
    pub(crate) fn refresh_otherwise(&mut self) -> bool {
        let is_ours = self.gate.get() != FORKED;
        if is_ours {
            self.ring.refresh();
        }
        is_ours
    }

    /// Fails if a poll ever has, which only an adapter's can. That poll was empty, and may have lost
    /// completions. So a loop that only polls asks this when it has been idle for a while.
    pub fn check(&self) -> Result<()> {
        self.ring.check()
    }

    /// Removes the queued completions of one queue pair, as adapters do when it is reset.
    pub fn discard(&mut self, qp_number: u32) {
        if self.gate.get() != FORKED {
            self.ring.discard(qp_number);
        }
    }

    /// Makes it hold at least `capacity` entries. Those that are queued stay, and must fit.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        const VERB: &str = "resize_cq";
        self.gate.check_process(VERB)?;
        self.context().require(VERB, Features::CQ_RESIZE)?;
        check_capacity(VERB, self.context(), capacity)?;
        let capacity = self.handle.provider().resize(&mut self.ring, capacity)?;
        self.handle.0.capacity.store(capacity, Ordering::Relaxed);
        Ok(())
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> CompletionQueueHandle {
        self.handle.clone()
    }
}

fn check_capacity(verb: &'static str, context: &Context, capacity: u32) -> Result<()> {
    not_zero(verb, "capacity", capacity as usize)?;
    at_most(verb, ("capacity", capacity), ("the device's max_cqe", context.attributes().max_cqe))
}

impl Deref for CompletionQueue {
    type Target = CompletionQueueHandle;

    fn deref(&self) -> &CompletionQueueHandle {
        &self.handle
    }
}

impl CompletionQueueHandle {
    /// The entries that the queue holds, which may be more than was asked.
    pub fn capacity(&self) -> u32 {
        self.0.capacity.load(Ordering::Relaxed)
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Its `ibv_cq`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider().native()
    }

    /// Asks for one event on the channel, at the next completion.
    ///
    /// Completions that are already queued raise none, so poll once more before sleeping.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self) -> Result<()> {
        self.request_event(false)
    }

    /// Like [`arm`](Self::arm), but for the next solicited receive.
    ///
    /// Adapters raise the event for a failure too. rxe often does not, so wait with a timeout.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_event(true)
    }

    fn request_event(&self, solicited_only: bool) -> Result<()> {
        if self.0.channel.is_none() {
            return Err(invalid(
                "req_notify_cq",
                "the queue has no channel; set CqOptions::channel when you create it",
            ));
        }
        self.provider().arm(solicited_only)
    }

    pub(super) fn provider(&self) -> &dyn contract::CompletionQueue {
        &*self.0.provider
    }
}

/// The completions of one [`poll`](CompletionQueue::poll).
#[must_use = "completions stay queued until they are iterated"]
pub struct Completions<'a>(Option<&'a mut CompletionRing>);

impl Completions<'_> {
    /// Moves as many as fit into an array of `ibv_wc`, for C code, and counts them.
    #[doc(hidden)]
    #[inline(always)]
    pub fn into_c(self, out: &mut [MaybeUninit<[u64; 6]>]) -> usize {
        self.0.map_or(0, |ring| ring.take_entries(out))
    }
}

impl Iterator for Completions<'_> {
    type Item = WorkCompletion;

    #[inline(always)]
    fn next(&mut self) -> Option<WorkCompletion> {
        let oldest = self.0.as_mut()?.oldest()?;
        // The caller's own test of the status merges with this one, and a success then loads
        // nothing that only a failure needs.
        if oldest.get().status != Status::SUCCESS {
            std::hint::cold_path();
            return Some(WorkCompletion(oldest.take()));
        }
        Some(WorkCompletion(contract::WorkCompletion { vendor_error: 0, ..oldest.take() }))
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

impl fmt::Debug for CompletionQueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("capacity", &self.capacity()).finish()
    }
}
