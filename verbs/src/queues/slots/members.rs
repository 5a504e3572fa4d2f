//! Queue pairs as their poller knows them, which is also after they have closed.

use crate::control::{Failures, WeakHandle};
use crate::lock;
use crate::{Features, Opcode, QpType, QueuePairHandle, QueuePairId, Status};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

pub(in crate::queues) struct Connection {
    id: QueuePairId,
    handle: WeakHandle,
    failures: Arc<Failures>,
    pub(super) is_ordered: bool,
}

impl Connection {
    pub(in crate::queues) fn new(handle: &QueuePairHandle) -> Arc<Self> {
        let failures = handle.failures().clone();
        let is_ordered = handle.pd().context().has(Features::ORDERED_COMPLETIONS);
        Arc::new(Self { id: handle.id(), handle: handle.downgrade(), failures, is_ordered })
    }

    pub(super) fn id(&self) -> QueuePairId {
        self.id
    }

    pub(super) fn failures(&self) -> &Failures {
        &self.failures
    }

    pub(super) fn note_failure(&self, opcode: Opcode, status: Status) {
        // An unreliable service may go on after a message that was too long, which anyone can send.
        let goes_on = |handle: QueuePairHandle| {
            handle.qp_type() != QpType::RC && !handle.fail_if_still_failed(None)
        };
        if (opcode, status) == (Opcode::RECV, Status::LOCAL_LENGTH)
            && self.unless_failed().is_some_and(goes_on)
        {
            return;
        }
        self.failures.note_request(Some(opcode), status);
        if let Some(handle) = self.unless_failed() {
            handle.fail();
        }
    }

    /// A reset does not wait for shared receives, so this one may be from an earlier connection.
    pub(super) fn note_shared_failure(&self, status: Status) {
        if self.unless_failed().is_none_or(|handle| handle.fail_if_still_failed(None)) {
            self.note_failure(Opcode::RECV, status);
        }
    }

    fn unless_failed(&self) -> Option<QueuePairHandle> {
        if self.failures.has_link() { None } else { self.handle.upgrade() }
    }
}

/// Devices number queue pairs mostly in a row, so this many seldom collide.
const RECENT: usize = 4096;
const NUMBER_BITS: u32 = 24;

/// The queue pairs of a shared receive queue by number, which is all that a completion gives.
///
/// A number stays taken until the completions of its queue pair have been drained.
pub(in crate::queues) struct Members {
    /// An id above its number, so that the poller seldom needs the lock. Written under the lock.
    recent: [AtomicU64; RECENT],
    all: Mutex<HashMap<u32, Arc<Connection>>>,
}

/// Frees a number when dropped.
pub(in crate::queues) struct Membership {
    members: Arc<Members>,
    number: u32,
}

impl Members {
    pub(in crate::queues) fn new() -> Arc<Self> {
        Arc::new(Self { recent: [const { AtomicU64::new(0) }; RECENT], all: Mutex::default() })
    }

    /// `None` if completions of an earlier queue pair with this number may still be queued.
    pub(in crate::queues) fn admit(
        self: &Arc<Self>,
        number: u32,
        connection: &Arc<Connection>,
    ) -> Option<Membership> {
        let mut all = self.all();
        let Entry::Vacant(place) = all.entry(number) else { return None };
        self.remember(number, place.insert(connection.clone()).id);
        Some(Membership { members: self.clone(), number })
    }

    /// The device orders a completion after the admission of its queue pair.
    #[inline(always)]
    pub(super) fn id_of(&self, number: u32) -> QueuePairId {
        let recent = self.recent[number as usize % RECENT].load(Ordering::Relaxed);
        if recent % (1 << NUMBER_BITS) == u64::from(number) {
            return QueuePairId(recent >> NUMBER_BITS);
        }
        self.look_up(number)
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, number: u32) -> QueuePairId {
        let all = self.all();
        let id = all.get(&number).map_or(QueuePairId::NONE, |connection| connection.id);
        self.remember(number, id);
        id
    }

    pub(super) fn find(&self, number: u32) -> Option<Arc<Connection>> {
        self.all().get(&number).cloned()
    }

    fn remember(&self, number: u32, id: QueuePairId) {
        // An id too large to share a word is looked up each time.
        let fits = id.0.leading_zeros() >= NUMBER_BITS;
        let word = if fits { id.0 << NUMBER_BITS | u64::from(number) } else { 0 };
        self.recent[number as usize % RECENT].store(word, Ordering::Relaxed);
    }

    fn all(&self) -> MutexGuard<'_, HashMap<u32, Arc<Connection>>> {
        lock(&self.all)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.members.all().remove(&self.number);
    }
}
