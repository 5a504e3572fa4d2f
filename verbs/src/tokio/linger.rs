//! Polling on for a while after a completion. An answer often follows at once, and arming, sleeping
//! and waking take system calls at both ends.

use super::hub::State;
use crate::Result;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{mem, thread};

/// The turns of the runtime for which it lasts.
const TURNS: u32 = 24;
/// How long it polls in each of them. The runtime makes a system call between two.
const LOOK: Duration = Duration::from_micros(1);
/// A thread that keeps the core this long is other work, and not the device's.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// How many times as long as that work took the core is then not offered again.
const RESPITE: u32 = 100;

#[derive(Default)]
pub(super) struct Linger {
    idle_turns: u32,
    is_awaited: bool,
    keeps_core_until: Option<Instant>,
}

impl Linger {
    /// Takes a turn, and arms the queue if it was the last.
    pub(super) fn may_sleep(&mut self, state: &mut State) -> Result<bool> {
        if !state.dispatch() && state.is_awaited && self.idle_turns < TURNS {
            let start = Instant::now();
            while !state.dispatch() && start.elapsed() < LOOK {}
        }
        let was_busy = mem::take(&mut state.was_busy);
        self.idle_turns = if was_busy { 0 } else { self.idle_turns.saturating_add(1) };
        self.is_awaited = state.is_awaited;
        Ok(self.idle_turns > TURNS && state.cq.prepare_to_sleep()?)
    }

    /// Lets the other tasks run.
    pub(super) async fn end_turn(&mut self) {
        if self.idle_turns > 0 {
            self.give_way();
            return tokio::task::yield_now().await;
        }
        // That would wait for the runtime's system call, just when the answer is due.
        let mut has_yielded = false;
        poll_fn(|cx| {
            if mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    /// Offers the core to a software device's threads, which may need it to make the answer.
    fn give_way(&mut self) {
        if self.idle_turns < 2 || !self.is_awaited {
            return;
        }
        let start = Instant::now();
        if self.keeps_core_until.is_none_or(|until| start > until) {
            thread::yield_now();
            let away = start.elapsed();
            self.keeps_core_until = (away > TIME_SLICE).then(|| start + away * RESPITE);
        }
    }
}
