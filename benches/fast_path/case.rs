//! The cases, and the round of posts, polls and checks that every side goes through.
#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::{Context, Result, ensure};

use crate::path::Path;
use crate::ring::Watch;
use crate::side::Step::{Cycle, Poll, PostBatch, PostRecv, PostSend};
use crate::side::{BATCH, CYCLES, MESSAGE_BYTES, Routine, Side, Step, Tally};

pub struct Case {
    pub name: &'static str,
    /// What the cost of a round's measured step is divided by.
    pub operations: u32,
    measured: &'static [Step],
    /// Each step with its number of turns. A poll or a cycle first waits for all that is in flight.
    round: &'static [(Step, usize)],
    /// The limit of a poll that has one.
    wanted: usize,
    /// What `measured` takes in beside the operations. Its cost is subtracted.
    pub surplus: Option<&'static Case>,
}

const EMPTY_POLLS: usize = 1024;

const CASES: [Case; 6] = {
    let singly = &[(PostRecv, BATCH), (PostSend, BATCH), (Poll, 1)];
    let half = &[(PostRecv, BATCH / 2), (PostSend, BATCH / 2), (Poll, 1)];
    let empty = &[(Poll, EMPTY_POLLS)];
    [
        case("post_recv", &[PostRecv], singly),
        case("post_send", &[PostSend], singly),
        case("post_send_batched", &[PostBatch], &[(PostRecv, BATCH), (PostBatch, 1), (Poll, 1)]),
        Case { operations: EMPTY_POLLS as u32, ..case("empty_poll", &[Poll], empty) },
        Case { wanted: BATCH, ..case("poll_per_completion", &[Poll], half) },
        CYCLE,
    ]
};

const CYCLE: Case = {
    let round = &[(PostRecv, CYCLES), (PostSend, CYCLES), (Cycle, CYCLES), (Poll, CYCLES)];
    Case { operations: CYCLES as u32, wanted: 2, ..case("cycle", &[Cycle], round) }
};

/// On siw and `system` our polls move all that has arrived to a second ring, and so do some of the work of later
/// ones. Counting the last polls too, and subtracting as many, leaves each cycle exactly its share.
const BUFFERED_CYCLE: Case = {
    const LAST_POLLS: Case = Case {
        measured: &[Poll],
        round: &[(PostRecv, CYCLES), (PostSend, CYCLES), (Poll, CYCLES)],
        ..CYCLE
    };
    Case { measured: &[Cycle, Poll], surplus: Some(&LAST_POLLS), ..CYCLE }
};

const fn case(
    name: &'static str,
    measured: &'static [Step],
    round: &'static [(Step, usize)],
) -> Case {
    Case { name, operations: BATCH as u32, measured, round, wanted: 2 * BATCH, surplus: None }
}

/// The cases that are run on `path`.
pub fn cases_of(path: &Path) -> Result<impl Iterator<Item = &'static Case>> {
    let cycle = if path.is_siw()? || path.is_system { &BUFFERED_CYCLE } else { &CYCLE };
    let cases = CASES.iter().filter(|case| !path.without.contains(&case.name));
    Ok(cases.map(move |case| if case.name == cycle.name { cycle } else { case }))
}

/// A routine with its arguments.
pub struct Call {
    routine: Routine,
    state: *mut c_void,
    times: usize,
}

impl Call {
    #[inline(always)]
    pub fn run(self) {
        // SAFETY: `Contender::round` pairs the routine with its state, and keeps within the buffers.
        unsafe { (self.routine)(self.state, self.times) }
    }
}

/// A path, and all who are measured on it.
pub type Field = (&'static Path, &'static mut [Contender]);

pub struct Contender {
    pub name: String,
    side: Box<dyn Side>,
    completions: Watch,
    stamp: u8,
}

impl Contender {
    /// `open` creates its completion queue before its queue pair.
    pub fn new<S: Side + 'static>(
        path: &Path,
        name: &str,
        open: impl FnOnce() -> Result<S>,
    ) -> Result<Self> {
        let (side, completions) = Watch::first_ring_of(path.is_siw()?, open)
            .with_context(|| format!("{name} on {}", path.name))?;
        Ok(Self { name: name.to_owned(), side: Box::new(side), completions, stamp: 0 })
    }

    /// Runs one round and checks what came of it. `measure` runs each measured step; its second
    /// argument is the same call with nothing in the loop.
    pub fn round(&mut self, case: &Case, mut measure: impl FnMut(Call, Call)) -> Result<()> {
        let what = || format!("{} of {}", case.name, self.name);
        self.stamp = self.stamp % u8::MAX + 1;
        self.side.prepare(self.stamp, case.wanted);

        let (routines, state) = self.side.routines();
        let (mut messages, mut in_flight) = (0, 0);
        for &(step, times) in case.round {
            if matches!(step, Step::Poll | Step::Cycle) {
                // SAFETY: the side keeps its completion queue.
                unsafe { self.completions.wait_for(2 * in_flight) }.with_context(what)?;
                in_flight = 0;
            }
            let call = |step: Step| Call { routine: routines[step as usize], state, times };
            if case.measured.contains(&step) {
                measure(call(step), call(Step::Idle));
            } else {
                call(step).run();
            }
            let sent = match step {
                Step::PostSend | Step::Cycle => times,
                Step::PostBatch => times * BATCH,
                _ => 0,
            };
            messages += sent;
            in_flight += sent;
        }

        let tally = Tally {
            completions: 2 * messages as u32,
            ids: 2 * (0..messages as u64).sum::<u64>(),
            bytes: (2 * messages * MESSAGE_BYTES) as u32,
        };
        let (found, expected) = (self.side.outcome(self.stamp), (tally, messages));
        ensure!(found == expected, "{} gave {found:?}, not {expected:?}", what());
        Ok(())
    }
}
