//! What this machine allows any transport on shared memory or UDP. It prints the nanoseconds of one step.
//!
//! `floor COUNT CORE CORE` passes one cache line between two processes, and a step is one way.
//! `memcpy COUNT CORE BYTES` copies the same bytes to the same place.
//! `udp-lat COUNT CORE CORE BYTES` passes a datagram back and forth, and a step is one way.
//! `udp-bw COUNT CORE CORE BYTES` streams messages with segmentation offload.

mod floor;
mod udp;

use std::env;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use rdma_verbs::memmap2::MmapMut;

fn main() -> Result<()> {
    const USAGE: &str = "run `cargo xtask bench shm` or `cargo xtask bench roce`";
    let mut arguments = env::args().skip(1);
    let limit = arguments.next().context(USAGE)?;
    let numbers = arguments.map(|text| text.parse()).collect::<Result<Vec<usize>, _>>();
    let nanos = match (limit.as_str(), &numbers.context(USAGE)?[..]) {
        ("floor", &[count, near, far]) => floor::one_way(count, [near, far])?,
        ("memcpy", &[count, core, bytes]) => memcpy(count, core, bytes)?,
        ("udp-lat", &[count, near, far, bytes]) => udp::one_way(count, [near, far], bytes)?,
        ("udp-bw", &[count, near, far, bytes]) => udp::stream(count, [near, far], bytes)?,
        _ => bail!(USAGE),
    };
    println!("{nanos}");
    Ok(())
}

fn memcpy(count: usize, core: usize, bytes: usize) -> Result<f64> {
    pin(Pid::this(), core)?;
    let (mut from, mut to) = (MmapMut::map_anon(bytes)?, MmapMut::map_anon(bytes)?);
    from.fill(1);
    Ok(mean_nanos(count, || black_box(&mut to[..]).copy_from_slice(black_box(&from))))
}

/// Times `count` steps, after as many to warm up.
fn mean_nanos(count: usize, mut step: impl FnMut()) -> f64 {
    (0..count).for_each(|_| step());
    let start = Instant::now();
    (0..count).for_each(|_| step());
    start.elapsed().as_nanos() as f64 / count as f64
}

fn pin(process: Pid, core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    sched_setaffinity(process, &set).with_context(|| format!("cannot run on core {core}"))
}
