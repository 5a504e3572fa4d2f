//! What is known about a failed request beyond its status.

use crate::lock;
use crate::{
    AckTimeout, Error, ErrorKind, EventKind, Gid, Mtu, Opcode, Provider, QpType, Status, Transport,
};
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

/// Below this, a busy or distant peer is late before the retries have run out.
const SHORT_TIMEOUT: Duration = Duration::from_millis(4);
/// The largest path MTU that every Ethernet carries.
const SAFE_MTU: Mtu = Mtu::BYTES_1024;

/// The two ends of a queue pair and the path between them, as they were when it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The service.
    pub qp_type: QpType,
    /// The local queue pair number.
    pub qp_number: u32,
    /// The peer's queue pair number. It is 0 where there is no one peer, and on iWARP.
    pub peer_qp_number: u32,
    /// The local GID. It is zero if the path has no route, or the address has gone.
    pub gid: Gid,
    /// The peer's GID. It is zero if the path has no route.
    pub peer_gid: Gid,
    /// The peer's LID, or 0.
    pub peer_lid: u16,
    /// The path MTU.
    pub mtu: Mtu,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The wait for an acknowledgement.
    pub ack_timeout: AckTimeout,
    /// Retransmissions after a timeout.
    pub retries: u8,
    /// Retransmissions when the peer has no receive posted.
    pub rnr_retries: u8,
    pub(super) is_port_down: bool,
    pub(super) transport: Transport,
    pub(super) provider: Option<Provider>,
}

impl Link {
    fn is_routed(&self) -> bool {
        !self.peer_gid.is_zero() && self.provider != Some(Provider::Shm)
    }

    fn why_silent(&self) -> &'static str {
        let is_link_local =
            matches!(self.peer_gid.to_ip(), IpAddr::V6(peer) if peer.is_unicast_link_local());
        if self.is_port_down {
            "the local port is down"
        } else if self.is_routed() && self.gid.is_zero() {
            "the local address was removed from its interface"
        } else if self.is_routed() && self.hop_limit <= 1 {
            "the hop limit lets no packet cross a router; raise hop_limit or, on RoCE, the `hoplimit` of the IP route"
        } else if self.ack_timeout.duration().is_some_and(|timeout| timeout < SHORT_TIMEOUT) {
            "ack_timeout is too short for a busy or distant peer; raise it"
        } else if !self.is_routed() {
            "the peer has ended, stopped, closed its queue pair, or not connected it to this one"
        } else if is_link_local {
            "the peer has gone, or its link-local GID is on another link; give both ends routable addresses"
        } else if self.mtu > SAFE_MTU {
            "the peer has gone, a firewall drops UDP port 4791, or, if short messages pass, a hop cannot carry the path MTU; `verbs doctor HOST` tells which"
        } else {
            "the peer has gone, it never connected to this queue pair, or a firewall drops UDP port 4791; `verbs doctor HOST` tells which"
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} queue pair {}", self.qp_type, self.qp_number)?;
        if !self.gid.is_zero() {
            write!(f, " at {}", self.gid.to_ip())?;
        }
        if self.peer_qp_number != 0 {
            write!(f, " to queue pair {}", self.peer_qp_number)?;
        } else if !self.peer_gid.is_zero() {
            f.write_str(" to the peer")?;
        }
        if !self.peer_gid.is_zero() {
            write!(f, " at {}", self.peer_gid.to_ip())?;
        } else if self.peer_lid != 0 {
            write!(f, " at LID {}", self.peer_lid)?;
        }
        if self.peer_qp_number == 0 {
            return Ok(());
        }
        write!(f, ", MTU {}", self.mtu)?;
        if self.is_routed() {
            write!(f, ", hop limit {}", self.hop_limit)?;
        }
        if self.qp_type == QpType::RC {
            let Self { ack_timeout, retries, rnr_retries, .. } = self;
            write!(
                f,
                ", ack timeout {ack_timeout:?}, {retries} retries, {rnr_retries} RNR retries"
            )?;
        }
        Ok(())
    }
}

/// The first thing that went wrong on a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The raw level does not learn a failed request's opcode.
    Request {
        opcode: Option<Opcode>,
        status: Status,
    },
    Doorbell {
        errno: i32,
    },
    Event(EventKind),
    Aborted,
    Disconnected,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Request { opcode: Some(opcode), status } => {
                write!(f, "its first failure was a {opcode:?}: {status}")
            }
            Self::Request { opcode: None, status } => write!(f, "its first failure was: {status}"),
            Self::Doorbell { errno } => {
                write!(f, "a post or its doorbell failed: {}", io::Error::from_raw_os_error(errno))
            }
            Self::Event(kind) => kind.fmt(f),
            Self::Aborted => f.write_str("this program aborted it"),
            Self::Disconnected => f.write_str("the connection has ended"),
        }
    }
}

/// A failed request's status, expanded: the peer and the path, the first failure on that queue pair,
/// and the likely cause. It displays as all of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    status: Status,
    first: Option<Cause>,
    link: Option<Link>,
}

impl Diagnosis {
    /// How the request ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The first real failure that was seen on the queue pair. It is why the rest were flushed.
    pub fn first_failure(&self) -> Option<Status> {
        match self.first? {
            Cause::Request { status, .. } => Some(status),
            Cause::Doorbell { .. } => Some(Status::LOCAL_OPERATION),
            Cause::Event(_) | Cause::Aborted | Cause::Disconnected => None,
        }
    }

    /// The ends and the path, unless the queue pair was closed before any failure was seen.
    pub fn link(&self) -> Option<Link> {
        self.link
    }

    /// What most likely went wrong, where the link tells more than the status does.
    pub fn likely_cause(&self) -> Option<&'static str> {
        let link = self.link?;
        let status = if self.is_secondary() { self.first_failure() } else { Some(self.status) };
        Some(match (status, self.first) {
            (Some(Status::RETRY_EXCEEDED), _) => link.why_silent(),
            (Some(Status::LOCAL_OPERATION), _) if link.is_port_down => "the local port is down",
            (Some(Status::RNR_RETRY_EXCEEDED), _) if link.rnr_retries == 0 => {
                "rnr_retries is 0, so a receive that is late by any time fails the send"
            }
            (Some(_), _) | (_, Some(Cause::Aborted | Cause::Event(_))) => return None,
            _ if link.is_port_down => "the local port is down",
            _ if link.transport == Transport::IWARP => {
                "the peer has gone, a key or a range was wrong, or a send found no receive posted: iWARP has no RNR retry, so post receives first"
            }
            (_, None) if link.qp_type == QpType::RC => {
                "the peer sent a bad request, or an earlier request here had a wrong local key or range"
            }
            _ => return None,
        })
    }

    /// Whether the request only suffered from an earlier failure.
    fn is_secondary(&self) -> bool {
        matches!(self.status, Status::FLUSHED | Status::CANCELLED)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.fmt(f)?;
        if let Some(first) = self.first.filter(|_| self.is_secondary()) {
            write!(f, "; {first}")?;
        }
        if let Some(cause) = self.likely_cause() {
            write!(f, ". Likely cause: {cause}")?;
        }
        self.link.map_or(Ok(()), |link| write!(f, " [{link}]"))
    }
}

impl std::error::Error for Diagnosis {}

impl From<Diagnosis> for Error {
    fn from(diagnosis: Diagnosis) -> Self {
        Self::new(ErrorKind::WorkFailed, "poll_cq", diagnosis)
    }
}

/// What has gone wrong on a queue pair since it was made or reset. It outlives the queue pair.
#[derive(Default)]
pub(crate) struct Failures {
    known: Mutex<Diagnosis>,
    /// A task that waits on the queue pair with nothing posted, so that no flush would wake it.
    watcher: Mutex<Option<Waker>>,
}

impl Failures {
    /// Keeps the first cause. A request's own failure says more than the news that follows from it,
    /// and may be polled later.
    pub(crate) fn note(&self, cause: Cause) {
        let first = &mut self.lock().first;
        let says_more = matches!(cause, Cause::Request { .. })
            && matches!(first, Some(Cause::Aborted | Cause::Disconnected | Cause::Event(_)));
        if first.is_none() || says_more {
            *first = Some(cause);
        }
    }

    pub(crate) fn note_request(&self, opcode: Option<Opcode>, status: Status) {
        if status != Status::FLUSHED {
            self.note(Cause::Request { opcode, status });
        }
    }

    pub(super) fn note_link(&self, link: impl FnOnce() -> Link) {
        self.lock().link.get_or_insert_with(link);
    }

    pub(crate) fn has_link(&self) -> bool {
        self.lock().link.is_some()
    }

    pub(crate) fn diagnose(&self, status: Status) -> Diagnosis {
        Diagnosis { status, ..*self.lock() }
    }

    pub(super) fn clear(&self) {
        *self.lock() = Diagnosis::default();
    }

    fn lock(&self) -> MutexGuard<'_, Diagnosis> {
        lock(&self.known)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn watch(&self, waker: &Waker) {
        let _earlier = self.watcher().replace(waker.clone());
    }

    pub(super) fn wake(&self) {
        let watcher = self.watcher().take();
        watcher.into_iter().for_each(Waker::wake);
    }

    fn watcher(&self) -> MutexGuard<'_, Option<Waker>> {
        lock(&self.watcher)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routed() -> Link {
        Link {
            qp_type: QpType::RC,
            qp_number: 17,
            peer_qp_number: 18,
            gid: IpAddr::from([192, 0, 2, 1]).into(),
            peer_gid: IpAddr::from([198, 51, 100, 2]).into(),
            peer_lid: 0,
            mtu: Mtu::BYTES_4096,
            hop_limit: 64,
            ack_timeout: AckTimeout::at_least(Duration::from_millis(250)),
            retries: 6,
            rnr_retries: 6,
            is_port_down: false,
            transport: Transport::INFINIBAND,
            provider: Some(Provider::Rxe),
        }
    }

    fn flush_after_silence(link: Link) -> String {
        let failures = Failures::default();
        failures.note(Cause::Disconnected);
        failures.note_request(Some(Opcode::WRITE), Status::RETRY_EXCEEDED);
        failures.note_request(Some(Opcode::SEND), Status::GENERAL);
        failures.note_link(|| link);
        failures.diagnose(Status::FLUSHED).to_string()
    }

    #[test]
    fn a_flush_expands_to_the_first_failure_and_the_path() {
        let text = flush_after_silence(routed());
        for part in ["a WRITE: retries exceeded", "17 at 192.0.2.1", "18 at 198.51.100.2"] {
            assert!(text.contains(part), "{text}");
        }
        assert!(text.contains("MTU 4096, hop limit 64, ack timeout 268"), "{text}");
    }

    #[test]
    fn silence_is_blamed_on_what_the_link_shows() {
        for (link, cause) in [
            (Link { is_port_down: true, ..routed() }, "port is down"),
            (Link { gid: Gid::default(), ..routed() }, "address was removed"),
            (Link { hop_limit: 1, ..routed() }, "raise hop_limit"),
            (Link { ack_timeout: AckTimeout::at_least(Duration::ZERO), ..routed() }, "too short"),
            (routed(), "cannot carry the path MTU"),
        ] {
            assert!(flush_after_silence(link).contains(cause), "{cause}");
        }
    }
}
