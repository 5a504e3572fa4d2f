//! The game for an interface that polls. `peer.c` has the same loop.

use crate::game::{Clock, Game};
use crate::side::Side;
use anyhow::Result;
use std::{mem, thread};

/// Marks the tag of a receive. The rest of a tag is the queue pair's index.
pub const RECEIVE: u64 = 1 << 32;

pub trait Interface: Sized {
    /// Connects all queue pairs, each with a receive posted.
    fn connect(side: &mut Side, game: Game) -> Result<Self>;
    fn send(&mut self, index: usize) -> Result<()>;
    fn write(&mut self, index: usize) -> Result<()>;
    /// Gives each completion's tag to `seen`, and replaces each receive.
    fn poll(&mut self, seen: impl FnMut(u64)) -> Result<()>;
}

/// Gives the client's messages a second. The server plays until it is killed.
pub fn play<I: Interface>(mut side: Side, game: Game) -> Result<f64> {
    // Left open, so that the server sees no failure.
    let mut queues = mem::ManuallyDrop::new(I::connect(&mut side, game)?);
    side.settle();
    let is_client = side.is_client();
    if !is_client && !game.is_echo {
        loop {
            thread::park();
        }
    }
    let (mut busy, mut clock) = (vec![0; side.count], Clock::new(game));
    let (mut allowed, mut next, mut done) = (if is_client { game.window } else { 0 }, 0, 0);
    loop {
        while allowed > 0 && busy[next] < game.send_depth {
            if game.is_echo { queues.send(next) } else { queues.write(next) }?;
            busy[next] += 1;
            allowed -= 1;
            next = if next + 1 == busy.len() { 0 } else { next + 1 };
        }
        queues.poll(|tag| {
            if tag < RECEIVE {
                busy[tag as usize] -= 1;
            }
            if tag >= RECEIVE || !game.is_echo {
                allowed += 1;
                done += 1;
            }
        })?;
        if is_client && let Some(rate) = clock.rate(done) {
            mem::forget(side);
            return Ok(rate);
        }
    }
}
