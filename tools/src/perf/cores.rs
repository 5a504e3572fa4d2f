//! Which core each end runs on, and how it waits there.

use crate::link::Role;
use crate::output;
use crate::tuning::POLLS_PER_YIELD;
use crate::watchdog::Watchdog;
use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::{fs, thread};

/// The cores that this thread may run on, of which there is at least one.
pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(Pid::from_raw(0)).context("cannot read the allowed cores")?;
    Ok((0..CpuSet::count()).filter(|core| set.is_set(*core) == Ok(true)).collect())
}

/// Moves a client to the first allowed core, and a server to the second if there is one.
pub fn pin(role: Role) -> Result<()> {
    let cores = allowed()?;
    let mut set = CpuSet::new();
    set.set(cores[usize::from(role == Role::Server) % cores.len()])?;
    let pin = |id| sched_setaffinity(Pid::from_raw(id), &set).context("cannot pin this process");
    // The device may have threads already, and their work is part of this end's.
    let Ok(threads) = fs::read_dir("/proc/self/task") else {
        if role == Role::Client {
            output::warn("without /proc, the device's own threads are not pinned to a core");
        }
        return pin(0);
    };
    for thread in threads {
        pin(thread?.file_name().to_string_lossy().parse()?)?;
    }
    Ok(())
}

/// Keeps a spinning loop from starving its peer, or outliving it.
#[derive(Clone, Copy)]
pub struct Spinner<'a> {
    pub watchdog: &'a Watchdog,
    polls_per_yield: u32,
    polls_left: u32,
}

impl<'a> Spinner<'a> {
    /// With `one_core`, the peer can only run while this end does not.
    pub fn new(watchdog: &'a Watchdog, one_core: bool) -> Self {
        let polls_per_yield = if one_core { 1 } else { POLLS_PER_YIELD };
        Self { watchdog, polls_per_yield, polls_left: polls_per_yield }
    }

    /// Notes that the count of finished work has changed.
    #[inline(always)]
    pub fn progress(&mut self, count: u64) {
        self.polls_left = self.polls_per_yield;
        self.watchdog.note(count);
    }

    /// Notes a poll that found nothing.
    #[inline(always)]
    pub fn idle(&mut self) -> Result<()> {
        self.polls_left -= 1;
        if self.polls_left == 0 { self.give_way() } else { Ok(()) }
    }

    #[cold]
    fn give_way(&mut self) -> Result<()> {
        self.watchdog.check()?;
        self.polls_left = self.polls_per_yield;
        thread::yield_now();
        Ok(())
    }
}
