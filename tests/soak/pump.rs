//! Posts a round's requests, and polls or sleeps until they are done.

use crate::fault::fault;
use crate::level::Post;
use crate::script::Shape;
use crate::session::Session;
use crate::tally::Count;
use anyhow::{bail, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use rdma_verbs::Features;
use rdma_verbs_tests::{Result, is_guest};
use std::thread;
use std::time::{Duration, Instant};

/// After this long without a completion that is due, an end hangs.
pub const HANG: Duration = Duration::from_secs(40);

/// iWARP leaves a dead link to TCP, which takes minutes. So a program gives up by itself.
const IWARP_PATIENCE: Duration = Duration::from_secs(1);

const LISTENING_POLLS: u32 = 50_000;

const SLICE_MS: u16 = 200;

impl Session<'_> {
    /// Runs the scripts, and takes the messages that must come.
    pub fn pump(&mut self) -> Result<()> {
        let is_reliable = self.role.plan.is_reliable();
        self.pump_while(|session| {
            let mut strands = session.ledger.strands.iter();
            session.draining.is_some()
                || strands
                    .any(|strand| strand.is_sending() || is_reliable && !strand.awaited.is_empty())
        })
    }

    /// Stops with work in flight.
    pub fn pump_half(&mut self) -> Result<()> {
        let half = self.ledger.strands[0].script.len() / 2;
        self.pump_while(|session| session.ledger.strands[0].posted < half)
    }

    fn pump_while(&mut self, goes_on: impl Fn(&Self) -> bool) -> Result<()> {
        let (mut idle, listens) = (0, self.role.end().listens && !is_guest());
        while goes_on(self) {
            let mut moves = self.collect()?;
            if let Some(status) = self.ledger.failure {
                bail!("a completion says: {status}");
            }
            self.replenish()?;
            for strand in 0..self.role.plan.strands {
                moves += self.post_some(strand)?;
            }
            if self.draining.is_some() {
                moves += self.take_events()?;
            }
            idle = if moves == 0 { idle + 1 } else { 0 };
            match idle {
                0 => {}
                1..LISTENING_POLLS if listens => {}
                _ if idle <= self.role.end().spins => thread::yield_now(),
                _ => self.sleep(true)?,
            }
        }
        Ok(())
    }

    /// Polls once, and enters what there is.
    pub fn collect(&mut self) -> Result<usize> {
        self.level.poll(&mut self.done);
        let count = self.done.len();
        for done in self.done.drain(..) {
            self.ledger.enter(done, &mut self.memory, self.tally)?;
        }
        Ok(count)
    }

    pub fn replenish(&mut self) -> Result<()> {
        while let Some(slot) = self.ledger.free_slots.pop() {
            let (shape, cut) = match self.rng.u8(..8) {
                0 => (Shape::List, self.rng.usize(1..self.role.plan.longest)),
                1..4 => (Shape::Buffer, 0),
                _ => (Shape::Plain, 0),
            };
            let post =
                |queue, id, sink| self.level.post_recv(queue, id, (sink, shape), &self.memory);
            self.ledger.fill(slot, cut, post)?;
        }
        Ok(())
    }

    /// Fills a send queue, by single posts and by batches.
    fn post_some(&mut self, number: usize) -> Result<usize> {
        let start = self.ledger.strands[number].posted;
        loop {
            let strand = &mut self.ledger.strands[number];
            let (room, rest) =
                (self.role.plan.send_depth - strand.busy, &strand.script[strand.posted..]);
            let Some(first) = rest.first().filter(|first| first.slots() <= room) else {
                return Ok(strand.posted - start);
            };
            let wanted = if self.rng.u8(..4) == 0 { self.rng.usize(2..16).min(room) } else { 1 };
            let batch = rest.iter().take(wanted).take_while(|request| request.slots() == 1);
            let requests = &rest[..batch.count().max(1)];
            let first_id = strand.first_id + strand.posted as u64;
            let post = Post { strand: number, first_id, requests, peer: &self.peer };
            let (count, slots) = (requests.len(), first.slots() + requests.len() - 1);
            let outcome = self.level.post(post, &mut self.memory);
            strand.note_posted(count, slots, outcome.is_ok());
            outcome?;
            self.tally.add(Count::Batch, count > 1);
            match self.until_chore.checked_sub(count) {
                Some(left) => self.until_chore = left,
                None => self.do_a_chore()?,
            }
        }
    }

    /// Sleeps until the completion queue's descriptor wakes it, so a lost wake-up is a hang too.
    fn sleep(&mut self, is_in_round: bool) -> Result<()> {
        let (role, start) = (self.role, Instant::now());
        let is_iwarp = !role.plan.has(Features::ORDERED_COMPLETIONS);
        let is_owed = self.ledger.strands.iter().any(|strand| strand.owed().next().is_some());
        let awaits_verdict = role.plan.is_impatient && is_owed && !is_iwarp;
        let minds_line = is_in_round && !awaits_verdict;
        let completions = self.level.arm(&mut self.done)?;
        if !self.done.is_empty() {
            return Ok(());
        }
        self.tally.note(Count::Sleep);
        let mut sources = vec![PollFd::new(completions, PollFlags::POLLIN)];
        if is_in_round && self.draining.is_some() {
            sources.push(PollFd::new(self.pd.context().event_fd()?, PollFlags::POLLIN));
        }
        sources.extend(minds_line.then(|| role.line.death()));
        while start.elapsed() < HANG {
            if poll(&mut sources, SLICE_MS)? > 0 {
                let is_dead = minds_line && sources.last().and_then(PollFd::any) == Some(true);
                ensure!(!is_dead, "the peer has left");
                return Ok(());
            }
            let is_cut_off = is_in_round && is_iwarp && role.was_disturbed();
            ensure!(!is_cut_off || start.elapsed() < IWARP_PATIENCE, "the stream has stalled");
        }
        let (overslept, draining) = (self.collect()?, self.draining);
        let describe = |(number, strand): (usize, &crate::ledger::Strand)| {
            let owed = (strand.owed().count(), strand.owed().next());
            let awaited = (strand.awaited.len(), strand.awaited.front());
            let state = is_in_round.then(|| self.level.handle(number).state());
            format!("\nstrand {number} in {state:?} is owed {owed:?} and awaits {awaited:?}")
        };
        let strands: String = self.ledger.strands.iter().enumerate().map(describe).collect();
        fault!(
            "a hang: nothing woke it in {HANG:?}, and then a poll found {overslept}; {} receives are \
             posted; draining: {draining:?}; the line is dead: {}{strands}",
            self.ledger.posted_receives(),
            role.line.is_dead()
        )
    }

    /// Gives unreliable messages that are on their way a moment. Later rounds still take them.
    pub fn await_stragglers(&mut self) -> Result<()> {
        for _ in 0..3 {
            while self.collect()? > 0 {}
            if self.ledger.strands.iter().all(|strand| strand.awaited.is_empty()) {
                break;
            }
            let completions = self.level.arm(&mut self.done)?;
            poll(&mut [PollFd::new(completions, PollFlags::POLLIN)], 5u8)?;
        }
        self.collect()?;
        ensure!(self.ledger.failure.is_none(), "a completion says: {:?}", self.ledger.failure);
        Ok(())
    }

    /// Waits until every request that must complete has, and perhaps every receive.
    pub fn settle(&mut self, with_receives: bool) -> Result<()> {
        loop {
            let moves = self.collect()?;
            let is_owed = self.ledger.strands.iter().any(|strand| strand.owed().next().is_some());
            if !is_owed && (!with_receives || self.ledger.posted_receives() == 0) {
                return Ok(());
            }
            if moves == 0 {
                self.sleep(false)?;
            }
        }
    }
}
