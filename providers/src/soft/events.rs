//! A context's device events, from when they are raised until the program takes them.

use super::lock;
use crate::contract::{DeviceEvent, EventKind};
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

/// Beyond this many unread events, each new one pushes out the oldest.
const MAX_EVENTS: usize = 1 << 14;

/// What an event is about: a port by its number, or an object by its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Port(u8),
    QueuePair(u64),
    SharedRecvQueue(u64),
    /// Its token is the program's choice, so another number tells two apart.
    CompletionQueue {
        token: u64,
        identity: usize,
    },
}

/// Its descriptor is readable exactly while an event waits.
#[derive(Debug)]
pub(crate) struct Events {
    queue: Mutex<VecDeque<(EventKind, Subject)>>,
    signal: OwnedFd,
}

impl Events {
    pub(crate) fn new() -> io::Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // A poll may raise one, and so need not allocate.
        Ok(Self { queue: VecDeque::with_capacity(16).into(), signal })
    }

    pub(crate) fn raise(&self, kind: EventKind, subject: Subject) {
        let mut queue = lock(&self.queue);
        if queue.len() == MAX_EVENTS {
            queue.pop_front();
        }
        queue.push_back((kind, subject));
        // It fails only when the count is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
    }

    pub(crate) fn take(&self) -> Option<DeviceEvent> {
        let (kind, subject) = self.remove(VecDeque::pop_front)?;
        let element = match subject {
            Subject::Port(port) => port.into(),
            Subject::QueuePair(token)
            | Subject::SharedRecvQueue(token)
            | Subject::CompletionQueue { token, .. } => token,
        };
        Some(DeviceEvent { kind, element })
    }

    /// Drops the events of an object that has been destroyed.
    pub(crate) fn forget(&self, gone: Subject) {
        self.remove(|queue| queue.retain(|(_, subject)| *subject != gone));
    }

    fn remove<T>(&self, remove: impl FnOnce(&mut VecDeque<(EventKind, Subject)>) -> T) -> T {
        let mut queue = lock(&self.queue);
        let had_any = !queue.is_empty();
        let outcome = remove(&mut queue);
        if had_any && queue.is_empty() {
            // It fails only if the program has read the descriptor itself.
            let _ = rustix::io::read(&self.signal, &mut [0; 8]);
        }
        outcome
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    fn is_readable(events: &Events) -> bool {
        poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    #[test]
    fn unread_events_keep_only_the_newest() {
        let events = Events::new().unwrap();
        for token in 0..MAX_EVENTS as u64 + 3 {
            events.raise(EventKind::SQ_DRAINED, Subject::QueuePair(token));
        }
        let tokens: Vec<_> = std::iter::from_fn(|| events.take()).map(|e| e.element).collect();
        assert_eq!((tokens.len(), tokens[0]), (MAX_EVENTS, 3));
        assert!(!is_readable(&events));
    }

    #[test]
    fn forgetting_an_object_spares_others_with_its_token() {
        let events = Events::new().unwrap();
        events.raise(EventKind::SQ_DRAINED, Subject::QueuePair(1));
        events.raise(EventKind::SRQ_LIMIT_REACHED, Subject::SharedRecvQueue(1));
        events.forget(Subject::QueuePair(1));
        assert!(is_readable(&events));
        events.forget(Subject::SharedRecvQueue(1));
        assert!(!is_readable(&events) && events.take().is_none());
    }
}
