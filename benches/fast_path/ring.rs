//! Watches a completion ring from outside, so that waiting for the kernel takes no poll.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use anyhow::{Context, Result, ensure};
use rdma_verbs_sys::rxe::QueueHeader;

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Watch(*mut QueueHeader);

impl Watch {
    /// Calls `open`, and watches the first ring that it creates.
    pub fn first_ring_of<T>(open: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let before = mapped_rings()?;
        let opened = open()?;
        let after = mapped_rings()?;
        let (_, address) = after.difference(&before).next().context("no ring was mapped")?;
        Ok((opened, Self(ptr::with_exposed_provenance_mut(*address))))
    }

    /// Returns once the ring holds exactly `entries`.
    ///
    /// # Safety
    ///
    /// The ring is still mapped.
    pub unsafe fn wait_for(&self, entries: usize) -> Result<()> {
        // SAFETY: the header is mapped, its mask never changes, and its indices are atomic.
        let (mask, producer, consumer) = unsafe {
            let producer = AtomicU32::from_ptr(&raw mut (*self.0).producer_index);
            ((*self.0).index_mask, producer, AtomicU32::from_ptr(&raw mut (*self.0).consumer_index))
        };
        let consumed = consumer.load(Ordering::Relaxed);
        let start = Instant::now();
        loop {
            let held = producer.load(Ordering::Acquire).wrapping_sub(consumed) & mask;
            if held as usize == entries {
                return Ok(());
            }
            ensure!(start.elapsed() < PATIENCE, "{held} completions came instead of {entries}");
            thread::yield_now();
        }
    }
}

/// The file offset and the address of each ring. rxe gives a later ring a higher offset.
fn mapped_rings() -> Result<BTreeSet<(usize, usize)>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let rings = maps.lines().filter(|line| line.contains("/dev/infiniband/uverbs")).map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        let start = fields[0].split('-').next().unwrap_or_default();
        Ok((usize::from_str_radix(fields[2], 16)?, usize::from_str_radix(start, 16)?))
    });
    rings.collect()
}
