//! A queue pair's control end, which both levels share: its state, and the rules for changing it.

mod checks;
mod diagnosis;
mod failure;
mod multicast;
mod permits;
mod transitions;

pub(crate) use checks::{check_mtu, check_path, explain_path};
pub(crate) use diagnosis::{Cause, Failures};
pub use diagnosis::{Diagnosis, Link};
pub(crate) use failure::to_state;
pub(crate) use permits::{Permit, RECEIVES_ONLY};

use crate::connect::Offer;
use crate::gate::Gate;
use crate::lock;
use crate::{
    Error, ErrorKind, Features, Gid, ProtectionDomain, QpAttributes, QpState, QpType, QueueLimits,
    Result, contract, raw,
};
use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{fmt, mem};

/// Names a queue pair within this process. Unlike a queue pair number, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePairId(pub(crate) u64);

impl QueuePairId {
    /// No queue pair. A shared receive that none took has it when its queue closes.
    pub const NONE: Self = Self(0);
}

/// Names a shared receive queue within this process. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SharedRecvQueueId(pub(crate) u64);

/// A number for an object's identity, from 1.
pub(crate) fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The safe level's work on a queue pair. Dropping it says that the device has let go.
pub(crate) trait InFlight: Send + Sync {
    /// Ends the requests that the device has left without a completion.
    ///
    /// # Safety
    ///
    /// The device never touches the memory of any request of this queue pair again.
    #[allow(unsafe_code)]
    unsafe fn flush_stranded(&self);
}

/// Changes and queries a queue pair, from any thread.
///
/// The queue pair closes when its two queues and all of its handles have been dropped.
#[derive(Clone)]
#[doc(alias = "ibv_qp")]
pub struct QueuePairHandle(Arc<Inner>);

struct Inner {
    provider: Option<Box<dyn contract::QueuePair>>,
    parts: Parts,
    gate: Gate,
    tracked: Mutex<Tracked>,
    failures: Arc<Failures>,
    /// It must outlive the device's use of it.
    in_flight: OnceLock<Box<dyn InFlight>>,
}

/// What a queue pair keeps for life.
pub(crate) struct Parts {
    pub(crate) id: QueuePairId,
    pub(crate) number: u32,
    pub(crate) qp_type: QpType,
    pub(crate) limits: QueueLimits,
    pub(crate) srq: Option<raw::SharedRecvQueueHandle>,
    pub(crate) pd: ProtectionDomain,
    pub(crate) _cqs: [raw::CompletionQueueHandle; 2],
}

/// What the library remembers of a queue pair. The device may have moved it to ERR since.
#[derive(Default)]
pub(crate) struct Tracked {
    pub(crate) state: QpState,
    pub(crate) port: u8,
    /// All that were set since RESET.
    pub(crate) attributes: QpAttributes,
    pub(crate) offer: Option<Offer>,
    /// That of the path. A poll that meets a failure needs it, and must not allocate.
    source_gid: Gid,
    groups: Vec<(Gid, u16)>,
    /// The connection manager's part.
    connection: Option<Box<dyn Any + Send + Sync>>,
}

impl QueuePairHandle {
    pub(crate) fn new(provider: Box<dyn contract::QueuePair>, parts: Parts) -> Result<Self> {
        let handle = Self(Arc::new(Inner {
            gate: parts.pd.context().gate(permits::closed(QpState::RESET))?,
            provider: Some(provider),
            parts,
            tracked: Mutex::default(),
            failures: Arc::default(),
            in_flight: OnceLock::new(),
        }));
        *handle.pd().open_queue_pairs().lock() += 1;
        handle.pd().context().queue_pairs().insert(handle.id(), handle.downgrade());
        Ok(handle)
    }

    /// The identity that its events carry, and its completions at the safe level.
    pub fn id(&self) -> QueuePairId {
        self.0.parts.id
    }

    /// The queue pair number, which the device may give to another one later.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.0.parts.number
    }

    /// Its service.
    pub fn qp_type(&self) -> QpType {
        self.0.parts.qp_type
    }

    /// What its queues take.
    pub fn limits(&self) -> QueueLimits {
        self.0.parts.limits
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.parts.pd
    }

    /// Whether it takes its receives from a shared receive queue.
    pub(crate) fn has_shared_recv_queue(&self) -> bool {
        self.0.parts.srq.is_some()
    }

    /// Its `ibv_qp`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider().native()
    }

    /// Asks the device for the attributes.
    ///
    /// A peer's bad request can fail a queue pair that has nothing posted, and so without any
    /// completion. A query finds that out, and flushes the receives that were posted since.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttributes> {
        let attributes = self.provider().query()?;
        if attributes.state == Some(QpState::ERR) && self.is_safe_level() {
            self.fail_if_still_failed(None);
        }
        Ok(attributes)
    }

    /// Asks the device for the state.
    pub fn state(&self) -> Result<QpState> {
        let reported = self.query()?.state;
        Ok(reported.unwrap_or(self.lock("query_qp")?.state))
    }

    /// Sets the attributes that are `Some`. [`connect`](Self::connect) does this for you.
    ///
    /// A refusal names the transition and the attribute that is missing, out of place or too large.
    /// A safe-level queue pair goes back to RESET only by [`reset`](crate::QueuePair::reset).
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        if attributes.state == Some(QpState::RESET) && !self.is_safe_level() {
            self.pd().context().require("modify_qp", Features::RESET)?;
            self.release_connection()?;
        }
        self.apply(&mut *self.lock("modify_qp")?, attributes)
    }

    /// Lets the send queue finish what it has started, and start nothing new until
    /// [`resume`](Self::resume). [`SQ_DRAINED`](crate::EventKind::SQ_DRAINED) tells when it has.
    pub fn drain(&self) -> Result<()> {
        self.modify(&QpAttributes { awaits_drain: Some(true), ..to_state(QpState::SQD) })
    }

    /// Starts the requests that were held back by a [`drain`](Self::drain).
    pub fn resume(&self) -> Result<()> {
        self.modify(&to_state(QpState::RTS))
    }

    pub(crate) fn lock(&self, verb: &'static str) -> Result<MutexGuard<'_, Tracked>> {
        self.0.gate.check_process(verb)?;
        Ok(lock(&self.0.tracked))
    }

    pub(crate) fn apply(&self, tracked: &mut Tracked, attributes: &QpAttributes) -> Result<()> {
        let next = attributes.state.unwrap_or(tracked.state);
        if next == QpState::RESET && self.is_safe_level() {
            let message = "RESET would drop posted memory without completions; call `reset` on the queue pair";
            return Err(Error::new(ErrorKind::InvalidState, "modify_qp", message));
        }
        transitions::check(self.qp_type(), tracked.state, attributes)?;
        checks::check_values(self.pd().context(), tracked.port, attributes)?;
        if next == QpState::ERR {
            self.0.failures.note(Cause::Aborted);
            return self.enter_error(tracked);
        }
        if let Err(error) = self.provider().modify(attributes) {
            return Err(self.diagnose(tracked, attributes, error));
        }
        if next == QpState::RESET {
            self.forget(tracked);
        } else {
            self.record(tracked, attributes, next);
        }
        Ok(())
    }

    /// Follows an iWARP driver to RTS, with what is known of the connection: reads need an
    /// `initiator_depth`. Only a queue pair that [`raw::cm`] connects needs this call.
    pub fn note_connected(&self, attributes: &QpAttributes) -> Result<()> {
        let mut tracked = self.lock("connect")?;
        if self.pd().context().device().transport() != crate::Transport::IWARP {
            let message = "only an iWARP driver moves a queue pair to RTS by itself; call `modify`";
            return Err(Error::new(ErrorKind::InvalidState, "connect", message));
        }
        if tracked.state != QpState::ERR {
            self.record(&mut tracked, attributes, QpState::RTS);
        }
        Ok(())
    }

    /// Keeps `connection` until just before the queue pair is reset or destroyed.
    pub(crate) fn hold_connection(&self, connection: Box<dyn Any + Send + Sync>) {
        // An earlier one is dropped outside the lock, as its drop may come back here.
        let _earlier =
            self.lock("connect").map(|mut tracked| tracked.connection.replace(connection));
    }

    fn release_connection(&self) -> Result<()> {
        let connection = self.lock("modify_qp")?.connection.take();
        drop(connection);
        Ok(())
    }

    /// Explains a change that passed every check here, and that the device refused.
    fn diagnose(&self, tracked: &mut Tracked, attributes: &QpAttributes, error: Error) -> Error {
        if let Ok(QpAttributes { state: Some(actual), .. }) = self.provider().query()
            && actual != tracked.state
        {
            self.enter(tracked, actual);
            if let Err(cause) = transitions::check(self.qp_type(), actual, attributes) {
                return cause;
            }
        }
        explain_path(self.pd().context(), attributes.path, error)
    }

    fn record(&self, tracked: &mut Tracked, attributes: &QpAttributes, state: QpState) {
        if let Some(route) = attributes.path.and_then(|path| path.route) {
            let source = self.pd().context().query_gid(tracked.port, route.source_gid_index.into());
            tracked.source_gid = source.unwrap_or_default().gid;
        }
        tracked.attributes.merge(attributes);
        tracked.port = attributes.port.unwrap_or(tracked.port);
        self.enter(tracked, state);
    }

    fn enter(&self, tracked: &mut Tracked, state: QpState) {
        tracked.state = state;
        // Not every device flushes what is posted in ERR, and the safe level owes each request a completion.
        let word = if state == QpState::ERR && self.is_safe_level() {
            permits::closed(state)
        } else {
            let features = self.pd().context().capabilities().features;
            let read_depth = tracked.attributes.initiator_depth.unwrap_or(0);
            permits::open(state, self.qp_type(), features, read_depth)
        };
        self.0.gate.set(word);
    }

    /// Keeps `work` until the device has let go of this queue pair, or for ever if it never does.
    pub(crate) fn hold_in_flight(&self, work: impl InFlight + 'static) {
        self.0.in_flight.get_or_init(|| Box::new(work));
    }

    pub(crate) fn gate(&self) -> Gate {
        self.0.gate.clone()
    }

    pub(crate) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.0))
    }

    /// Lets go of it. If no other handle is left, the queue pair closes when the result is dropped.
    pub(crate) fn into_last(self) -> Option<impl Send> {
        Arc::into_inner(self.0)
    }

    fn is_safe_level(&self) -> bool {
        self.0.in_flight.get().is_some()
    }

    fn provider(&self) -> &dyn contract::QueuePair {
        self.0.provider.as_deref().expect("only Drop takes the provider")
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let Some(provider) = self.provider.take() else { return };
        let tracked = self.tracked.get_mut().unwrap_or_else(PoisonError::into_inner);
        // Failures here show as a failure to destroy.
        for (group, lid) in tracked.groups.drain(..) {
            let _ = provider.set_membership(group, lid, false);
        }
        // Only the error state gives back a shared receive that holds half a message. And siw
        // flushes nothing if it is disconnected first.
        if tracked.state > QpState::INIT
            && (self.parts.srq.is_some() || tracked.connection.is_some())
        {
            let _ = provider.modify(&to_state(QpState::ERR));
        }
        drop(tracked.connection.take());
        let in_flight = self.in_flight.take();
        if provider.destroy().is_err() {
            return mem::forget(in_flight);
        }
        *self.parts.pd.open_queue_pairs().lock() -= 1;
        self.parts.pd.context().queue_pairs().remove(&self.parts.id);
    }
}

/// A handle that does not keep the queue pair open.
#[derive(Clone)]
pub(crate) struct WeakHandle(Weak<Inner>);

impl WeakHandle {
    pub(crate) fn upgrade(&self) -> Option<QueuePairHandle> {
        self.0.upgrade().map(QueuePairHandle)
    }

    pub(crate) fn is_held(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl fmt::Debug for QueuePairHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("id", &self.id().0)
            .field("number", &self.number())
            .finish()
    }
}
