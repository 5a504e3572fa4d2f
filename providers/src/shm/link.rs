//! A context's line to another context: its memory, and whether it is still there.

use super::agent::{Agent, Watchee};
use super::arena;
use super::channel::Bell;
use super::layout::{Atomics, Board, DeviceBlock, Shape, Shared};
use super::lock;
use super::message::{self, Description, KNOCK, Request};
use super::pool_block::PoolBlock;
use super::weak_map::WeakMap;
use crate::process::Process;
use crate::soft::Grant;
use memmap2::MmapRaw;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long work goes on without word from the peer's agent. After that the peer counts as stopped.
pub(super) const LEASE: Duration = Duration::from_millis(500);
/// Windows up to this length are faulted in when they are mapped, which is many times cheaper.
const POPULATE_BYTES: u64 = 64 << 20;

/// At this many windows, those that no queue pair is using are unmapped.
const MAX_WINDOWS: usize = 4096;

/// A knock was sent within the lease.
const FRESH: u32 = 0;
/// The lease has run out. The next request knocks, so an idle link needs no timer.
const STALE: u32 = 1;
/// A knock has gone unanswered for a whole lease.
const SILENT: u32 = 2;
/// The peer has closed its socket.
const GONE: u32 = 3;

/// When a window's pages are faulted in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(super) enum Paging {
    OnUse,
    /// Only under a busy mark. Without one the peer may free the memory meanwhile, and the pages
    /// would come back with nobody to free them again.
    Ahead,
}

struct Window {
    /// That of its registration.
    serial: u64,
    paging: Paging,
    mapping: Arc<MmapRaw>,
}

pub(super) struct Link {
    standing: AtomicU32,
    pub(super) device: Shared<DeviceBlock>,
    /// The peer is in this process, so its addresses are ours.
    pub(super) is_local: bool,
    /// The peer's pid, if it is visible from here.
    pub(super) pid: Option<Pid>,
    /// The kernel has refused to copy between the two processes.
    pub(super) copy_forbidden: AtomicBool,
    pub(super) arena: OwnedFd,
    socket: OwnedFd,
    pidfd: Option<OwnedFd>,
    contact: Mutex<Contact>,
    /// The latest window for each slot of the peer's key table.
    windows: Mutex<HashMap<usize, Window>>,
    bells: WeakMap<Bell>,
    pools: WeakMap<PoolBlock>,
    agent: Arc<Agent>,
    token: u64,
    owner: Process,
    this: Weak<Self>,
}

#[derive(Clone, Copy, Default)]
struct Contact {
    /// When the oldest knock that is unanswered was sent.
    asked: Option<Instant>,
    /// When the last answered one was. The peer has run since then.
    confirmed: Option<Instant>,
}

impl Link {
    pub(super) fn new(
        agent: &Arc<Agent>,
        socket: OwnedFd,
        pid: Option<Pid>,
        arena: OwnedFd,
        description: &Description,
        is_local: bool,
    ) -> io::Result<Arc<Self>> {
        let device = map_shared(&arena, description.device_offset)?;

        let link = Arc::new_cyclic(|this| Self {
            standing: AtomicU32::new(STALE),
            device,
            is_local,
            pid,
            copy_forbidden: AtomicBool::new(false),
            arena,
            socket,
            pidfd: pid
                .filter(|_| !is_local)
                .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()),
            contact: Mutex::default(),
            windows: Mutex::default(),
            bells: WeakMap::default(),
            pools: WeakMap::default(),
            agent: agent.clone(),
            token: agent.new_token(),
            owner: Process::current(),
            this: this.clone(),
        });
        for file in link.files() {
            agent.watch(file, link.token, Watchee::Link(link.this.clone()))?;
        }
        Ok(link)
    }

    /// Whether work may go to the peer without more ado.
    #[inline(always)]
    pub(super) fn is_fresh(&self) -> bool {
        self.death_mark() | self.standing.load(Ordering::Relaxed) == FRESH
    }

    /// Whether the peer is known to have died or closed its device.
    pub(super) fn is_gone(&self) -> bool {
        self.death_mark() != 0 || self.standing.load(Ordering::Relaxed) == GONE
    }

    /// Has the peer look for what this sender has left in its memory.
    #[cold]
    pub(super) fn alert(&self) {
        // A swap, so that the owner acquires what every sender before us has left too.
        self.device.attention.swap(1, Ordering::Release);
        self.knock(0);
    }

    /// The kernel sets it before the death can be waited for.
    #[inline(always)]
    fn death_mark(&self) -> u32 {
        self.device.pulse.load(Ordering::Relaxed) & libc::FUTEX_OWNER_DIED
    }

    /// Starts a new lease if that is all that the link lacks, and says whether it is fresh now.
    #[cold]
    pub(super) fn renew(&self) -> bool {
        if self
            .standing
            .compare_exchange(STALE, FRESH, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
        {
            self.knock(0);
            // A process that is running this needs no proof that it runs.
            if !self.is_local {
                self.agent.start_lease(self.this.clone());
            }
        }
        self.is_fresh()
    }

    /// Asks the peer's agent for an answer, and to serve a queue pair's mailbox first. It returns
    /// `false` if the knock could not be sent.
    pub(super) fn knock(&self, qp_number: u32) -> bool {
        let mut contact = lock(&self.contact);
        let (now, sent) =
            (Instant::now(), message::send(&self.socket, &Request::new(KNOCK, qp_number), &[]));
        match sent {
            // A full socket holds earlier knocks, whose answers serve as well.
            Ok(()) | Err(Errno::AGAIN) => _ = contact.asked.get_or_insert(now),
            Err(Errno::PIPE | Errno::CONNRESET) => self.standing.store(GONE, Ordering::Relaxed),
            Err(_) => {}
        }
        sent.is_ok()
    }

    /// Whether the peer's agent has answered since `moment`. If not, it is asked to.
    pub(super) fn confirm_alive(&self, moment: Instant) -> bool {
        let Contact { asked, confirmed } = *lock(&self.contact);
        let is_confirmed = confirmed >= Some(moment);
        if !is_confirmed && asked.is_none() {
            self.knock(0);
        }
        is_confirmed
    }

    /// Run by the agent when the lease is over.
    pub(super) fn end_lease(&self) {
        self.listen();
        let contact = lock(&self.contact);
        let unanswered = contact.asked.is_some_and(|asked| asked.elapsed() >= LEASE);
        let standing = if unanswered { SILENT } else { STALE };
        let _ =
            self.standing.compare_exchange(FRESH, standing, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Run by the agent: takes in the peer's answers. It returns `false` once the peer has gone.
    pub(super) fn listen(&self) -> bool {
        loop {
            match message::receive::<Request>(&self.socket, RecvFlags::DONTWAIT) {
                Ok(_) => {
                    let mut contact = lock(&self.contact);
                    contact.confirmed = contact.asked.take().or(contact.confirmed);
                    let _ = self.standing.compare_exchange(
                        SILENT,
                        STALE,
                        Ordering::Relaxed,
                        Ordering::Relaxed,
                    );
                }
                Err(Errno::AGAIN) if !self.is_dead() => return true,
                Err(_) => {
                    self.standing.store(GONE, Ordering::Relaxed);
                    return false;
                }
            }
        }
    }

    pub(super) fn stop_listening(&self) {
        self.agent.unwatch(self.files(), self.token);
    }

    /// The pidfd tells of a death even if a forked child keeps the peer's socket open.
    fn files(&self) -> impl Iterator<Item = &OwnedFd> {
        [&self.socket].into_iter().chain(&self.pidfd)
    }

    /// Whether no thread of the peer can ever run its code again.
    pub(super) fn is_dead(&self) -> bool {
        let Some(pidfd) = &self.pidfd else {
            return !self.is_local && self.standing.load(Ordering::Relaxed) == GONE;
        };
        poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()))
            .is_ok_and(|ready| ready > 0)
    }

    /// A mapping of a registration that lies in the peer's arena. `slot` names its key's entry.
    pub(super) fn window(
        &self,
        slot: usize,
        grant: &Grant,
        paging: Paging,
    ) -> io::Result<Arc<MmapRaw>> {
        let mut windows = lock(&self.windows);
        let serves = |window: &&Window| window.serial == grant.serial && window.paging >= paging;
        if let Some(window) = windows.get(&slot).filter(serves) {
            return Ok(window.mapping.clone());
        }
        let length = usize::try_from(grant.length).map_err(io::Error::other)?;
        let populate = paging == Paging::Ahead && grant.length <= POPULATE_BYTES;
        let mapping = Arc::new(arena::map_window(&self.arena, grant.place, length, populate)?);
        if windows.len() >= MAX_WINDOWS {
            windows.retain(|_, window| Arc::strong_count(&window.mapping) > 1);
        }
        windows.insert(slot, Window { serial: grant.serial, paging, mapping: mapping.clone() });
        Ok(mapping)
    }

    /// One of the peer's completion queues. Its queue pairs share one mapping and one descriptor here.
    pub(super) fn bell(&self, offset: u64, channel: Option<OwnedFd>) -> io::Result<Arc<Bell>> {
        self.bells.get_or_make(offset, || {
            let board = map_shared::<Board>(&self.arena, offset)?;
            Ok(Arc::new(Bell { board, channel: channel.map(Arc::new) }))
        })
    }

    /// One of the peer's pools. Its queue pairs share one mapping here.
    pub(super) fn pool(&self, offset: u64, shape: Shape) -> io::Result<Arc<PoolBlock>> {
        self.pools.get_or_make(offset, || {
            let bytes = PoolBlock::bytes(shape.checked().ok_or(io::ErrorKind::InvalidData)?);
            let window = arena::map_window(&self.arena, offset, bytes, false)?;
            Ok(Arc::new(PoolBlock::new(window.into(), shape).ok_or(io::ErrorKind::InvalidData)?))
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.stop_listening();
        }
    }
}

fn map_shared<T: Atomics>(arena: &OwnedFd, offset: u64) -> io::Result<Shared<T>> {
    let window = arena::map_window(arena, offset, size_of::<T>(), false)?;
    Shared::new(window.into()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
