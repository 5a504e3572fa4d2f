//! Sleeping on descriptors.

use crate::{Error, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// When a wait ends, if ever.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// Sleeps until a descriptor is readable, and says which are. `None` means that time ran out.
    pub(crate) fn until_readable<const N: usize>(
        self,
        verb: &'static str,
        descriptors: [BorrowedFd<'_>; N],
    ) -> Result<Option<[bool; N]>> {
        let mut watched = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        loop {
            let left = self.0.map(|end| end.saturating_duration_since(Instant::now()).into());
            match ppoll(&mut watched, left, None) {
                Ok(0) => return Ok(None),
                Ok(_) => return Ok(Some(watched.map(|fd| fd.any().unwrap_or(true)))),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(Error::os(verb, errno)),
            }
        }
    }
}
