//! A channel's events, and the sockets that may bring more.

use crate::cm::{Event, Key};
use crate::process::Process;
use crate::shm::message::ACCEPT_PAUSE;
use crate::soft::lock;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

/// No key has these values.
const BELL: u64 = 0;
const TIMER: u64 = u64::MAX;

pub(super) struct Inbox {
    pub(super) epoll: OwnedFd,
    pub(super) owner: Process,
    /// Readable while `events` has any.
    bell: OwnedFd,
    events: Mutex<VecDeque<Event<Key>>>,
    /// Runs while `postponed` has any. It is made early, as it is needed when descriptors run out.
    timer: OwnedFd,
    postponed: Mutex<BTreeSet<Key>>,
}

impl Inbox {
    pub(super) fn new() -> Result<Self, Errno> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        let (events, postponed) = Default::default();
        Ok(Self { epoll, owner: Process::current(), bell, events, timer, postponed })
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

    /// Has an id count as ready again after a pause.
    pub(super) fn postpone(&self, key: Key) {
        let mut postponed = lock(&self.postponed);
        if postponed.is_empty() {
            let it_value = ACCEPT_PAUSE.try_into().expect("the pause is short");
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            // Only a bad argument fails it.
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
        postponed.insert(key);
    }

    /// The sockets that need attention now.
    pub(super) fn ready(&self) -> Result<Vec<Key>, Errno> {
        let mut ready = Vec::with_capacity(16);
        epoll::wait(&self.epoll, spare_capacity(&mut ready), Some(&Timespec::default()))?;
        let mut keys = Vec::new();
        for event in ready {
            match event.data.u64() {
                BELL => {}
                TIMER => {
                    let _ = rustix::io::read(&self.timer, &mut [0; 8]);
                    keys.extend(std::mem::take(&mut *lock(&self.postponed)));
                }
                key => keys.push(Key(key)),
            }
        }
        Ok(keys)
    }
}
