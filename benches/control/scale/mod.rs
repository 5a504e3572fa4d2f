//! What each of many objects costs. One process makes one measurement, and prints a line for each phase.

mod meter;
mod partner;
mod queue_pairs;
mod registrations;

use anyhow::{Result, bail};
use nix::sys::resource::{Resource, setrlimit};
use rdma_verbs::Context;
use rdma_verbs_tests::own_loopback;

use self::meter::Meter;
use self::queue_pairs::Buffers;
pub use partner::PARTNER;

/// The usual limit.
const DESCRIPTORS: u64 = 1024;

pub fn measure(device: &str, objects: &str, count: usize) -> Result<()> {
    let context = open(device)?;
    let run = |meter: &Meter| match objects {
        "qp" => queue_pairs::in_pairs(&context, Buffers::Pooled, meter),
        "qp_with_buffer" => queue_pairs::in_pairs(&context, Buffers::OneEach, meter),
        "qp_between_processes" => partner::lead(&context, meter),
        "own_memory" => registrations::of_own_memory(&context, meter),
        "region" => registrations::of_regions(&context, meter),
        _ => bail!("there are no objects named {objects:?}"),
    };
    // What is paid once, such as a thread, would flatter the larger count.
    run(&Meter::silent(2))?;
    run(&Meter::new(count))
}

/// The second process of `qp_between_processes`.
pub fn follow(device: &str, count: usize) -> Result<()> {
    partner::follow(&open(device)?, &Meter::silent(count))
}

fn open(device: &str) -> Result<Context> {
    setrlimit(Resource::RLIMIT_NOFILE, DESCRIPTORS, DESCRIPTORS)?;
    match device {
        "roce" => Ok(Context::open(&format!("roce_{}", own_loopback()))?),
        _ => Ok(Context::open(device)?),
    }
}
