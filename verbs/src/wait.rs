//! Sleeping on descriptors.

use crate::{Error, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// When a wait ends, if ever.
pub(crate) struct Deadline {
    end: Option<Instant>,
    /// The whole timeout, until the first sleep has used it. That spares it a reading of the clock.
    unspent: Option<Duration>,
}

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        let end = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { end, unspent: end.and(timeout) }
    }

    /// Sleeps on `fd` until `take` gives something. `None` means that time ran out.
    pub(crate) fn until_taken<T>(
        &mut self,
        verb: &'static str,
        fd: BorrowedFd<'_>,
        mut take: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        while self.until_readable(verb, [fd])?.is_some() {
            if let Some(taken) = take()? {
                return Ok(Some(taken));
            }
        }
        Ok(None)
    }

    /// Sleeps until a descriptor is readable, and says which are. `None` means that time ran out.
    pub(crate) fn until_readable<const N: usize>(
        &mut self,
        verb: &'static str,
        descriptors: [BorrowedFd<'_>; N],
    ) -> Result<Option<[bool; N]>> {
        let mut watched = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        loop {
            let left = || self.end.map(|end| end.saturating_duration_since(Instant::now()));
            let left = self.unspent.take().or_else(left).map(Into::into);
            match ppoll(&mut watched, left, None) {
                Ok(0) => return Ok(None),
                Ok(_) => return Ok(Some(watched.map(|fd| fd.any().unwrap_or(true)))),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(Error::os(verb, errno)),
            }
        }
    }
}
