//! State that threads and tasks can wait on.
//!
//! Each wait is written once, as a future. A [`Waiter`] runs it on the calling thread or in a runtime.

use crate::lock;
use crate::{Error, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// State with a condition that a descriptor can show.
pub(super) trait Signal {
    fn is_raised(&self) -> bool;
}

#[derive(Default)]
pub(super) struct Watch<S> {
    inner: Mutex<Inner<S>>,
    bell: OnceLock<EventFd>,
}

#[derive(Default)]
struct Inner<S> {
    state: S,
    wakers: BTreeMap<u64, Waker>,
    last_ticket: u64,
    is_rung: bool,
}

impl<S: Signal> Watch<S> {
    /// Looks at the state, or takes from it. Nobody is woken.
    pub(super) fn with<T>(&self, look: impl FnOnce(&mut S) -> T) -> T {
        self.visit(|inner| look(&mut inner.state))
    }

    /// Changes the state, and wakes all who wait.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        let (result, wakers) =
            self.visit(|inner| (change(&mut inner.state), std::mem::take(&mut inner.wakers)));
        wakers.into_values().for_each(Waker::wake);
        result
    }

    /// Waits until `look` gives something. Dropping the future loses nothing.
    pub(super) async fn until<T>(&self, mut look: impl FnMut(&mut S) -> Option<T>) -> T {
        let number = self.visit(|inner| {
            inner.last_ticket += 1;
            inner.last_ticket
        });
        let ticket = Ticket { watch: self, number };
        poll_fn(|task| {
            self.visit(|inner| match look(&mut inner.state) {
                Some(found) => Poll::Ready(found),
                None => {
                    inner.wakers.insert(ticket.number, task.waker().clone());
                    Poll::Pending
                }
            })
        })
        .await
    }

    /// A descriptor that is readable while the signal is raised. It is made on first use.
    pub(super) fn descriptor(&self, verb: &'static str) -> Result<BorrowedFd<'_>> {
        if self.bell.get().is_none() {
            let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .map_err(|errno| Error::os(verb, errno))?;
            self.visit(|_| _ = self.bell.set(bell));
        }
        Ok(self.bell.wait().as_fd())
    }

    fn visit<T>(&self, visit: impl FnOnce(&mut Inner<S>) -> T) -> T {
        let mut inner = lock(&self.inner);
        let result = visit(&mut inner);
        if let Some(bell) = self.bell.get().filter(|_| inner.is_rung != inner.state.is_raised()) {
            inner.is_rung = !inner.is_rung;
            // The count is 0 or 1, so neither call can fail.
            _ = if inner.is_rung { bell.write(1).map(drop) } else { bell.read().map(drop) };
        }
        result
    }
}

/// Takes a waker back when its future is dropped.
struct Ticket<'a, S> {
    watch: &'a Watch<S>,
    number: u64,
}

impl<S> Drop for Ticket<'_, S> {
    fn drop(&mut self) {
        let _waker = lock(&self.watch.inner).wakers.remove(&self.number);
    }
}

/// A way to wait.
pub(crate) trait Waiter {
    /// Waits for a future. `None` means that the time ran out.
    async fn within<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T>;
    /// Runs something that may block.
    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T;
}

/// Waits by putting the calling thread to sleep.
pub(super) struct Blocking;

impl Waiter for Blocking {
    async fn within<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
        block_within(Some(timeout), future)
    }

    async fn offload<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn block_within<T>(
    timeout: Option<Duration>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let end = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), pin!(future));
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(result);
        }
        match end {
            Some(end) => thread::park_timeout(end.checked_duration_since(Instant::now())?),
            None => thread::park(),
        }
    }
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_within(None, future).expect("there is no timeout")
}
