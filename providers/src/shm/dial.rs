//! Asking another context where one of its queue pairs is.

use super::address::BLOCK;
use super::host::Host;
use super::link::Link;
use super::message::{self, Description, Request, VERSION};
use super::peer::Peer;
use crate::contract::{AddressVector, Error, ErrorKind, QpType, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, RecvFlags, SocketAddrUnix, SocketFlags};
use rustix::process::Pid;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

const VERB: &str = "modify_qp";
/// How long a peer's agent has to describe a queue pair that is being connected to.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to call again when it hangs up.
const REDIALS: usize = 3;
/// How long unreliable work waits for a peer's agent before it goes on without.
pub(super) const UNRELIABLE_TIMEOUT: Duration = Duration::from_secs(1);

/// A new line to a context of this user's.
pub(super) struct Call {
    socket: OwnedFd,
    pid: Option<Pid>,
    made: Instant,
}

impl Call {
    /// Whether the other end has spoken or hung up, or does within `wait`.
    pub(super) fn is_answered(&self, wait: Duration) -> bool {
        let wait = Timespec::try_from(wait).unwrap_or_default();
        retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&wait)))
            == Ok(1)
    }

    /// What is left of [`UNRELIABLE_TIMEOUT`].
    pub(super) fn time_left(&self) -> Duration {
        UNRELIABLE_TIMEOUT.saturating_sub(self.made.elapsed())
    }
}

/// `None` means that nobody is there.
fn outcome<T>(result: Result<T, Errno>, number: u32) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::CONNREFUSED) => Ok(None),
        Err(Errno::CONNRESET | Errno::PIPE) => {
            let message = format_args!(
                "the process that owns queue pair {number:#x} hung up without an answer; it is out of memory or descriptors, or this process has changed its user since it opened the device"
            );
            Err(Error::new(ErrorKind::Disconnected, VERB, message))
        }
        Err(Errno::AGAIN) => {
            let message = format_args!(
                "the process that owns queue pair {number:#x} did not answer within {CONNECT_TIMEOUT:?}; it is stopped, or out of descriptors"
            );
            Err(Error::new(ErrorKind::TimedOut, VERB, message))
        }
        Err(errno) => Err(Error::os(VERB, errno)),
    }
}

impl Host {
    /// Finds the queue pair to connect to. `None` means that there is none of that type.
    pub(super) fn find_peer(
        &self,
        path: &AddressVector,
        number: u32,
        qp_type: QpType,
    ) -> Result<Option<Peer>> {
        if path.route.is_none() && path.dest_lid != self.lid {
            let message = format_args!(
                "dest_lid is {:#x}, but shared memory reaches only this user's processes on this machine, whose LID is {:#x}",
                path.dest_lid, self.lid
            );
            return Err(Error::new(ErrorKind::Unreachable, VERB, message));
        }
        let ask = || {
            let call = self.call_owner(number, SocketFlags::empty())?;
            call.map_or(Ok(None), |call| self.take_answer(call, number, qp_type))
        };
        // An owner that is closing hangs up too, and soon is not there to be called.
        for _ in 0..REDIALS {
            match ask() {
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                answer => return answer,
            }
        }
        ask()
    }

    /// Asks the owner of a queue pair number to describe it.
    pub(super) fn call_owner(&self, number: u32, flags: SocketFlags) -> Result<Option<Call>> {
        let address =
            self.address.socket(number / BLOCK).map_err(|cause| Error::os(VERB, cause))?;
        self.call(&address, number, flags)
    }

    pub(super) fn call(
        &self,
        address: &SocketAddrUnix,
        number: u32,
        flags: SocketFlags,
    ) -> Result<Option<Call>> {
        let Some((socket, owner)) = outcome(dial(address, flags), number)? else { return Ok(None) };
        // Anyone can bind an abstract name, so the name proves nothing.
        if owner.uid != self.address.user {
            return Err(self.address.other_user(VERB, owner.uid));
        }
        let request = Request::describe(number, self.id);
        let sent = outcome(message::send(&socket, &request, &[]), number)?;
        Ok(sent.map(|()| Call { socket, pid: owner.pid, made: Instant::now() }))
    }

    /// Maps the queue pair that the answer describes.
    pub(super) fn take_answer(
        &self,
        call: Call,
        number: u32,
        qp_type: QpType,
    ) -> Result<Option<Peer>> {
        let answer = message::receive::<Description>(&call.socket, RecvFlags::empty());
        let Some((description, files)) = outcome(answer, number)? else { return Ok(None) };
        if description.version != VERSION {
            let message = format_args!(
                "the peer speaks version {} of the shared memory protocol and this process version {VERSION}; run the same release at both ends",
                description.version
            );
            return Err(Error::new(ErrorKind::Unsupported, VERB, message));
        }
        let mut files = files.into_iter();
        let Some(arena) = files.next().filter(|_| description.qp_type == qp_type.0.into()) else {
            return Ok(None);
        };
        // The link that there is, or else one on this socket.
        let is_local = description.process == self.arena.process;
        let link = self.links.get_or_make(description.host, || {
            Link::new(&self.agent, call.socket, call.pid, arena, &description, is_local)
        });
        self.agent.make_room(self.links.len());
        let mut peer = link
            .and_then(|link| Peer::new(link, &description, files.next(), self.fences))
            .map_err(|cause| Error::os(VERB, cause).context("cannot map the peer's queue pair"))?;
        peer.faults = self.identity.faults_of(description.test_device);
        Ok(Some(peer))
    }
}

fn dial(address: &SocketAddrUnix, flags: SocketFlags) -> Result<(OwnedFd, message::Owner), Errno> {
    let socket = message::socket(flags)?;
    if !flags.contains(SocketFlags::NONBLOCK) {
        for direction in [Timeout::Send, Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(CONNECT_TIMEOUT))?;
        }
    }
    retry_on_intr(|| net::connect(&socket, address))?;
    let owner = message::owner(&socket)?;
    Ok((socket, owner))
}
