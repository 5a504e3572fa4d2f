//! A context's background thread. It answers peers, and retries waiting work while the program
//! does not poll. With nothing waiting it sleeps with no timer.
#![allow(unsafe_code)]

use super::host::Host;
use super::link::{LEASE, Link};
use super::listener::Role;
use super::lock;
use super::message::ACCEPT_PAUSE;
use super::qp::Qp;
use super::server::Client;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

const WAKE_TOKEN: u64 = 0;

#[derive(Clone)]
pub(super) enum Watchee {
    Listener(Arc<OwnedFd>, Role),
    /// A peer's line to us.
    Client(Arc<Client>),
    /// The process of a context that sends datagrams here.
    Caller(u64),
    /// Our line to a peer.
    Link(Weak<Link>),
}

pub(super) struct Agent {
    epoll: OwnedFd,
    wake: OwnedFd,
    watched: Mutex<HashMap<u64, Watchee>>,
    last_token: AtomicU64,
    enlisted: Mutex<Vec<Weak<Qp>>>,
    /// In the order in which they end.
    leases: Mutex<VecDeque<(Instant, Weak<Link>)>>,
    stopping: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Agent {
    pub(super) fn new() -> io::Result<Self> {
        let (epoll, wake) = (
            epoll::create(CreateFlags::CLOEXEC)?,
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        );
        epoll::add(&epoll, &wake, EventData::new_u64(WAKE_TOKEN), EventFlags::IN)?;
        let (watched, last_token, enlisted, leases, stopping, thread) = Default::default();
        Ok(Self { epoll, wake, watched, last_token, enlisted, leases, stopping, thread })
    }

    /// Starts the thread, unless it runs.
    pub(super) fn start(&self, host: &Arc<Host>) -> io::Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let host = host.clone();
            *thread = Some(crate::soft::spawn_unsignalled("rdma-verbs-shm", move || {
                host.agent.run(&host)
            })?);
        }
        Ok(())
    }

    /// Ends the thread, and closes every line that peers have to us.
    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.wake();
        if let Some(thread) = lock(&self.thread).take() {
            // A panic there has been printed already.
            let _ = thread.join();
        }
        for watchee in mem::take(&mut *lock(&self.watched)).into_values() {
            if let Watchee::Client(client) = watchee {
                // A forked child's copy would keep it open.
                let _ = rustix::net::shutdown(&client.socket, rustix::net::Shutdown::Both);
            }
        }
    }

    pub(super) fn new_token(&self) -> u64 {
        self.last_token.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// A listener is edge-triggered, so that running out of descriptors does not spin the agent.
    pub(super) fn watch(&self, socket: impl AsFd, token: u64, watchee: Watchee) -> io::Result<()> {
        let flags = if matches!(watchee, Watchee::Listener(..)) {
            EventFlags::IN | EventFlags::ET
        } else {
            EventFlags::IN
        };
        let mut watched = lock(&self.watched);
        epoll::add(&self.epoll, socket, EventData::new_u64(token), flags)?;
        watched.insert(token, watchee);
        Ok(())
    }

    /// Closing is not enough, as epoll watches a socket until a forked child has closed it too.
    pub(super) fn unwatch(&self, files: impl IntoIterator<Item = impl AsFd>, token: u64) {
        if lock(&self.watched).remove(&token).is_some() {
            files.into_iter().for_each(|file| _ = epoll::delete(&self.epoll, file));
        }
    }

    /// Sizes the lists for this many queue pairs or links, so that the data path never grows them.
    pub(super) fn make_room(&self, count: usize) {
        lock(&self.enlisted).reserve(count);
        lock(&self.leases).reserve(count);
    }

    pub(super) fn enlist(&self, qp: Weak<Qp>) {
        lock(&self.enlisted).push(qp);
        self.wake();
    }

    pub(super) fn start_lease(&self, link: Weak<Link>) {
        lock(&self.leases).push_back((Instant::now() + LEASE, link));
        self.wake();
    }

    fn wake(&self) {
        // It fails only when the count is full, and then the agent is awake.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn run(&self, host: &Host) {
        let _pulse = Pulse::hold(&host.device.pulse);
        let (mut events, mut due) = (Vec::with_capacity(64), Vec::new());
        let mut postponed = BTreeSet::new();
        while !self.stopping.load(Ordering::Acquire) {
            let pause = (!postponed.is_empty()).then_some(ACCEPT_PAUSE);
            let timeout =
                [self.end_leases(), self.tick(&mut due), pause].into_iter().flatten().min();
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            // An interrupted wait is only an early tick.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
            let ready = events.drain(..).map(|event| event.data.u64());
            for token in ready.chain(mem::take(&mut postponed)) {
                self.attend(host, token, &mut postponed);
            }
        }
    }

    fn attend(&self, host: &Host, token: u64, postponed: &mut BTreeSet<u64>) {
        let watchee = lock(&self.watched).get(&token).cloned();
        match watchee {
            None => _ = rustix::io::read(&self.wake, &mut [0; 8]),
            Some(Watchee::Listener(listener, role)) => {
                if !host.accept_all(&listener, &role) {
                    postponed.insert(token);
                }
            }
            Some(Watchee::Client(client)) => {
                if !host.answer(&client) {
                    self.unwatch([&client.socket], token);
                    host.hang_up(&client);
                }
            }
            Some(Watchee::Caller(caller)) => host.bury(caller),
            Some(Watchee::Link(link)) => {
                if let Some(link) = link.upgrade().filter(|link| !link.listen()) {
                    link.stop_listening();
                    host.mend_after(&link);
                }
            }
        }
    }

    /// Returns the time until the next one ends.
    fn end_leases(&self) -> Option<Duration> {
        loop {
            let mut leases = lock(&self.leases);
            if let Some(left) = leases.front()?.0.checked_duration_since(Instant::now()) {
                return Some(left);
            }
            let (_, link) = leases.pop_front()?;
            drop(leases);
            link.upgrade().inspect(|link| link.end_lease());
        }
    }

    /// Returns the time until the next tick.
    fn tick(&self, due: &mut Vec<Weak<Qp>>) -> Option<Duration> {
        due.append(&mut lock(&self.enlisted));
        let waits = due.drain(..).filter_map(|listed| {
            let qp = listed.upgrade()?;
            // Before the tick, so that work which stalls during it enlists the queue pair again.
            qp.ticking.swap(false, Ordering::AcqRel);
            let wait = qp.tick()?;
            if !qp.ticking.swap(true, Ordering::AcqRel) {
                lock(&self.enlisted).push(listed);
            }
            Some(wait)
        });
        waits.min()
    }
}

/// Has the kernel mark a word when this thread dies with its process, as it does a robust mutex.
///
/// It replaces the C library's list for this thread, which locks no robust mutex.
struct Pulse(#[expect(dead_code, reason = "the kernel reads it")] Box<RobustList>);

/// The kernel's `robust_list_head`.
#[repr(C)]
struct RobustList {
    next: *const Self,
    futex_offset: isize,
    pending: *const AtomicU32,
}

impl Pulse {
    fn hold(word: &AtomicU32) -> Self {
        word.store(rustix::thread::gettid().as_raw_pid() as u32, Ordering::Relaxed);
        let mut list = Box::new(RobustList { next: ptr::null(), futex_offset: 0, pending: word });
        list.next = &raw const *list;
        // Where the call is refused, peers still see the sockets close, a moment later.
        set_robust_list(&raw const *list);
        Self(list)
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        set_robust_list(ptr::null());
    }
}

fn set_robust_list(list: *const RobustList) {
    // SAFETY: the kernel uses the list only as the thread exits, and `Pulse` keeps it until it is unset.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) };
}
