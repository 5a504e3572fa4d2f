//! Ends the wait for a dead peer, from another thread, so that a timed loop reads no clock.
//!
//! A receive never fails by itself. The watchdog aborts the queue pair, which flushes it. But
//! `shm0` keeps back memory that a stopped peer may still write to, so waits also ask the watchdog.

use crate::interrupt;
use crate::link::{Link, Missing};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use rdma_verbs::{
    Completion, CompletionError, CompletionQueue, PostError, QueuePairHandle, Status,
};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

/// Well under the shortest `--timeout`, so that a heartbeat is never late.
const TICK: Duration = Duration::from_millis(250);
/// Longer than the 67 ms after which rdma-core's tools repeat an unacknowledged packet.
const LINGER: Duration = Duration::from_millis(100);
const FAREWELL: [u8; 1] = *b".";
/// Tells of progress. The target of one-sided work sees none of its own.
const HEARTBEAT: [u8; 1] = *b"+";

pub struct Watchdog {
    shared: Arc<Shared>,
    /// `Ok` once the peer has said farewell.
    verdict: mpsc::Receiver<Result<()>>,
}

struct Shared {
    progress: AtomicU64,
    gave_up: AtomicBool,
    link: Option<Link>,
}

impl Watchdog {
    /// Aborts `qp` at Ctrl-C, when `link` closes, or after `patience` without
    /// [progress](Self::note) at either end.
    ///
    /// There is a `link` only if the peer has a watchdog on its other end.
    pub fn start(qp: QueuePairHandle, link: Option<Link>, patience: Duration) -> Result<Self> {
        interrupt::catch()?;
        let (sender, verdict) = mpsc::channel();
        let shared = Arc::new(Shared { progress: 0.into(), gave_up: false.into(), link });
        let watchdog = Self { shared: shared.clone(), verdict };
        let body = move || {
            let verdict = shared.watch(patience);
            let failed = verdict.is_err();
            if sender.send(verdict).is_ok() && failed {
                shared.gave_up.store(true, Ordering::Release);
                // A device that cannot do this fails the work by itself.
                let _ = qp.abort();
            }
        };
        let thread = thread::Builder::new().name("watchdog".into());
        thread.spawn(body).context("cannot start a thread")?;
        Ok(watchdog)
    }

    /// Reports a count that changes while the peer is alive.
    #[inline]
    pub fn note(&self, progress: u64) {
        self.shared.progress.store(progress, Ordering::Relaxed);
    }

    /// Fails once it has given up on the peer.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.shared.gave_up.load(Ordering::Acquire), "the peer is gone");
        Ok(())
    }

    /// Sleeps until there is a completion, or it gives up.
    pub fn wait(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        loop {
            if let Some(completion) = cq.wait(TICK)?.next() {
                return Ok(completion);
            }
            self.check()?;
        }
    }

    /// The reason for the abort, if there was one, or else `error`.
    pub fn explain(&self, error: Error) -> Error {
        // A connection manager may flush the work of a dead peer just before the link closes.
        let status = error.downcast_ref::<CompletionError>().map(|failed| failed.status());
        let is_echo = status == Some(Status::FLUSHED) || error.is::<PostError>();
        let verdict = self.verdict.recv_timeout(if is_echo { TICK } else { Duration::ZERO });
        // With `--loopback`, Ctrl-C reaches the peer too, which may be the first to leave.
        interrupt::check().err().or(verdict.ok().and_then(Result::err)).unwrap_or(error)
    }

    /// Stays until the peer is done too: it may still need its last message acknowledged.
    pub fn finish(self) -> Result<()> {
        let Some(link) = &self.shared.link else {
            thread::sleep(LINGER);
            return Ok(());
        };
        link.send(&FAREWELL)?;
        self.verdict.recv()?
    }
}

impl Shared {
    fn watch(&self, patience: Duration) -> Result<()> {
        // Ticks are counted, not timed, so that stopping and resuming both ends is no silence.
        let (mut seen, mut silence) = (0, Duration::ZERO);
        while silence < patience {
            interrupt::check()?;
            match self.link.as_ref().map(|link| link.receive_within(TICK)) {
                None => thread::sleep(TICK),
                Some(Ok(FAREWELL)) => return Ok(()),
                Some(Ok(HEARTBEAT)) => {
                    silence = Duration::ZERO;
                    continue;
                }
                Some(Ok(other)) => bail!("the peer sent a stray \"{}\"", other.escape_ascii()),
                Some(Err(error)) => match error.downcast()? {
                    Missing::Closed => bail!("the peer left before the end"),
                    Missing::Silent(_) => {}
                },
            }
            silence += TICK;
            let now = self.progress.load(Ordering::Relaxed);
            if now != seen {
                (seen, silence) = (now, Duration::ZERO);
                // If the peer has left, the next read says so.
                let _ = self.link.as_ref().map(|link| link.send(&HEARTBEAT));
            }
        }
        Err(anyhow!(Missing::Silent(patience)))
    }
}
