//! Why a connection was not made.

use crate::raw::cm::{EventKind, reason};
use crate::{Error, ErrorKind};
use std::net::SocketAddr;
use std::{fmt, io};

/// A failure to connect. `?` turns it into an [`Error`].
#[derive(Clone)]
pub struct ConnectError {
    error: Error,
    refusal: Option<Refusal>,
}

/// The two ways in which the other machine says no.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "rdma_reject_msg")]
pub enum Refusal {
    /// Nobody listens at the address. The queue pair is as it was, so it can try again.
    NoListener,
    /// The listener rejected the request, or dropped it.
    Rejected {
        /// What it sent with the rejection. InfiniBand and RoCE pad that with zeros.
        private_data: Vec<u8>,
    },
}

impl ConnectError {
    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// How the other machine refused, if it did.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub(super) fn no_listener(peer: SocketAddr, device: &str) -> Self {
        let reach =
            if device == "shm0" { ", which reaches only this user's processes" } else { "" };
        let message = format_args!("nobody listens on {peer} through {device}{reach}");
        let error = Error::new(ErrorKind::Refused, "connect", message);
        Self { error, refusal: Some(Refusal::NoListener) }
    }

    /// Words the event that ended a handshake.
    pub(super) fn of_event(
        (kind, status, private_data): (EventKind, i32, Vec<u8>),
        peer: SocketAddr,
        device: &str,
    ) -> Self {
        let error = |kind, message: fmt::Arguments<'_>| Error::new(kind, "connect", message);
        match (kind, status) {
            (EventKind::REJECTED, reason::NO_LISTENER) => Self::no_listener(peer, device),
            (EventKind::REJECTED, reason::REFUSED | ..0) => Self {
                error: error(ErrorKind::Refused, format_args!("{peer} refused the connection")),
                refusal: Some(Refusal::Rejected { private_data }),
            },
            (EventKind::REJECTED, reason::WRONG_MTU) => error(
                ErrorKind::Refused,
                format_args!(
                    "the network interface of {peer} has a lower MTU than that of {device}; give both the same"
                ),
            )
            .into(),
            (EventKind::REJECTED, _) => error(
                ErrorKind::Refused,
                format_args!(
                    "the connection manager at {peer} refused, with InfiniBand's reason {status}"
                ),
            )
            .into(),
            (EventKind::UNREACHABLE, _) => {
                of_status("connect", status).context(format_args!("{peer} does not answer")).into()
            }
            (EventKind::CONNECT_ERROR, _) if status == -libc::EPROTO => error(
                ErrorKind::Unsupported,
                format_args!("{peer} speaks another version of the handshake; update both ends"),
            )
            .into(),
            _ => closure(kind, status).context(format_args!("cannot connect to {peer}")).into(),
        }
    }
}

pub(super) fn of_status(verb: &'static str, status: i32) -> Error {
    Error::os(verb, io::Error::from_raw_os_error(status.saturating_abs()))
}

/// Words the event that ended a connection.
pub(super) fn closure(kind: EventKind, status: i32) -> Error {
    let (kind, message) = match kind {
        EventKind::DEVICE_REMOVAL => (ErrorKind::NoDevice, "the device is being removed"),
        EventKind::DISCONNECTED | EventKind::REJECTED => {
            (ErrorKind::Disconnected, "the peer has disconnected, or ended")
        }
        _ => return of_status("connection", status).context("the handshake failed"),
    };
    Error::new(kind, "connection", message)
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, refusal: None }
    }
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        error.error
    }
}

impl From<ConnectError> for io::Error {
    fn from(error: ConnectError) -> Self {
        error.error.into()
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl std::error::Error for ConnectError {}
