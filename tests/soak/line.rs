//! The socket on which the two ends of a session keep in step. No payload crosses it.

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, poll};
use rdma_verbs_tests::Result;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

/// Where an end of a lane gets the line for each session.
pub enum Door {
    Caller(PathBuf),
    Host(UnixListener),
}

impl Door {
    pub fn new(folder: &Path, lane: usize, side: usize) -> Result<Self> {
        let path = folder.join(lane.to_string());
        if side == 0 {
            return Ok(Self::Caller(path));
        }
        // A worker that was killed leaves its name behind.
        let _ = fs::remove_file(&path);
        Ok(Self::Host(UnixListener::bind(path)?))
    }

    /// Waits a moment for the other end.
    pub fn next(&self) -> Result<Option<Line>> {
        match self {
            Self::Caller(path) => {
                let call = UnixStream::connect(path);
                Ok(call.inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok().map(Line))
            }
            Self::Host(listener) => {
                let is_called =
                    poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 50u8)? > 0;
                Ok(is_called.then(|| listener.accept()).transpose()?.map(|(line, _)| Line(line)))
            }
        }
    }
}

pub struct Line(UnixStream);

impl Line {
    pub fn tell(&self, bytes: &[u8]) -> Result<()> {
        // A write learns of a hang-up a moment before a poll does.
        (&self.0).write_all(bytes).inspect_err(|_| self.hang_up()).context("the peer has left")
    }

    pub fn hear<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        (&self.0).read_exact(&mut bytes).context("the peer has left")?;
        Ok(bytes)
    }

    pub fn swap<const N: usize>(&self, bytes: [u8; N]) -> Result<[u8; N]> {
        self.tell(&bytes)?;
        self.hear()
    }

    /// Waits until the other end is here too.
    pub fn meet(&self) -> Result<()> {
        self.swap([0]).map(drop)
    }

    /// An end does this before it takes anything down, so the other knows why its work fails.
    pub fn hang_up(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    /// Is ready once the line is dead.
    pub fn death(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::empty())
    }

    pub fn is_dead(&self) -> bool {
        poll(&mut [self.death()], 0u8) == Ok(1)
    }
}
