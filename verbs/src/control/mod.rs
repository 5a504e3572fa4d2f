//! A queue pair's control end, which both levels share: its state, and the rules for changing it.

mod checks;
mod permits;
mod transitions;

pub(crate) use checks::check_mtu;
pub(crate) use permits::Permit;

use crate::connect::Offer;
use crate::gate::Gate;
use crate::{
    Error, ErrorKind, ProtectionDomain, QpAttributes, QpState, QueueLimits, Result, contract, raw,
};
use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{fmt, mem};

/// Names a queue pair within this process. Unlike a queue pair number, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePairId(u64);

/// Changes and queries a queue pair, from any thread.
///
/// The queue pair closes when its two queues and all of its handles have been dropped.
#[derive(Clone)]
#[doc(alias = "ibv_qp")]
pub struct QueuePairHandle(Arc<Inner>);

struct Inner {
    provider: Option<Box<dyn contract::QueuePair>>,
    id: QueuePairId,
    number: u32,
    limits: QueueLimits,
    gate: Gate,
    tracked: Mutex<Tracked>,
    /// The safe level's work in flight, which must outlive the device's use of it.
    in_flight: OnceLock<Box<dyn Any + Send + Sync>>,
    pd: ProtectionDomain,
    _cqs: [raw::CompletionQueueHandle; 2],
}

/// What the library remembers of a queue pair. The device may have moved it to ERR since.
#[derive(Default)]
pub(crate) struct Tracked {
    pub(crate) state: QpState,
    pub(crate) port: u8,
    initiator_depth: u8,
    pub(crate) offer: Option<Offer>,
}

impl QueuePairHandle {
    pub(crate) fn new(
        provider: Box<dyn contract::QueuePair>,
        number: u32,
        limits: QueueLimits,
        pd: &ProtectionDomain,
        cqs: [raw::CompletionQueueHandle; 2],
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Ok(Self(Arc::new(Inner {
            gate: pd.context().gate(permits::closed(QpState::RESET))?,
            provider: Some(provider),
            id: QueuePairId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            number,
            limits,
            tracked: Mutex::default(),
            in_flight: OnceLock::new(),
            pd: pd.clone(),
            _cqs: cqs,
        })))
    }

    /// The identity that its completions carry at the safe level.
    pub fn id(&self) -> QueuePairId {
        self.0.id
    }

    /// The queue pair number, which the device may give to another one later.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// What its queues take.
    pub fn limits(&self) -> QueueLimits {
        self.0.limits
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Asks the device for the attributes.
    ///
    /// A peer's bad request can fail a queue pair that has nothing posted, and so without any
    /// completion. A query finds that out, and flushes the receives that were posted since.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttributes> {
        let attributes = self.provider().query()?;
        if attributes.state == Some(QpState::ERR) && self.is_safe_level() {
            self.fail();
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
    /// A safe-level queue pair cannot go back to RESET, which would drop its work unreported.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.apply(&mut *self.lock("modify_qp")?, attributes)
    }

    /// Moves to the error state, so that all outstanding work completes as flushed.
    pub fn abort(&self) -> Result<()> {
        self.modify(&QpAttributes { state: Some(QpState::ERR), ..QpAttributes::default() })
    }

    pub(crate) fn lock(&self, verb: &'static str) -> Result<MutexGuard<'_, Tracked>> {
        self.0.gate.check_process(verb)?;
        Ok(self.0.tracked.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn apply(&self, tracked: &mut Tracked, attributes: &QpAttributes) -> Result<()> {
        let next = attributes.state.unwrap_or(tracked.state);
        if next == QpState::RESET && self.is_safe_level() {
            let message = "RESET would drop posted memory without completions; drop the queue pair and build another";
            return Err(Error::new(ErrorKind::InvalidState, "modify_qp", message));
        }
        transitions::check(tracked.state, attributes)?;
        checks::check_values(self.pd().context(), tracked.port, attributes)?;
        if next == QpState::ERR {
            // First, so that no receive slips in behind the device's flush.
            self.enter(tracked, next);
        }
        if let Err(error) = self.provider().modify(attributes) {
            return Err(self.diagnose(tracked, attributes, error));
        }
        if next == QpState::RESET {
            *tracked = Tracked::default();
        }
        tracked.port = attributes.port.unwrap_or(tracked.port);
        tracked.initiator_depth = attributes.initiator_depth.unwrap_or(tracked.initiator_depth);
        self.enter(tracked, next);
        Ok(())
    }

    /// Explains a change that passed every check here, and that the device refused.
    fn diagnose(&self, tracked: &mut Tracked, attributes: &QpAttributes, error: Error) -> Error {
        if let Ok(QpAttributes { state: Some(actual), .. }) = self.provider().query()
            && actual != tracked.state
        {
            self.enter(tracked, actual);
            if let Err(cause) = transitions::check(actual, attributes) {
                return cause;
            }
        }
        checks::explain_path(self.pd().context(), attributes, error)
    }

    fn enter(&self, tracked: &mut Tracked, state: QpState) {
        tracked.state = state;
        // Not every device flushes what is posted in ERR, and the safe level owes each request a completion.
        let word = if state == QpState::ERR && self.is_safe_level() {
            permits::closed(state)
        } else {
            permits::open(
                state,
                self.pd().context().capabilities().features,
                tracked.initiator_depth,
            )
        };
        self.0.gate.set(word);
    }

    /// Stops further posts after a failure, and flushes what was posted since the device failed it.
    #[cold]
    pub(crate) fn fail(&self) {
        let Ok(mut tracked) = self.lock("modify_qp") else {
            return;
        };
        self.enter(&mut tracked, QpState::ERR);
        // If the device cannot be told either, the work comes back when the queue pair closes.
        let _ = self
            .provider()
            .modify(&QpAttributes { state: Some(QpState::ERR), ..QpAttributes::default() });
    }

    /// Keeps `work` until the device has let go of this queue pair, or for ever if it never does.
    pub(crate) fn hold_in_flight(&self, work: impl Any + Send + Sync) {
        self.0.in_flight.get_or_init(|| Box::new(work));
    }

    pub(crate) fn gate(&self) -> Gate {
        self.0.gate.clone()
    }

    pub(crate) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.0))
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
        if self.provider.take().is_some_and(|provider| provider.destroy().is_err()) {
            mem::forget(self.in_flight.take());
        }
    }
}

/// A handle that does not keep the queue pair open.
pub(crate) struct WeakHandle(Weak<Inner>);

impl WeakHandle {
    pub(crate) fn upgrade(&self) -> Option<QueuePairHandle> {
        self.0.upgrade().map(QueuePairHandle)
    }
}

impl fmt::Debug for QueuePairHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("id", &self.0.id.0)
            .field("number", &self.0.number)
            .finish()
    }
}
