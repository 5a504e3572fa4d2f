//! The rounds that measure one size. The client chooses their lengths and times them.
//!
//! A round's length is known beforehand, so that no loop needs a clock to know when to stop.

use super::control::{Message, expect_step};
use super::cores::Spinner;
use super::end::End;
use super::handshake::Peer;
use super::options::{Limit, MAX_ITERS, Operation, Options};
use super::post::Requests;
use super::report::Totals;
use super::round::Round;
use super::stopwatch::Stopwatch;
use super::verify::Verifier;
use crate::link::Role;
use anyhow::{Result, bail, ensure};
use std::time::{Duration, Instant};

/// The warm-up's rounds double until one takes this long.
const WARM_ROUND: Duration = Duration::from_millis(15);
/// With `-D`, how long a round should take.
const TIMED_ROUND: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    pub end: &'a mut End,
    pub options: &'a Options,
    pub peer: Peer,
    pub role: Role,
    pub spinner: Spinner<'a>,
    /// The messages that each lane has carried.
    pub carried: u64,
}

impl Session<'_> {
    pub fn measure(&mut self, size: usize) -> Result<Totals> {
        let mut requests = Requests::new(self.end, self.options, size, self.peer.target)?;
        match self.role {
            Role::Client => self.lead(size, &mut requests),
            Role::Server => self.follow(size, &mut requests),
        }
    }

    fn lead(&mut self, size: usize, requests: &mut Requests) -> Result<Totals> {
        let (limit, longest) = (self.options.limit(), self.longest_round());
        let mut stopwatch = Stopwatch::new();
        let enough = self.options.iters.unwrap_or(u64::MAX).min(longest);
        let mut count = 1;
        // The first round also maps and faults in the memory, so its time says little.
        let mut took = self.lead_round(size, count, requests, &mut stopwatch)?;
        while count < enough && (count == 1 || took < WARM_ROUND) {
            count = enough.min(2 * count);
            took = self.lead_round(size, count, requests, &mut stopwatch)?;
        }

        let (start, mut done, mut total) = (Instant::now(), 0, Duration::ZERO);
        loop {
            count = match limit {
                Limit::Count(wanted) if done < wanted => wanted - done,
                Limit::Time(wanted) if done == 0 || start.elapsed() < wanted => {
                    let aim = wanted.saturating_sub(start.elapsed()).min(TIMED_ROUND);
                    (count as f64 * aim.div_duration_f64(took)) as u64 + 1
                }
                _ => break,
            }
            .min(longest);
            // A fetch may be done within its post, which leaves no time to hide the clock in.
            stopwatch.restart(if self.options.pushes() { 0 } else { (count / 1024).min(63) });
            took = self.lead_round(size, count, requests, &mut stopwatch)?;
            (done, total) = (done + count, total + took);
        }
        let streams = u64::from(self.options.qps) << u8::from(self.options.bidirectional);
        let totals = Totals {
            iterations: done * streams,
            nanos: total.as_nanos() as u64,
            p50: stopwatch.percentile(50.0),
            p99: stopwatch.percentile(99.0),
        };
        self.end.control.send(Message::Totals(totals), self.spinner)?;
        Ok(totals)
    }

    fn follow(&mut self, size: usize, requests: &mut Requests) -> Result<Totals> {
        let mut stopwatch = Stopwatch::new();
        loop {
            match self.end.control.receive()? {
                Message::Round(count) => {
                    self.follow_round(size, count, requests, &mut stopwatch)?
                }
                Message::Totals(totals) => return Ok(totals),
                Message::Step => bail!("the peer is out of step"),
            }
        }
    }

    fn lead_round(
        &mut self,
        size: usize,
        count: u64,
        requests: &mut Requests,
        stopwatch: &mut Stopwatch,
    ) -> Result<Duration> {
        self.prepare(size, count)?;
        self.end.control.send(Message::Round(count), self.spinner)?;
        self.end.control.await_step(self.spinner)?;
        let start = Instant::now();
        if self.options.bidirectional {
            self.step()?;
        }
        self.round(size, count, requests, stopwatch)?;
        if self.server_ends_round() {
            self.end.control.await_step(self.spinner)?;
        }
        let took = start.elapsed();
        if self.options.verify {
            // By the answer, the server's writes have completed and it has checked ours.
            self.step()?;
            self.end.control.await_step(self.spinner)?;
        }
        self.conclude(size, count)?;
        Ok(took)
    }

    fn follow_round(
        &mut self,
        size: usize,
        count: u64,
        requests: &mut Requests,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        let most = self.longest_round();
        ensure!(count <= most, "the peer wants a round of {count} messages, but {most} fit");
        self.prepare(size, count)?;
        self.step()?;
        if self.options.bidirectional {
            // Not before the client's clock runs.
            self.end.control.await_step(self.spinner)?;
        }
        if self.options.server_posts() || self.options.operation == Operation::Send {
            self.round(size, count, requests, stopwatch)?;
        }
        if self.server_ends_round() {
            self.step()?;
        }
        if self.options.verify {
            expect_step(self.end.control.receive()?)?;
        }
        self.conclude(size, count)?;
        if self.options.verify {
            self.step()?;
        }
        Ok(())
    }

    /// Whether only the server knows when the last message of a round is through.
    fn server_ends_round(&self) -> bool {
        let options = self.options;
        options.bidirectional || (options.operation == Operation::Send && !options.is_ping_pong())
    }

    fn longest_round(&self) -> u64 {
        self.end.memory.layout.slots.unwrap_or(MAX_ITERS)
    }

    fn step(&mut self) -> Result<()> {
        self.end.control.send(Message::Step, self.spinner)
    }

    fn prepare(&self, size: usize, count: u64) -> Result<()> {
        if let Some(verifier) = self.verifier() {
            verifier.prepare(&self.end.memory, size, self.carried..self.carried + count)?;
        } else if self.options.has_marks() {
            // A message of another size may have left a mark here.
            self.end.memory.inbox.write(size - 1, &[0])?;
        }
        Ok(())
    }

    fn round(
        &mut self,
        size: usize,
        count: u64,
        requests: &mut Requests,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        let Self { end, spinner, role, carried, options, .. } = self;
        let (spinner, role, first) = (*spinner, *role, *carried);
        Round { end, requests, stopwatch, spinner, role, size, first, count }.run(options)
    }

    fn conclude(&mut self, size: usize, count: u64) -> Result<()> {
        let messages = self.carried..self.carried + count;
        self.carried = messages.end;
        self.verifier().map_or(Ok(()), |verifier| verifier.check(&self.end.memory, size, messages))
    }

    fn verifier(&self) -> Option<Verifier<'_>> {
        let Self { options, role, .. } = *self;
        options.verify.then_some(Verifier { options, role, seeds: self.peer.seeds })
    }
}
