//! Ends the wait for a dead peer, from another thread, so that a timed loop reads no clock.
//!
//! A receive never fails by itself. The watchdog aborts the queue pair, which flushes it.

use crate::link::{Link, Missing};
use anyhow::{Context, Error, Result, anyhow, bail};
use rdma_verbs::QueuePairHandle;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

const TICK: Duration = Duration::from_secs(1);
/// Longer than the 67 ms after which rdma-core's tools repeat an unacknowledged packet.
const LINGER: Duration = Duration::from_millis(100);
const FAREWELL: [u8; 1] = *b".";

pub struct Watchdog {
    progress: Arc<AtomicU64>,
    link: Option<Arc<Link>>,
    /// `Ok` once the peer has said farewell.
    verdict: mpsc::Receiver<Result<()>>,
}

impl Watchdog {
    /// Aborts `qp` when `link` closes, or after `patience` without [progress](Self::note).
    ///
    /// There is a `link` only if the peer has a watchdog on its other end.
    pub fn start(qp: QueuePairHandle, link: Option<Link>, patience: Duration) -> Result<Self> {
        let (sender, verdict) = mpsc::channel();
        let watchdog = Self { progress: Arc::default(), link: link.map(Arc::new), verdict };
        let (progress, link) = (watchdog.progress.clone(), watchdog.link.clone());
        let body = move || {
            let verdict = watch(&progress, link.as_deref(), patience);
            let failed = verdict.is_err();
            if sender.send(verdict).is_ok() && failed {
                // A device that cannot do this fails the work by itself.
                let _ = qp.abort();
            }
        };
        thread::Builder::new().spawn(body).context("cannot start a thread")?;
        Ok(watchdog)
    }

    /// Reports a count that grows while the peer is alive.
    #[inline]
    pub fn note(&self, progress: u64) {
        self.progress.store(progress, Ordering::Relaxed);
    }

    /// The reason for the abort, if there was one, or else `error`.
    pub fn explain(&self, error: Error) -> Error {
        self.verdict.try_recv().ok().and_then(Result::err).unwrap_or(error)
    }

    /// Stays until the peer is done too: it may still need its last message acknowledged.
    pub fn finish(self) -> Result<()> {
        let Some(link) = &self.link else {
            thread::sleep(LINGER);
            return Ok(());
        };
        link.send(&FAREWELL)?;
        self.verdict.recv()?
    }
}

fn watch(progress: &AtomicU64, link: Option<&Link>, patience: Duration) -> Result<()> {
    // Ticks are counted, not timed, so that stopping and resuming both ends is no silence.
    let (mut seen, mut silence) = (0, Duration::ZERO);
    while silence < patience {
        match link.map(|link| link.receive_within(TICK)) {
            None => thread::sleep(TICK),
            Some(Ok(FAREWELL)) => return Ok(()),
            Some(Ok(other)) => bail!("the peer sent a stray \"{}\"", other.escape_ascii()),
            Some(Err(error)) => match error.downcast()? {
                Missing::Closed => bail!("the peer left before the end"),
                Missing::Silent(_) => {}
            },
        }
        let now = progress.load(Ordering::Relaxed);
        silence = if now == seen { silence + TICK } else { Duration::ZERO };
        seen = now;
    }
    Err(anyhow!(Missing::Silent(patience)))
}
