//! The system's allocator, with counts.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

static REFUSES: OnceLock<fn(usize) -> bool> = OnceLock::new();

thread_local! {
    /// For each thread, as a provider may have one of its own.
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: a call is refused, or goes to the system's allocator. The provided methods use these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if REFUSES.get().is_some_and(|refuses| refuses(layout.size())) {
            return std::ptr::null_mut();
        }
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { System.dealloc(block, layout) }
    }
}

/// How often `work` allocates or frees on this thread, and what it returns.
pub fn calls_in<T>(work: impl FnOnce() -> T) -> (usize, T) {
    let before = CALLS.get();
    let outcome = work();
    (CALLS.get() - before, outcome)
}

/// From now on an allocation fails if `refuses` says so of its size.
#[allow(dead_code, reason = "one of the programs that share this file needs it")]
pub fn refuse_allocations(refuses: fn(usize) -> bool) {
    REFUSES.set(refuses).expect("it is set once");
}

/// The bytes that the process has allocated and not freed.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Ordering::Relaxed)
}
