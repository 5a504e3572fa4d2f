//! The least time in which one core can tell another anything.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, getppid};

use crate::{mean_nanos, pin};

/// This process stores odd numbers in a word, and a child answers each with the next even one.
pub fn one_way(count: usize, [near, far]: [usize; 2]) -> Result<f64> {
    let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new mapping is zeroed and aligned. It is never unmapped, and only used atomically.
    let word: &AtomicU64 = unsafe {
        mmap_anonymous(None, NonZeroUsize::MIN, rights, MapFlags::MAP_SHARED)?.cast().as_ref()
    };
    let await_value = |value| while word.load(Ordering::Acquire) != value {};
    let parent = Pid::this();
    pin(parent, far)?;
    // SAFETY: this process has one thread.
    if let ForkResult::Child = unsafe { fork() }? {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent {
            for odd in (1..).step_by(2) {
                await_value(odd);
                word.store(odd + 1, Ordering::Release);
            }
        }
        std::process::exit(0);
    }
    pin(parent, near)?;
    let mut even = 0;
    let round_trip = mean_nanos(count, || {
        word.store(even + 1, Ordering::Release);
        even += 2;
        await_value(even);
    });
    Ok(round_trip / 2.0)
}
