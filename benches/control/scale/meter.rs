//! What a phase adds to this process.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rdma_verbs_tests::Resources;
use serde_json::json;

pub struct Meter {
    /// How many objects to make.
    pub count: usize,
    is_silent: bool,
}

impl Meter {
    pub fn new(count: usize) -> Self {
        Self { count, is_silent: false }
    }

    pub fn silent(count: usize) -> Self {
        Self { count, is_silent: true }
    }

    /// Runs `work`, and prints what it cost for each object.
    pub fn phase<T>(&self, phase: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_silent {
            return work();
        }
        let (held, resident, cpu) = (Resources::now()?, resident_bytes()?, cpu_micros()?);
        let start = Instant::now();
        let made = work().with_context(|| format!("in the phase {phase:?}"))?;
        let micros = start.elapsed().as_secs_f64() * 1e6;
        let (cpu_now, resident_now, now) = (cpu_micros()?, resident_bytes()?, Resources::now()?);
        let each = |after: f64, before: f64| (after - before) / self.count as f64;
        let line = json!({
            "phase": phase,
            "micros": each(micros, 0.0),
            "user_micros": each(cpu_now[0], cpu[0]),
            "kernel_micros": each(cpu_now[1], cpu[1]),
            "bytes": each(resident_now, resident),
            "descriptors": each(now.descriptors as f64, held.descriptors as f64),
            "mappings": each(now.mappings as f64, held.mappings as f64),
        });
        println!("{line}");
        Ok(made)
    }
}

/// In user space, and in the kernel.
fn cpu_micros() -> Result<[f64; 2]> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok([usage.user_time(), usage.system_time()].map(|time| time.num_microseconds() as f64))
}

fn resident_bytes() -> Result<f64> {
    // The allocator would reuse what reading the list of mappings has freed, and so hide growth.
    #[allow(unsafe_code)]
    // SAFETY: it has no preconditions.
    unsafe {
        nix::libc::malloc_trim(0)
    };
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(kib.context("no VmRSS")?.trim().parse::<f64>()? * 1024.0)
}
