//! Completion channels, and how any process tells a completion queue that it has work.

use super::layout::{Board, Shared};
use super::lock;
use crate::contract::{self, Error, Result};
use crate::process::Process;
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

/// A completion queue as the producers of its completions see it.
pub(super) struct Bell {
    pub(super) board: Shared<Board>,
    /// Its channel's eventfd.
    pub(super) channel: Option<Arc<OwnedFd>>,
}

impl Bell {
    /// Says that a member has completions, and wakes a sleeper that waits for such.
    #[inline(never)]
    pub(super) fn announce(&self, member: u32, solicited: bool) {
        self.board.raise(member);
        let tripped = self.board.trip(solicited);
        self.board.wake(tripped, || self.ring());
    }

    /// The boards hold the events. The eventfd only wakes, and a ring too many is harmless.
    pub(super) fn ring(&self) {
        if let Some(channel) = &self.channel {
            // It fails only when the count is full, and then the channel is readable already.
            let _ = rustix::io::write(channel, &1u64.to_ne_bytes());
        }
    }
}

/// A completion queue and its token.
type Attached = (Arc<Bell>, u64);

#[derive(Clone)]
pub(super) struct Channel {
    pub(super) eventfd: Arc<OwnedFd>,
    queues: Arc<Mutex<VecDeque<Attached>>>,
    owner: Process,
}

impl Channel {
    pub(super) fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let eventfd = eventfd(0, flags).map_err(|errno| Error::os("create_comp_channel", errno))?;
        Ok(Self { eventfd: Arc::new(eventfd), queues: Arc::default(), owner: Process::current() })
    }

    pub(super) fn attach(&self, bell: Arc<Bell>, token: u64) {
        lock(&self.queues).push_back((bell, token));
    }

    pub(super) fn detach(&self, bell: &Arc<Bell>) {
        lock(&self.queues).retain(|(attached, _)| !Arc::ptr_eq(attached, bell));
    }
}

impl contract::CompletionChannel for Channel {
    fn take_event(&self) -> Result<Option<u64>> {
        if !self.owner.is_current() {
            return Err(Error::forked("get_cq_event"));
        }
        while rustix::io::read(&self.eventfd, &mut [0; 8]).is_ok() {
            let mut queues = lock(&self.queues);
            if let Some(found) = queues.iter().position(|(bell, _)| bell.board.take_event()) {
                let token = queues[found].1;
                // The next search starts after this queue, so that none starves.
                queues.rotate_left(found + 1);
                return Ok(Some(token));
            }
        }
        Ok(None)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
