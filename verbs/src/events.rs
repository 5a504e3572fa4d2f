//! What a device reports outside its completion queues.

use crate::contract::DeviceEvent;
use crate::control::Cause;
use crate::wait::Deadline;
use crate::{Context, EventKind, QueuePairId, Result, SharedRecvQueueId};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// News from a device. It needs no acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_async_event")]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// What it happened to. That object may have been dropped since.
    pub subject: Subject,
}

/// What an [`Event`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device, or something that this library does not know.
    Device,
    /// A port.
    Port(u8),
    /// A queue pair.
    QueuePair(QueuePairId),
    /// A shared receive queue.
    SharedRecvQueue(SharedRecvQueueId),
    /// A raw completion queue, by its [token](crate::raw::CqOptions::token).
    CompletionQueue(u64),
}

impl From<DeviceEvent> for Event {
    fn from(DeviceEvent { kind, element }: DeviceEvent) -> Self {
        Self { kind, subject: Subject::of(kind, element) }
    }
}

impl Subject {
    /// What the device's `element` names in an event of this kind.
    #[doc(hidden)]
    pub fn of(kind: EventKind, element: u64) -> Self {
        use EventKind as K;
        match kind {
            K::CQ_ERR => Subject::CompletionQueue(element),
            K::SRQ_ERR | K::SRQ_LIMIT_REACHED => {
                Subject::SharedRecvQueue(SharedRecvQueueId(element))
            }
            _ if kind.is_about_queue_pair() => Subject::QueuePair(QueuePairId(element)),
            K::PORT_ACTIVE
            | K::PORT_ERR
            | K::LID_CHANGE
            | K::PKEY_CHANGE
            | K::SM_CHANGE
            | K::CLIENT_REREGISTER
            | K::GID_CHANGE => Subject::Port(element as u8),
            _ => Subject::Device,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subject {
            Subject::Device => self.kind.fmt(f),
            Subject::Port(port) => write!(f, "port {port}: {}", self.kind),
            Subject::QueuePair(id) => write!(f, "{id:?}: {}", self.kind),
            Subject::SharedRecvQueue(id) => write!(f, "{id:?}: {}", self.kind),
            Subject::CompletionQueue(token) => write!(f, "completion queue {token}: {}", self.kind),
        }
    }
}

impl Context {
    /// Takes the oldest event, if one waits. Each event goes to one caller.
    ///
    /// ```
    /// let context = rdma_verbs::Context::open_default()?;
    /// while let Some(event) = context.try_event()? {
    ///     eprintln!("{event}");
    /// }
    /// # Ok::<(), rdma_verbs::Error>(())
    /// ```
    pub fn try_event(&self) -> Result<Option<Event>> {
        let event = self.provider().take_event()?.map(Event::from);
        if let Some(Event { kind, subject: Subject::QueuePair(id) }) = event
            && matches!(
                kind,
                EventKind::QP_FATAL | EventKind::QP_REQ_ERR | EventKind::QP_ACCESS_ERR
            )
        {
            let weak = self.queue_pairs().get(&id).cloned();
            if let Some(handle) = weak.and_then(|weak| weak.upgrade()) {
                handle.fail_if_still_failed(Some(Cause::Event(kind)));
            }
        }
        Ok(event)
    }

    /// Waits for an event. `None` means that the timeout passed.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
        let fd = self.event_fd()?;
        Deadline::after(timeout.into()).until_taken("get_async_event", fd, || self.try_event())
    }

    /// A descriptor that is readable while an event waits.
    #[doc(alias = "async_fd")]
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.provider().event_fd()
    }
}
