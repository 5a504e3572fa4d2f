//! The page that the supervisor and the workers share.
#![allow(unsafe_code)]

use crate::tally::{COUNTS, Count, Tally, Totals};
use rdma_verbs::memmap2::MmapRaw;
use rdma_verbs_tests::Result;
use std::fs::File;
use std::mem;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

pub const WORKERS: usize = 3;

/// The worker that is never killed, so that what it leaks adds up.
pub const ELDER: usize = 0;

/// The workers at the two ends of each lane. The first one calls.
pub const LANES: [[usize; 2]; 4] = [[0, 1], [2, 0], [1, 2], [0, 0]];

#[repr(C)]
pub struct Board {
    pub seed: AtomicU64,
    /// The most rounds of a session with short payloads or a listener.
    pub most_rounds: AtomicUsize,
    pub is_rxe: AtomicBool,
    /// No new session connects by address.
    pub shuns_manager: AtomicBool,
    /// A worker is about to report a failure, so its peers say what they saw.
    pub has_failed: AtomicBool,
    /// No new session starts.
    pub is_over: AtomicBool,
    /// The supervisor has counted the kernel's objects, so the workers may exit.
    pub is_dismissed: AtomicBool,
    pub workers: [Worker; WORKERS],
    pub lanes: [Lane; LANES.len()],
    counts: [[AtomicU64; COUNTS]; 3],
}

#[repr(C)]
pub struct Worker {
    /// Goes up when a disturbance of it begins, and again when that ends.
    trouble: AtomicU64,
    address: AtomicU32,
    /// It has taken its baseline, and started its lanes.
    pub has_started: AtomicBool,
    /// It has closed everything, and found no leak.
    pub has_closed: AtomicBool,
}

#[repr(C)]
pub struct Lane {
    pub sessions: AtomicU64,
    /// The seed of the latest one.
    pub session: AtomicU64,
    /// The rounds that passed all of their checks.
    pub rounds: AtomicU64,
}

impl Worker {
    pub fn address(&self) -> Ipv4Addr {
        self.address.load(SeqCst).into()
    }

    pub fn set_address(&self, address: Ipv4Addr) {
        self.address.store(address.into(), SeqCst);
    }
}

impl Board {
    /// Maps the one in `folder` for good, and makes it if there is none.
    pub fn open(folder: &Path) -> Result<&'static Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(folder.join("board"))?;
        file.set_len(size_of::<Self>() as u64)?;
        let mapping = Box::leak(Box::new(MmapRaw::map_raw(&file)?));
        // SAFETY: the mapping is long enough, aligned and never unmapped, and holds only atomics
        // that start as zero.
        Ok(unsafe { &*mapping.as_ptr().cast() })
    }

    /// Moves a tally to a column of the totals.
    pub fn add(&self, column: usize, tally: &mut Tally) {
        for (total, count) in self.counts[column].iter().zip(&mut tally.0) {
            if *count != 0 {
                total.fetch_add(mem::take(count), SeqCst);
            }
        }
    }

    pub fn totals(&self) -> Totals {
        let read = |column: &[AtomicU64; COUNTS]| column.each_ref().map(|n| n.load(SeqCst));
        Totals(self.counts.each_ref().map(|column| Tally(read(column))))
    }

    /// Runs `disturb`, which excuses the failures of sessions that have an end in one of `workers`.
    pub fn disturb(
        &self,
        count: Count,
        workers: &[usize],
        disturb: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mark =
            || workers.iter().for_each(|&n| _ = self.workers[n].trouble.fetch_add(1, SeqCst));
        mark();
        disturb()?;
        mark();
        self.counts[2][count as usize].fetch_add(1, SeqCst);
        Ok(())
    }

    /// Changes whenever a disturbance of the lane begins or ends, and is odd during one.
    pub fn trouble(&self, lane: usize) -> u64 {
        let [a, b] = LANES[lane].map(|n| self.workers[n].trouble.load(SeqCst));
        (a + b) << 1 | (a | b) & 1
    }
}
