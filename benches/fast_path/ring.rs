//! Watches a completion ring from outside, so that waiting for the kernel takes no poll.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use anyhow::{Context, Result, ensure};
use rdma_verbs_sys::rxe::QueueHeader;
use rdma_verbs_sys::siw::Cqe;

use crate::side::BATCH;

const PATIENCE: Duration = Duration::from_secs(30);

/// A ring, and the entries that have been waited for.
pub enum Watch {
    Rxe(*mut QueueHeader, usize),
    Siw(*mut Cqe, usize),
}

impl Watch {
    /// Calls `open`, and watches the first ring that it creates.
    pub fn first_ring_of<T>(is_siw: bool, open: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let before = mapped_rings()?;
        let opened = open()?;
        let after = mapped_rings()?;
        let (_, address) = after.difference(&before).next().context("no ring was mapped")?;
        let ring = ptr::with_exposed_provenance_mut::<u8>(*address);
        Ok((opened, if is_siw { Self::Siw(ring.cast(), 0) } else { Self::Rxe(ring.cast(), 0) }))
    }

    /// Returns once the ring has had `entries` more than at the last wait. Those from before then
    /// have been polled, and the newest of these has not.
    ///
    /// # Safety
    ///
    /// The ring is still mapped, and was made for `2 * BATCH` entries.
    pub unsafe fn wait_for(&mut self, entries: usize) -> Result<()> {
        let (Self::Rxe(_, total) | Self::Siw(_, total)) = self;
        *total += entries;
        let start = Instant::now();
        // SAFETY: the caller's contract is passed on.
        while !unsafe { self.has_had(entries) } {
            ensure!(start.elapsed() < PATIENCE, "{entries} completions did not come");
            thread::yield_now();
        }
        Ok(())
    }

    unsafe fn has_had(&self, entries: usize) -> bool {
        match *self {
            // SAFETY: the header is mapped, its mask never changes, and its indices are atomic.
            Self::Rxe(header, total) => unsafe {
                let produced = AtomicU32::from_ptr(&raw mut (*header).producer_index);
                produced.load(Ordering::Acquire) == total as u32 & (*header).index_mask
            },
            Self::Siw(..) if entries == 0 => true,
            // SAFETY: the entry lies in the ring, and its flags are atomic.
            Self::Siw(ring, total) => unsafe {
                let newest = ring.add((total - 1) % (2 * BATCH));
                AtomicU8::from_ptr(&raw mut (*newest).flags).load(Ordering::Acquire) != 0
            },
        }
    }
}

/// The file offset and the address of each ring. A context's later ring has a higher offset.
fn mapped_rings() -> Result<BTreeSet<(usize, usize)>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let rings = maps.lines().filter(|line| line.contains("/dev/infiniband/uverbs")).map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        let start = fields[0].split('-').next().unwrap_or_default();
        Ok((usize::from_str_radix(fields[2], 16)?, usize::from_str_radix(start, 16)?))
    });
    rings.collect()
}
