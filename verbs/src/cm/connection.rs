use super::link::{End, Link};
use super::watch::block_within;
use crate::{Error, ErrorKind, Result};
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

/// A view of a queue pair's connection, for any thread.
///
/// Dropping it changes nothing: the connection lasts until either queue pair closes or resets, or
/// either end disconnects or dies. The local queue pair has failed by the time that this says closed.
#[derive(Clone)]
pub struct Connection {
    pub(super) link: Arc<Link>,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) private_data: Arc<[u8]>,
}

impl Connection {
    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer sent when it connected or accepted. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Fails the queue pair, so that its work is flushed, and tells the peer. It does not wait.
    ///
    /// Sends that have not completed may be lost. Doing it again, or in a forked child, does nothing.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) {
        if self.link.service.owner.is_current() {
            self.link.end(End::by_this_side());
        }
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.why_closed().is_some()
    }

    /// What ended the connection, if it has ended. To a forked child it always has.
    pub fn why_closed(&self) -> Option<Error> {
        self.link.service.owner.check("connection").err().or_else(|| {
            let end = self.link.state.with(|state| state.end.clone().filter(|_| state.is_closed));
            end.map(End::into_error)
        })
    }

    /// Waits until the connection has ended.
    pub fn wait_closed(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let timeout = timeout.into();
        block_within(timeout, self.until_closed())
            .ok_or_else(|| timed_out("wait_closed", "the connection is still open", timeout))
    }

    /// Waits until the client's queue pair is ready too, which `accept` does not wait for.
    ///
    /// A server needs this only to send first without the delay of a retransmission.
    pub fn wait_established(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let timeout = timeout.into();
        block_within(timeout, self.until_established()).unwrap_or_else(|| {
            Err(timed_out("wait_established", "the client has not confirmed", timeout))
        })
    }

    /// A descriptor that is readable once the connection has ended. It is made on first use.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.link.service.owner.check("descriptor")?;
        self.link.state.descriptor("descriptor")
    }

    pub(crate) async fn until_closed(&self) {
        if self.link.service.owner.is_current() {
            self.link.state.until(|state| state.is_closed.then_some(())).await;
        }
    }

    pub(crate) async fn until_established(&self) -> Result<()> {
        self.link.service.owner.check("wait_established")?;
        let outcome = self.link.state.until(|state| match &state.end {
            _ if state.is_established => Some(Ok(())),
            Some(end) if state.is_closed => Some(Err(end.clone().into_error())),
            _ => None,
        });
        outcome.await
    }
}

pub(super) fn timed_out(verb: &'static str, what: &str, timeout: Option<Duration>) -> Error {
    let message = format_args!("{what} after {:?}", timeout.unwrap_or_default());
    Error::new(ErrorKind::TimedOut, verb, message)
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("local", &self.local).field("peer", &self.peer).finish()
    }
}
