//! The contexts that have a line to this one.
//!
//! A sender of datagrams keeps a line open for as long as it can write to a pool. So when its last
//! line closes, or its process ends, what it has claimed can be taken back.

use super::agent::{Agent, Watchee};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

struct Caller {
    lines: usize,
    /// Its name in claims, from when it first asks for a UD queue pair.
    name: Option<u32>,
    /// A pidfd and its token, as a forked child may keep the lines of a dead process open.
    life: Option<(OwnedFd, u64)>,
}

/// By the id of each one's context.
#[derive(Default)]
pub(super) struct Callers {
    known: HashMap<u64, Caller>,
    names: HashSet<u32>,
    next_name: u32,
}

impl Callers {
    pub(super) fn add_line(&mut self, host: u64) {
        self.known.entry(host).or_insert(Caller { lines: 0, name: None, life: None }).lines += 1;
    }

    /// Gives a caller that has a line its name, which is never 0, and watches for its death.
    pub(super) fn name(&mut self, agent: &Agent, host: u64, pid: Option<Pid>) -> Option<u32> {
        let caller = self.known.get_mut(&host)?;
        if caller.name.is_none() {
            while self.next_name == 0 || !self.names.insert(self.next_name) {
                self.next_name = self.next_name.wrapping_add(1);
            }
            caller.name = Some(self.next_name);
            self.next_name = self.next_name.wrapping_add(1);
            let (pidfd, token) =
                (pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()), agent.new_token());
            caller.life = pidfd
                .filter(|pidfd| agent.watch(pidfd, token, Watchee::Caller(host)).is_ok())
                .map(|pidfd| (pidfd, token));
        }
        caller.name
    }

    /// Returns the caller's name if it has one, and that was its last line.
    pub(super) fn remove_line(&mut self, agent: &Agent, host: u64) -> Option<u32> {
        let caller = self.known.get_mut(&host)?;
        caller.lines -= 1;
        if caller.lines == 0 { self.remove(agent, host) } else { None }
    }

    /// Returns the caller's name, if it has one.
    pub(super) fn remove(&mut self, agent: &Agent, host: u64) -> Option<u32> {
        let caller = self.known.remove(&host)?;
        caller.life.inspect(|(pidfd, token)| agent.unwatch([pidfd], *token));
        caller.name.inspect(|name| _ = self.names.remove(name))
    }
}
