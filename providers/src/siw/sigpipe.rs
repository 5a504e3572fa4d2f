//! Keeps siw from killing the process.
//!
//! The driver transmits inside its caller's system call, without `MSG_NOSIGNAL`. If the peer has
//! gone, the calling thread gets SIGPIPE. Masking it would add system calls to every doorbell. So
//! where the signal has its default action, a handler takes that over: it lets the driver's signal
//! pass, and any other ends the process as before.
#![allow(unsafe_code)]

use libc::{SIG_DFL, SIGPIPE, c_int, sighandler_t};
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::{mem, ptr};

thread_local! {
    static IN_DRIVER: AtomicBool = const { AtomicBool::new(false) };
}

/// Runs a system call in which siw may transmit, and survives the SIGPIPE that it may raise.
pub(crate) fn without_sigpipe<T>(call: impl FnOnce() -> T) -> T {
    take_over();
    expecting(call)
}

/// [`without_sigpipe`] for the data path, where [`take_over`] has run before.
#[inline(always)]
pub(crate) fn expecting<T>(call: impl FnOnce() -> T) -> T {
    // The signal is for this thread, and is handled as the call returns.
    IN_DRIVER.with(|flag| flag.store(true, Ordering::Relaxed));
    compiler_fence(Ordering::SeqCst);
    let outcome = call();
    compiler_fence(Ordering::SeqCst);
    IN_DRIVER.with(|flag| flag.store(false, Ordering::Relaxed));
    outcome
}

/// Installs the handler, unless the program ignores or handles the signal itself.
pub(crate) fn take_over() {
    if action() == SIG_DFL {
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(SIGPIPE, handler()) };
    }
}

fn action() -> sighandler_t {
    // SAFETY: zero is valid for every field, and the call only fills them in.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGPIPE, ptr::null(), &raw mut current);
        current.sa_sigaction
    }
}

/// Never inlined, so that it gives one address.
#[inline(never)]
fn handler() -> sighandler_t {
    extern "C" fn on_sigpipe(_: c_int) {
        // A handler that the program installs later may call this one, and wants no default action.
        if !IN_DRIVER.with(|flag| flag.load(Ordering::Relaxed)) && action() == handler() {
            // SAFETY: both calls are safe in a handler. The signal arrives once this one returns.
            unsafe {
                libc::signal(SIGPIPE, SIG_DFL);
                libc::raise(SIGPIPE);
            }
        }
    }
    on_sigpipe as *const () as sighandler_t
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait status of a child that starts with the default action, and exits after `run`.
    fn status_after(run: fn()) -> c_int {
        // SAFETY: the child makes only system calls, with no lock and no allocation.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::signal(SIGPIPE, SIG_DFL);
                run();
                libc::_exit(0);
            }
            let mut status = 0;
            assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
            status
        }
    }

    fn raise() {
        // SAFETY: it has no arguments to be wrong.
        unsafe { libc::raise(SIGPIPE) };
    }

    #[test]
    fn only_the_drivers_signal_is_survived() {
        assert_eq!(status_after(|| without_sigpipe(raise)), 0);
        let status = status_after(|| {
            without_sigpipe(raise);
            raise();
        });
        assert_eq!(libc::WTERMSIG(status), SIGPIPE);
    }
}
