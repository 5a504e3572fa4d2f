//! Everything that a failed set-up could leak.

use crate::counter::live_bytes;
use anyhow::{Context, bail};
use rdma_verbs::Device;
use rdma_verbs_tests::programs::{run, system};
use rdma_verbs_tests::*;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

/// A table or a cache grows now and then, but a leak grows every time.
const REPEATS: usize = 6;
const SETTLING: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holdings {
    heap_bytes: usize,
    resources: Resources,
    threads: usize,
}

impl Holdings {
    fn now() -> Result<Self> {
        let (resources, threads) = (Resources::now()?, fs::read_dir("/proc/self/task")?.count());
        Ok(Self { heap_bytes: live_bytes(), resources, threads })
    }

    /// Waits until the library's threads have let go of what they will.
    pub fn at_rest() -> Result<Self> {
        let mut last = Self::now()?;
        await_while(|| {
            thread::sleep(SETTLING);
            Ok(std::mem::replace(&mut last, Self::now()?) != last)
        })?;
        Ok(last)
    }

    /// Those that no cache explains.
    fn has_more_handles(&self, other: &Self) -> bool {
        self.threads > other.threads
            || self.resources.descriptors > other.resources.descriptors
            || self.resources.pinned_kib > other.resources.pinned_kib
    }

    /// Checks that `work`, which says what it did, leaves no more than these.
    pub fn assert_kept_by(&mut self, mut work: impl FnMut() -> Result<String>) -> Result<()> {
        let (first, mut done) = (*self, String::with_capacity(256));
        for _ in 0..REPEATS {
            work()?.clone_into(&mut done);
            let (start, mut now) = (Instant::now(), *self);
            let mut is_within = false;
            await_while(|| {
                now = Self::now()?;
                now.heap_bytes -= done.capacity();
                is_within =
                    now.heap_bytes <= self.heap_bytes && now.resources.is_within(&self.resources);
                Ok(now.has_more_handles(self) || !is_within && start.elapsed() < SETTLING)
            })
            .with_context(|| format!("{done} leaves {now:?}, from {self:?}"))?;
            if is_within {
                return Ok(());
            }
            self.heap_bytes = self.heap_bytes.max(now.heap_bytes);
            let Resources { mappings, mapped_bytes, .. } = &mut self.resources;
            *mappings = now.resources.mappings.max(*mappings);
            *mapped_bytes = now.resources.mapped_bytes.max(*mapped_bytes);
        }
        bail!("{done} {REPEATS} times leaves {self:?}, from {first:?}")
    }
}

/// How many objects the kernel has for this process on a device.
pub fn kernel_objects(device: &Device) -> Result<usize> {
    if device.kernel_index().is_none() {
        return Ok(0);
    }
    let script =
        "set -e; for kind in pd mr cq srq qp cm_id; do echo resource show $kind; done | rdma -b -";
    let mut command = system("sh -c");
    command.arg(script);
    Ok(run(command)?.stdout.matches(&format!(" pid {} ", process::id())).count())
}
