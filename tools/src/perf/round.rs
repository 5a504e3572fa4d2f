//! One end's part in a round: so many messages of one size, on every lane.

use super::cores::Spinner;
use super::end::End;
use super::options::{Measure, Operation, Options};
use super::post::{ATOMIC, READ, Requests, SEND, WRITE};
use super::stopwatch::Stopwatch;
use crate::link::Role;
use anyhow::Result;
use rdma_verbs::PostError;

pub struct Round<'a> {
    pub end: &'a mut End,
    pub requests: &'a mut Requests,
    pub stopwatch: &'a mut Stopwatch,
    pub spinner: Spinner<'a>,
    pub role: Role,
    /// The number of its first message, which is how many each lane has carried before.
    pub first: u64,
    pub count: u64,
}

impl Round<'_> {
    /// Runs the loop that was compiled for this very test.
    pub fn run(mut self, options: &Options) -> Result<()> {
        let result = match (options.operation, self.requests.is_inline()) {
            (Operation::Send, true) => self.run_as::<SEND, true>(options),
            (Operation::Send, false) => self.run_as::<SEND, false>(options),
            (Operation::Write, true) => self.run_as::<WRITE, true>(options),
            (Operation::Write, false) => self.run_as::<WRITE, false>(options),
            (Operation::Read, _) => self.run_as::<READ, false>(options),
            (Operation::Atomic, _) => self.run_as::<ATOMIC, false>(options),
        };
        if result.as_ref().is_err_and(|error| error.is::<PostError>()) {
            // A queue pair that refuses work has failed, and a completion says why.
            self.end.cq.poll().try_for_each(|completion| completion.result().map(drop))?;
        }
        result
    }

    fn run_as<const OP: u8, const INLINE: bool>(&mut self, options: &Options) -> Result<()> {
        match (options.measure, OP) {
            (Measure::Lat, SEND) => self.bounce_sends::<INLINE>(),
            (Measure::Lat, WRITE) => self.bounce_writes::<INLINE>(),
            (Measure::Lat, _) => self.fetch_in_turn::<OP>(),
            (Measure::Bw, _) if options.post_list > 1 => self.stream::<OP, INLINE, true>(options),
            (Measure::Bw, _) => self.stream::<OP, INLINE, false>(options),
        }
    }
}
