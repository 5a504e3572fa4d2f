//! The cases, and the round of posts, polls and checks that every side goes through.
#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::{Context, Result, ensure};

use crate::ring::Watch;
use crate::side::{BATCH, MESSAGE_BYTES, Routine, Side, Step, Tally};

/// A round posts `messages` receives and as many sends, waits for them, and polls `polls` times.
pub struct Case {
    pub name: &'static str,
    /// What the cost of a round's measured steps is divided by.
    pub operations: u32,
    measured: &'static [Step],
    messages: usize,
    polls: usize,
}

pub const CASES: [Case; 6] = {
    use Step::{Poll, PostBatch, PostRecv, PostSend};
    const fn case(name: &'static str, measured: &'static [Step]) -> Case {
        Case { name, operations: BATCH as u32, measured, messages: BATCH, polls: 1 }
    }
    [
        case("post_recv", &[PostRecv]),
        case("post_send", &[PostSend]),
        case("post_send_batched", &[PostBatch]),
        Case { operations: 1024, messages: 0, polls: 1024, ..case("empty_poll", &[Poll]) },
        Case { messages: BATCH / 2, ..case("poll_per_completion", &[Poll]) },
        Case { operations: 1, messages: 1, ..case("cycle", &[PostRecv, PostSend, Poll]) },
    ]
};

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

pub struct Contender {
    pub name: String,
    side: Box<dyn Side>,
    completions: Watch,
    stamp: u8,
}

impl Contender {
    /// `open` creates its completion queue before its queue pair.
    pub fn new<S: Side + 'static>(name: &str, open: impl FnOnce() -> Result<S>) -> Result<Self> {
        let (side, completions) = Watch::first_ring_of(open).context(name.to_owned())?;
        Ok(Self { name: name.to_owned(), side: Box::new(side), completions, stamp: 0 })
    }

    /// Runs one round and checks what came of it. `measure` runs each measured step; its second
    /// argument is the same call with nothing in the loop.
    pub fn round(&mut self, case: &Case, mut measure: impl FnMut(Call, Call)) -> Result<()> {
        let Case { name, measured, messages, polls, .. } = *case;
        self.stamp = self.stamp % u8::MAX + 1;
        self.side.prepare(self.stamp, 2 * messages);

        let (routines, state) = self.side.routines();
        let mut run = |step: Step, times| {
            let call = |step: Step| Call { routine: routines[step as usize], state, times };
            if measured.contains(&step) {
                measure(call(step), call(Step::Idle));
            } else {
                call(step).run();
            }
        };
        run(Step::PostRecv, messages);
        if measured.contains(&Step::PostBatch) {
            run(Step::PostBatch, 1);
        } else {
            run(Step::PostSend, messages);
        }
        // SAFETY: the side keeps its completion queue.
        unsafe { self.completions.wait_for(2 * messages) }
            .with_context(|| format!("{name} of {}", self.name))?;
        run(Step::Poll, polls);

        let tally = Tally {
            completions: 2 * messages as u64,
            ids: 2 * (0..messages as u64).sum::<u64>(),
            bytes: (2 * messages * MESSAGE_BYTES) as u64,
        };
        let (found, expected) = (self.side.outcome(self.stamp), (tally, messages));
        ensure!(found == expected, "{name} of {} gave {found:?}, not {expected:?}", self.name);
        Ok(())
    }
}
