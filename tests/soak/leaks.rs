//! What a worker holds, before its sessions and after them.
#![allow(unsafe_code)]

use anyhow::Context;
use rdma_verbs_tests::{Resources, Result, await_while};
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs};

/// What tables that keep their capacity, and what is made on first use, may add. These do not grow
/// with the length of a run.
const SPARE_DESCRIPTORS: usize = 0;
const SPARE_MAPPINGS: usize = 8;
const SPARE_HEAP_KIB: usize = 256;
const SPARE_SHARED_KIB: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Holdings {
    resources: Resources,
    threads: usize,
    heap_kib: usize,
    /// The pages of its memory files, which outlast their mappings.
    shared_kib: u64,
}

fn descriptors() -> Result<impl Iterator<Item = (fs::DirEntry, String)>> {
    Ok(fs::read_dir("/proc/self/fd")?.filter_map(|entry| {
        let entry = entry.ok()?;
        let target = fs::read_link(entry.path()).ok()?.to_string_lossy().into_owned();
        Some((entry, target))
    }))
}

impl Holdings {
    pub fn now() -> Result<Self> {
        let files = descriptors()?.filter(|(_, target)| target.starts_with("/memfd:"));
        let blocks = files.filter_map(|(entry, _)| Some(fs::metadata(entry.path()).ok()?.blocks()));
        let (shared_kib, resources) = (blocks.sum::<u64>() / 2, Resources::now()?);
        let threads = fs::read_dir("/proc/self/task")?.count();
        // SAFETY: it only reads the allocator's counts, under that one's locks.
        let heap = unsafe { libc::mallinfo2() };
        Ok(Self { resources, threads, heap_kib: (heap.uordblks + heap.hblkhd) / 1024, shared_kib })
    }

    fn covers(&self, later: &Self) -> bool {
        later.resources.descriptors <= self.resources.descriptors + SPARE_DESCRIPTORS
            && later.resources.mappings <= self.resources.mappings + SPARE_MAPPINGS
            && later.resources.pinned_kib <= self.resources.pinned_kib
            && later.threads <= self.threads
            && later.heap_kib <= self.heap_kib + SPARE_HEAP_KIB
            && later.shared_kib <= self.shared_kib + SPARE_SHARED_KIB
    }

    /// Waits until the process holds no more than this, as background threads let go last.
    pub fn await_return(&self) -> Result<Self> {
        let outcome = await_while(|| Ok(!self.covers(&Self::now()?)));
        let (now, open) = (Self::now()?, descriptors()?.map(|(_, target)| target));
        let open: Vec<_> = open.collect();
        outcome
            .with_context(|| format!("a leak: it held {self}, and now holds {now}: {open:?}"))?;
        Ok(now)
    }
}

impl fmt::Display for Holdings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resources, threads, heap_kib, shared_kib } = self;
        let Resources { descriptors, mappings, mapped_bytes, pinned_kib } = resources;
        write!(
            f,
            "{descriptors} descriptors, {threads} threads, {mappings} mappings of {} KiB, \
             {heap_kib} KiB of heap, {shared_kib} KiB shared and {pinned_kib} KiB pinned",
            mapped_bytes / 1024
        )
    }
}
