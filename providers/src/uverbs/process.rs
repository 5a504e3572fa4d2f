//! Tells the process that opened a device from its forked children.
#![allow(unsafe_code)]

use memmap2::MmapMut;
use rustix::mm::{Advice, madvise};
use std::io;

/// A mark in a page that the kernel blanks for every child.
///
/// Unlike a comparison of process ids, it costs no system call, and neither a reused id nor a pid
/// namespace fools it.
pub(super) struct Owner(MmapMut);

impl Owner {
    pub(super) fn this_process() -> io::Result<Self> {
        let mut page = MmapMut::map_anon(1)?;
        // SAFETY: the page is ours alone, and zero is as valid in it as one.
        unsafe { madvise(page.as_mut_ptr().cast(), page.len(), Advice::LinuxWipeOnFork) }?;
        page[0] = 1;
        Ok(Self(page))
    }

    pub(super) fn is_this_process(&self) -> bool {
        // SAFETY: the byte is mapped. The read is volatile, as `fork` changes it unseen.
        unsafe { self.0.as_ptr().read_volatile() != 0 }
    }
}
