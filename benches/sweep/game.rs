//! What the two ends do, and the clock.

use anyhow::{Error, Result, bail};
use std::str::FromStr;
use std::time::{Duration, Instant};

/// Messages go to the queue pairs in turn. In an echo, the server answers each with one as long
/// before the next leaves. Otherwise they are a stream of writes to a server that sleeps.
#[derive(Clone, Copy)]
pub struct Game {
    pub is_echo: bool,
    pub size: usize,
    /// For each of the client's threads.
    pub queue_pairs: usize,
    pub threads: usize,
    /// The messages that are under way at once.
    pub window: usize,
    pub send_depth: u32,
    duration: Duration,
}

impl FromStr for Game {
    type Err = Error;

    /// `echo|write,SIZE,QUEUE_PAIRS,THREADS,WINDOW,SEND_DEPTH,MILLISECONDS`
    fn from_str(text: &str) -> Result<Self> {
        let [kind, size, queue_pairs, threads, window, send_depth, millis] =
            text.split(',').collect::<Vec<_>>()[..]
        else {
            bail!("{text:?} is no game");
        };
        Ok(Self {
            is_echo: kind == "echo",
            size: size.parse()?,
            queue_pairs: queue_pairs.parse()?,
            threads: threads.parse()?,
            window: window.parse()?,
            send_depth: send_depth.parse()?,
            duration: Duration::from_millis(millis.parse()?),
        })
    }
}

/// Starts once every queue pair has been used, and looks at the time ever more seldom.
pub struct Clock {
    game: Game,
    start: Option<(Instant, u64)>,
    next_look: u64,
}

impl Clock {
    pub fn new(game: Game) -> Self {
        Self { game, start: None, next_look: game.queue_pairs.max(game.window) as u64 }
    }

    /// The messages a second, once the time is up. `done` counts round trips or writes.
    #[inline]
    pub fn rate(&mut self, done: u64) -> Option<f64> {
        if done < self.next_look { None } else { self.look(done) }
    }

    #[cold]
    fn look(&mut self, done: u64) -> Option<f64> {
        let (start, before) = *self.start.get_or_insert_with(|| (Instant::now(), done));
        let (elapsed, timed) = (start.elapsed(), done - before);
        self.next_look = done + timed / 8 + self.game.window as u64;
        let messages = timed * if self.game.is_echo { 2 } else { 1 };
        (elapsed >= self.game.duration).then(|| messages as f64 / elapsed.as_secs_f64())
    }
}
