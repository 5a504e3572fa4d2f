//! Keeps a forked child out of its parent's connections.
//!
//! A connection ends when its descriptor closes. A child's copy would keep it open after the
//! parent's death, and keep its port taken, so a child closes those copies at once.
#![allow(unsafe_code)]

use crate::process::Process;
use crate::soft::lock;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

static UNINHERITED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static HELD_OVER_FORK: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(lock(&UNINHERITED)));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

extern "C" fn in_child() {
    if let Some(mut descriptors) = HELD_OVER_FORK.take() {
        let inherited = std::mem::take(&mut *descriptors);
        // SAFETY: each belongs to an `Uninherited`, which neither uses nor closes it from now on.
        inherited.iter().for_each(|fd| unsafe { rustix::io::close(*fd) });
        // The allocator may not be ready for use yet.
        std::mem::forget(inherited);
    }
}

/// A descriptor that a forked child does not have.
pub(crate) struct Uninherited {
    fd: RawFd,
    pub(crate) owner: Process,
}

impl Uninherited {
    /// No fork comes between `open` and the record of its descriptor.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are sound at any fork, and take no lock but their own.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let owner = Process::current();
        let mut descriptors = lock(&UNINHERITED);
        let fd = open()?.into_raw_fd();
        descriptors.insert(fd);
        Ok(Self { fd, owner })
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.owner.is_current(), "callers turn a forked child away");
        // SAFETY: in its own process it is open until this is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if self.owner.is_current() {
            let mut descriptors = lock(&UNINHERITED);
            descriptors.remove(&self.fd);
            // SAFETY: it is open, and ours alone.
            unsafe { rustix::io::close(self.fd) };
        }
    }
}
