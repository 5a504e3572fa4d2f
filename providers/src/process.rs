//! Tells the process that made an object from its forked children.
#![allow(unsafe_code)]

use crate::contract::{Error, Result};
use memmap2::MmapMut;
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use std::alloc::{Layout, handle_alloc_error};
use std::io;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

/// The process that made an object.
///
/// Unlike a process id it costs no system call, and neither a reused id nor a pid namespace fools it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The one that calls.
    pub fn current() -> Self {
        /// A child inherits it, and so takes a number that none of its ancestors has.
        static LAST: AtomicU64 = AtomicU64::new(0);
        let mark = mark();
        if mark.load(Ordering::Acquire) == 0 {
            let fresh = LAST.fetch_add(1, Ordering::Relaxed) + 1;
            let _ = mark.compare_exchange(0, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
        Self(mark.load(Ordering::Relaxed))
    }

    /// Maps the page that [`current`](Self::current) needs, where a failure can still be an error.
    pub fn prepare(verb: &'static str) -> Result<()> {
        try_mark().map(drop).map_err(|cause| Error::os(verb, cause))
    }

    /// Whether it is the one that calls.
    pub fn is_current(self) -> bool {
        self == Self::current()
    }

    /// Refuses a verb in a forked child, before it takes a lock that was held at the fork.
    pub fn check(self, verb: &'static str) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::forked(verb)) }
    }
}

fn mark() -> &'static AtomicU64 {
    try_mark().unwrap_or_else(|_| handle_alloc_error(Layout::new::<AtomicU64>()))
}

/// A word that the kernel blanks for every child, even one that runs no `atfork` handlers.
fn try_mark() -> io::Result<&'static AtomicU64> {
    // Not a `OnceLock`, which a fork could leave locked.
    static MARK: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let known = MARK.load(Ordering::Acquire);
        // SAFETY: a page that has been published is never unmapped.
        if let Some(mark) = unsafe { known.as_ref() } {
            return Ok(mark);
        }
        let mut page = MmapMut::map_anon(size_of::<AtomicU64>())?;
        let fresh = page.as_mut_ptr();
        // Where this is refused no device opens, as a context's gates need the same advice.
        // SAFETY: the page is ours alone, and zero is valid in it.
        let advised = unsafe { madvise(fresh.cast(), page.len(), Advice::LinuxWipeOnFork) };
        if let Err(errno @ (Errno::NOMEM | Errno::AGAIN)) = advised {
            return Err(errno.into());
        }
        if MARK.compare_exchange(known, fresh.cast(), Ordering::AcqRel, Ordering::Acquire).is_ok() {
            std::mem::forget(page);
        }
    }
}

/// A static value that starts afresh in a forked child, whatever locks were held at the fork.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    /// One that has no value yet.
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: a value that has been published is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|(by, _)| by.is_current()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it came from a box, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
