//! Memory that stops its process when it is touched, so that the process is caught in a copy.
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
        let page = PAGE.swap(ptr::null_mut(), Ordering::Relaxed);
        libc::mprotect(page, LENGTH, libc::PROT_READ | libc::PROT_WRITE);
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

    let region = rdma_verbs::Memory::from(mapping).into_region(pd, Access::empty());
    let region = region.map_err(|rejected| rejected.error)?;
    lay(&region).map(|()| region)
}

/// Makes a snare of the page that `region` starts with, for this process alone.
pub fn lay(region: &Region) -> Result<()> {
    let page = region.as_ptr().cast();
    PAGE.store(page, Ordering::Relaxed);
    // SAFETY: the handler makes the page usable again, and a region lends no references.
    unsafe {
        signal(Signal::SIGSEGV, SigHandler::Handler(stop_here))?;
        ensure!(libc::mprotect(page, LENGTH, libc::PROT_NONE) == 0, "mprotect failed");
    }
    Ok(())
}

pub fn has_sprung() -> bool {
    PAGE.load(Ordering::Relaxed).is_null()
}
