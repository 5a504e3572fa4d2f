//! Memory that stops its process when it is read, so that a sender is caught holding a receive.
#![allow(unsafe_code)]

use anyhow::ensure;
use nix::sys::signal::{SigHandler, Signal, signal};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, ProtectionDomain, Region};
use rdma_verbs_tests::*;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

pub const LENGTH: usize = 1000;

static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());

extern "C" fn stop_here(_: libc::c_int) {
    // SAFETY: both are system calls, and the page is the snare's own.
    unsafe {
        libc::raise(libc::SIGSTOP);
        libc::mprotect(PAGE.load(Ordering::Relaxed), LENGTH, libc::PROT_READ);
    }
}

/// What the snare holds.
pub fn bait() -> Vec<u8> {
    pattern(7, LENGTH)
}

/// The first read of it stops the process, and goes on when the process does.
pub fn snare(pd: &ProtectionDomain) -> Result<Region> {
    let mut mapping = MmapMut::map_anon(LENGTH)?;
    mapping.copy_from_slice(&bait());
    let page = mapping.as_mut_ptr().cast();
    PAGE.store(page, Ordering::Relaxed);
    let region = rdma_verbs::Memory::from(mapping).into_region(pd, Access::empty());
    let region = region.map_err(|rejected| rejected.error)?;
    // SAFETY: the handler makes the page readable again, and a region lends no references.
    unsafe {
        signal(Signal::SIGSEGV, SigHandler::Handler(stop_here))?;
        ensure!(libc::mprotect(page, LENGTH, libc::PROT_NONE) == 0, "mprotect failed");
    }
    Ok(region)
}
