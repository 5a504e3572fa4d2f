//! The TCP connection between a tool's two ends.

use anyhow::{Context, Result, bail};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

/// Which end this process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// A connection on which no wait is endless.
pub struct Link {
    stream: TcpStream,
    pub role: Role,
    /// How long the peer may take over anything.
    pub timeout: Duration,
    pub local: IpAddr,
    pub peer: IpAddr,
}

/// Why a message did not arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer was silent for {0:?} (see --timeout)")]
    Silent(Duration),
}

impl Link {
    pub fn new(stream: TcpStream, role: Role, timeout: Duration) -> Result<Self> {
        let prepare = || -> io::Result<_> {
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(timeout))?;
            Ok([stream.local_addr()?, stream.peer_addr()?].map(|end| end.ip().to_canonical()))
        };
        let [local, peer] = prepare().context("the peer closed the connection at once")?;
        Ok(Self { stream, role, timeout, local, peer })
    }

    /// Whether both ends are on one machine.
    pub fn is_local(&self) -> bool {
        self.peer.is_loopback() || self.peer == self.local
    }

    pub fn send(&self, message: &[u8]) -> Result<()> {
        (&self.stream).write_all(message).context("cannot write to the peer")
    }

    /// Reads a message of `N` bytes. The error is a [`Missing`] only if none of it came.
    pub fn receive<const N: usize>(&self) -> Result<[u8; N]> {
        self.receive_within(self.timeout)
    }

    /// Like [`receive`](Self::receive), with another time limit.
    pub fn receive_within<const N: usize>(&self, timeout: Duration) -> Result<[u8; N]> {
        let start = Instant::now();
        let (mut message, mut filled) = ([0; N], 0);
        let missing = loop {
            if filled == N {
                return Ok(message);
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                break Missing::Silent(timeout);
            }
            self.stream.set_read_timeout(Some(left))?;
            match (&self.stream).read(&mut message[filled..]) {
                Ok(0) => break Missing::Closed,
                Ok(count) => filled += count,
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::Interrupted => {}
                    ErrorKind::ConnectionReset => break Missing::Closed,
                    _ => return Err(error).context("cannot read from the peer"),
                },
            }
        };
        if filled == 0 {
            bail!(missing);
        }
        bail!("{missing} after {filled} of {N} bytes: \"{}\"", message[..filled].escape_ascii())
    }
}
