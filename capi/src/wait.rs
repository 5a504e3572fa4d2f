//! Waiting for events as a `read` of rdma-core's descriptors does, and for their acknowledgement.

use crate::boundary::{guard, set_errno};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::{Condvar, Mutex};
use rdma_verbs::{Error, Result};
use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Weak;

unsafe extern "C-unwind" {
    /// It unwinds when the thread is cancelled.
    fn poll(watched: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// A descriptor that is readable when a provider's is. Its `O_NONBLOCK` is the program's to set.
pub struct Mirror(Epoll);

impl Mirror {
    pub fn of(verb: &'static str, fd: BorrowedFd<'_>) -> Result<Self> {
        let watch =
            |epoll: Epoll| epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map(|()| epoll);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).and_then(watch);
        epoll.map(Self).map_err(|errno| Error::os(verb, errno))
    }

    pub fn fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}

/// Calls `take` until it gives an event, and sleeps on `fd` between calls unless that is non-blocking.
///
/// Programs cancel a thread that sleeps here, or destroy `source` under it, and then it sleeps on as
/// it would in rdma-core. So while it sleeps, neither it nor its callers own anything to drop.
pub fn next_event<S, E>(
    source: Weak<S>,
    fd: RawFd,
    take: impl Copy + Fn(&S) -> Result<Option<E>>,
) -> Result<E, c_int> {
    let source = ManuallyDrop::new(source);
    let outcome = loop {
        let mut watched = libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 };
        let attempt = || {
            let Some(source) = source.upgrade() else { return Ok(None) };
            watched.fd = fd;
            take(&source)
        };
        if let Some(outcome) = guard(attempt).transpose() {
            break outcome;
        }
        // SAFETY: it only reads flags.
        if watched.fd >= 0 && unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
            break Err(libc::EAGAIN);
        }
        // SAFETY: it points to one entry.
        if unsafe { poll(&mut watched, 1, -1) } < 0 {
            let errno = Errno::last_raw();
            if errno != libc::EINTR || a_handler_interrupts() {
                break Err(errno);
            }
        }
    };
    drop(ManuallyDrop::into_inner(source));
    outcome.map_err(set_errno)
}

/// `read` goes on after a handler with `SA_RESTART`, but `poll` never does, nor tells which signal came.
fn a_handler_interrupts() -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    const FAULTS: [c_int; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
    (1..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal)).any(|signal| {
        // SAFETY: all zeros is the default action, and the call only reads the present one.
        let action = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        };
        ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_RESTART == 0
    })
}

/// The events that name an object, and that the program has not acknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u64>,
    changed: Condvar,
}

impl Unacknowledged {
    pub fn add(&self) {
        *self.count.lock() += 1;
    }

    pub fn acknowledge(&self, events: u32) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events.into());
        self.changed.notify_all();
    }

    pub fn wait_for_none(&self) {
        self.changed.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}
