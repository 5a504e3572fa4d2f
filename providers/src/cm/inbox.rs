//! A channel's events, and the sockets that may bring more.

use crate::cm::fork::Process;
use crate::cm::{Event, Key};
use crate::soft::lock;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

/// No key has this value.
const BELL: u64 = 0;

pub(super) struct Inbox {
    pub(super) epoll: OwnedFd,
    pub(super) owner: Process,
    /// Readable while `events` has any.
    bell: OwnedFd,
    events: Mutex<VecDeque<Event<Key>>>,
}

impl Inbox {
    pub(super) fn new() -> Result<Self, Errno> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        Ok(Self { epoll, owner: Process::current(), bell, events: Mutex::default() })
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Event<Key>>) -> T) -> T {
        let mut events = lock(&self.events);
        let was_empty = events.is_empty();
        let result = change(&mut events);
        // The count is 0 or 1, so neither call can fail.
        match (was_empty, events.is_empty()) {
            (true, false) => _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes()),
            (false, true) => _ = rustix::io::read(&self.bell, &mut [0; 8]),
            _ => {}
        }
        result
    }

    pub(super) fn post(&self, event: Event<Key>) {
        self.change(|events| events.push_back(event));
    }

    pub(super) fn take(&self) -> Option<Event<Key>> {
        self.change(VecDeque::pop_front)
    }

    pub(super) fn take_all_of(&self, key: Key) -> VecDeque<Event<Key>> {
        self.change(|events| {
            let (taken, kept) = events.drain(..).partition(|event| event.key == key);
            *events = kept;
            taken
        })
    }

    /// Starts to watch a socket, or changes what it is watched for.
    pub(super) fn watch(
        &self,
        socket: impl AsFd,
        key: Key,
        flags: EventFlags,
    ) -> Result<(), Errno> {
        let data = EventData::new_u64(key.0);
        match epoll::add(&self.epoll, &socket, data, flags) {
            Err(Errno::EXIST) => epoll::modify(&self.epoll, &socket, data, flags),
            added => added,
        }
    }

    pub(super) fn unwatch(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// The sockets that need attention now.
    pub(super) fn ready(&self) -> Result<Vec<Key>, Errno> {
        let mut ready = Vec::with_capacity(16);
        epoll::wait(&self.epoll, spare_capacity(&mut ready), Some(&Timespec::default()))?;
        Ok(ready.iter().map(|event| Key(event.data.u64())).filter(|key| key.0 != BELL).collect())
    }
}
