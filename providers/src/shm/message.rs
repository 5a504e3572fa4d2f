//! What contexts say to each other over their sockets. No payload goes this way.

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::Pid;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of these messages and of the shared layout. Every message starts with it.
pub(super) const VERSION: u32 = 4;

/// An arena and a channel.
const MAX_FILES: usize = 2;

/// Asks for a [`Description`] of a queue pair.
pub(super) const DESCRIBE: u32 = 1;
/// Asks the agent to look at a queue pair's mailbox, or at none, and for alerts, and to answer with the same message.
pub(super) const KNOCK: u32 = 2;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Request {
    pub(super) version: u32,
    pub(super) kind: u32,
    pub(super) qp_number: u32,
    _padding: u32,
    /// The context that asks for a description.
    pub(super) host: u64,
}

impl Request {
    pub(super) fn new(kind: u32, qp_number: u32) -> Self {
        Self { version: VERSION, kind, qp_number, _padding: 0, host: 0 }
    }

    pub(super) fn describe(qp_number: u32, host: u64) -> Self {
        Self { host, ..Self::new(DESCRIBE, qp_number) }
    }
}

/// Where a queue pair is. It comes with the arena, and with the channel of its receives if any.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Description {
    pub(super) version: u32,
    /// 0 if there is no such queue pair, and then the rest is 0 too.
    pub(super) slots: u32,
    pub(super) pieces: u32,
    pub(super) domain: u32,
    pub(super) member: u32,
    pub(super) qp_number: u32,
    pub(super) qp_type: u32,
    /// 0 unless its receives come from a pool.
    pub(super) pool_slots: u32,
    pub(super) pool_pieces: u32,
    pub(super) recv_domain: u32,
    /// The asker's name in claims.
    pub(super) caller: u32,
    pub(super) asymmetric_fences: u16,
    pub(super) test_device: u16,
    pub(super) process: u64,
    pub(super) host: u64,
    pub(super) device_offset: u64,
    pub(super) block_offset: u64,
    pub(super) board_offset: u64,
    pub(super) pool_offset: u64,
}

/// How soon to try again when `accept` fails. Listeners are edge-triggered, so that running out of
/// descriptors spins nobody, and so they do not report the same caller twice.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn socket(flags: SocketFlags) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)
}

/// Sends without blocking, and without SIGPIPE.
pub(crate) fn send(
    socket: impl AsFd,
    message: &(impl IntoBytes + Immutable),
    files: &[BorrowedFd<'_>],
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(message.as_bytes())], &mut control, flags).map(drop)
}

/// Receives a message and its files. A message of another length is cut or padded with zeros, so
/// check its version. A closed socket is `CONNRESET`.
pub(super) fn receive<T: FromBytes + IntoBytes>(
    socket: impl AsFd,
    flags: RecvFlags,
) -> Result<(T, Vec<OwnedFd>), Errno> {
    let mut message = T::new_zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [IoSliceMut::new(message.as_mut_bytes())];
    let received = retry_on_intr(|| {
        net::recvmsg(&socket, &mut bytes, &mut control, flags | RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut files = Vec::new();
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = item {
            files.extend(rights);
        }
    }
    match received.bytes {
        0 => Err(Errno::CONNRESET),
        // The kernel drops the files that the process has no descriptors for.
        _ if received.flags.contains(net::ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        _ => Ok((message, files)),
    }
}

/// Who is at the other end of a socket.
pub(crate) struct Owner {
    pub(crate) uid: u32,
    /// `None` from another pid namespace.
    pub(super) pid: Option<Pid>,
}

// By nix, as rustix's form of this cannot hold the pid 0 that another namespace gives.
pub(crate) fn owner(socket: &impl AsFd) -> Result<Owner, Errno> {
    let found = getsockopt(socket, PeerCredentials)
        .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
    Ok(Owner { uid: found.uid(), pid: Pid::from_raw(found.pid()) })
}
