//! An end's registered memory, and where each message lies in it.

use super::end::is_iwarp;
use super::options::{Measure, Operation, Options, WORD};
use anyhow::{Context, Result};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, ProtectionDomain, Region};

const CACHE_LINE: usize = 64;
/// What `--verify` spreads messages over, unless they are too large. It suits the usual limit on
/// locked memory.
const SPREAD_BYTES: usize = 2 << 20;

/// Normally every message uses the same bytes. With `--verify`, each one of a round has its own.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The places for each queue pair's messages, with `--verify`.
    pub slots: Option<u64>,
    stride: usize,
}

impl Layout {
    pub fn new(options: &Options, size: usize) -> Self {
        let stride = size.max(WORD).next_multiple_of(CACHE_LINE);
        let slots = (SPREAD_BYTES / stride / options.qps as usize).clamp(2, 1024);
        Self { slots: options.verify.then_some(slots as u64), stride }
    }

    fn bytes(&self, lanes: u32) -> usize {
        self.slots.map_or(1, |slots| slots as usize * lanes as usize) * self.stride
    }

    /// Where the message of this number lies, on this queue pair, if messages are spread.
    #[inline(always)]
    pub fn place(&self, lane: u32, message: u64) -> Option<usize> {
        let slots = self.slots?;
        std::hint::cold_path();
        Some((u64::from(lane) * slots + message % slots) as usize * self.stride)
    }
}

pub struct Memory {
    /// The source of sends and writes, and the target of the peer's reads and atomics.
    pub outbox: Region,
    /// Where receives, the peer's writes, reads and the results of atomics land.
    pub inbox: Region,
    /// On iWARP, where the reads land that follow a round of writes.
    pub probe: Option<Region>,
}

impl Memory {
    pub fn new(pd: &ProtectionDomain, options: &Options) -> Result<Self> {
        let needed = |size| Layout::new(options, size).bytes(options.qps);
        let length = options.sizes().into_iter().map(needed).max().unwrap_or(0);
        let region = |access| -> Result<Region> {
            let mut memory = match options.foreign {
                true => MmapMut::map_anon(length)?.into(),
                false => pd.alloc_memory(length)?,
            };
            // Pages that were never written would all be one page, and always in the cache.
            memory.fill(1);
            Ok(memory.into_region(pd, access).map_err(|rejected| rejected.error)?)
        };
        let region = |access| {
            region(access).with_context(|| format!("no room for {length} bytes of messages (-s)"))
        };
        let probes = is_iwarp(pd.context())
            && (options.operation, options.measure) == (Operation::Write, Measure::Bw);
        let probe = probes.then(|| pd.region(WORD, Access::REMOTE_WRITE)).transpose()?;
        let (outbox, inbox) = match options.operation {
            Operation::Send => (Access::empty(), Access::empty()),
            Operation::Write if probes => {
                (Access::empty(), Access::REMOTE_WRITE | Access::REMOTE_READ)
            }
            Operation::Write => (Access::empty(), Access::REMOTE_WRITE),
            // iWARP answers a read with a write.
            Operation::Read if is_iwarp(pd.context()) => {
                (Access::REMOTE_READ, Access::REMOTE_WRITE)
            }
            Operation::Read => (Access::REMOTE_READ, Access::empty()),
            Operation::Atomic => (Access::REMOTE_ATOMIC, Access::empty()),
        };
        Ok(Self { outbox: region(outbox)?, inbox: region(inbox)?, probe })
    }

    /// What the peer's requests aim at. Sends aim at nothing.
    pub fn target(&self, operation: Operation) -> Option<&Region> {
        match operation {
            Operation::Send => None,
            Operation::Write => Some(&self.inbox),
            Operation::Read | Operation::Atomic => Some(&self.outbox),
        }
    }
}

/// The last byte of a message in `write lat`: never 0, and never that of the message before.
#[inline(always)]
pub fn mark(message: u64) -> u8 {
    message as u8 | 0x80
}
