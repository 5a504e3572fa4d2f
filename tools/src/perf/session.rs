//! The rounds that measure one size. The client chooses their lengths and times them.
//!
//! A round's length is known beforehand, so that no loop needs a clock to know when to stop.

use super::control::{Message, expect_step};
use super::cores::Spinner;
use super::end::End;
use super::handshake::Peer;
use super::options::{Limit, Options};
use super::post::Requests;
use super::progress::Progress;
use super::report::Totals;
use super::round::Round;
use super::stopwatch::Stopwatch;
use super::verify::Verifier;
use crate::interrupt;
use crate::link::Role;
use anyhow::{Result, bail, ensure};
use std::time::{Duration, Instant};

/// The warm-up's rounds double until two in a row take this long.
const WARM_ROUND: Duration = Duration::from_millis(15);
/// How long a round should take. The progress bar and Ctrl-C wait for its end.
const TIMED_ROUND: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    end: &'a mut End,
    options: &'a Options,
    role: Role,
    peer: &'a Peer,
    spinner: Spinner<'a>,
    requests: Requests,
    stopwatch: Stopwatch,
    verifier: Option<Verifier<'a>>,
    totals: Option<Totals>,
}

impl<'a> Session<'a> {
    pub fn new(
        end: &'a mut End,
        options: &'a Options,
        peer: &'a Peer,
        spinner: Spinner<'a>,
        size: usize,
    ) -> Result<Self> {
        let requests = Requests::new(end, options, size, peer.target)?;
        let (role, seeds, layout) = (peer.our_role, peer.seeds, requests.layout);
        let verifier = options.verify.then_some(Verifier { options, role, layout, size, seeds });
        Ok(Self {
            end,
            options,
            role,
            peer,
            spinner,
            requests,
            stopwatch: Stopwatch::new(),
            verifier,
            totals: None,
        })
    }

    pub fn run(&mut self, progress: &Progress) -> Result<()> {
        match self.role {
            Role::Client => self.lead(progress),
            Role::Server => self.follow(),
        }
    }

    /// Those of the timed rounds that have ended. A server learns them only after the last.
    pub fn totals(&self) -> Option<Totals> {
        self.totals
    }

    fn lead(&mut self, progress: &Progress) -> Result<()> {
        let (mut count, mut took) = self.warm_up()?;
        let (start, mut done, mut total) = (Instant::now(), 0, Duration::ZERO);
        let streams = u64::from(self.options.qps) << u8::from(self.options.bidirectional);
        let limit = self.options.limit();
        loop {
            let fitting = |time: Duration| (count as f64 * time.div_duration_f64(took)) as u64;
            let wanted = match limit {
                Limit::Count(all) => fitting(TIMED_ROUND).min(all - done),
                Limit::Time(all) => fitting(all.saturating_sub(start.elapsed()).min(TIMED_ROUND)),
            };
            count = wanted.clamp(1, self.longest_round());
            // A fetch may be done within its post, which leaves no time to hide the clock in.
            self.stopwatch.restart(if self.options.pushes() { 0 } else { (count / 1024).min(63) });
            took = self.lead_round(count)?;
            (done, total) = (done + count, total + took);
            let totals = *self.totals.insert(Totals {
                iterations: done * streams,
                nanos: total.as_nanos() as u64,
                p50: self.stopwatch.percentile(50.0),
                p99: self.stopwatch.percentile(99.0),
            });
            let (is_over, fraction) = match limit {
                Limit::Count(all) => (done == all, done as f64 / all as f64),
                Limit::Time(all) => (start.elapsed() >= all, start.elapsed().div_duration_f64(all)),
            };
            if is_over {
                return self.end.control.send(Message::Totals(totals), self.spinner);
            }
            progress.reach(fraction);
            interrupt::check()?;
        }
    }

    /// Gives the length and the time of its last round.
    fn warm_up(&mut self) -> Result<(u64, Duration)> {
        let enough = self.options.iters.unwrap_or(u64::MAX).min(self.longest_round());
        let (mut count, mut slow_rounds) = (1, 0);
        loop {
            let took = self.lead_round(count)?;
            // One slow round may only have faulted in the memory, or lost its core for a while.
            slow_rounds = if took < WARM_ROUND { 0 } else { slow_rounds + 1 };
            if count == enough || slow_rounds == 2 {
                return Ok((count, took));
            }
            count = enough.min(2 * count);
        }
    }

    fn follow(&mut self) -> Result<()> {
        loop {
            match self.end.control.receive(self.spinner.watchdog)? {
                Message::Round(count) => self.follow_round(count)?,
                Message::Totals(totals) => {
                    self.totals = Some(totals);
                    return Ok(());
                }
                Message::Step => bail!("the peer is out of step"),
            }
        }
    }

    fn lead_round(&mut self, count: u64) -> Result<Duration> {
        self.prepare(count)?;
        self.end.control.send(Message::Round(count), self.spinner)?;
        self.await_step()?;
        let start = Instant::now();
        if self.options.bidirectional {
            self.step()?;
        }
        self.work(count)?;
        if self.server_ends_round() {
            self.await_step()?;
        }
        let took = start.elapsed();
        if self.options.verify {
            // By the answer, the server's writes have completed and it has checked ours.
            self.step()?;
            self.await_step()?;
        }
        self.conclude(count)?;
        Ok(took)
    }

    fn follow_round(&mut self, count: u64) -> Result<()> {
        let most = self.longest_round();
        ensure!(count <= most, "the peer wants a round of {count} messages, but {most} fit");
        self.prepare(count)?;
        self.step()?;
        if self.options.bidirectional {
            // Not before the client's clock runs.
            self.await_step()?;
        }
        if self.options.posts(self.role) || self.options.receives(self.role) {
            self.work(count)?;
        }
        if self.server_ends_round() {
            self.step()?;
        }
        if self.options.verify {
            expect_step(self.end.control.receive(self.spinner.watchdog)?)?;
        }
        self.conclude(count)?;
        if self.options.verify {
            self.step()?;
        }
        Ok(())
    }

    /// Whether only the server knows when the last message of a round is through.
    fn server_ends_round(&self) -> bool {
        let options = self.options;
        options.bidirectional || (options.receives(Role::Server) && !options.is_ping_pong())
    }

    fn longest_round(&self) -> u64 {
        self.peer.longest_round.min(self.requests.layout.slots.unwrap_or(u64::MAX))
    }

    fn step(&mut self) -> Result<()> {
        self.end.control.send(Message::Step, self.spinner)
    }

    fn await_step(&mut self) -> Result<()> {
        self.end.control.await_step(self.spinner)
    }

    fn prepare(&mut self, count: u64) -> Result<()> {
        let (first, last) = (self.end.carried, self.end.carried + count);
        if let Some(verifier) = &self.verifier {
            verifier.prepare(&self.end.memory, first..last)?;
        } else if self.options.has_marks() {
            // A message of another size may have left a mark here.
            self.end.memory.inbox.write(self.requests.size - 1, &[0])?;
        }
        if self.options.receives(self.role) {
            self.requests.offer_receives(self.end, last)?;
        }
        Ok(())
    }

    fn work(&mut self, count: u64) -> Result<()> {
        let Self { end, requests, stopwatch, spinner, role, options, .. } = self;
        let (spinner, role, first) = (*spinner, *role, end.carried);
        Round { end, requests, stopwatch, spinner, role, first, count }.run(options)?;
        end.await_arrival(self.peer.target, spinner)
    }

    fn conclude(&mut self, count: u64) -> Result<()> {
        let messages = self.end.carried..self.end.carried + count;
        self.end.carried = messages.end;
        self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.check(&self.end.memory, messages))
    }
}
