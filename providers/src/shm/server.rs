//! What the agent does for peers.
#![allow(unsafe_code)]

use super::agent::Watchee;
use super::copy::at;
use super::host::Host;
use super::layout::BOUNCE_BYTES;
use super::listener::Role;
use super::lock;
use super::message::{self, DESCRIBE, Description, KNOCK, Request, VERSION};
use super::qp::Qp;
use crate::contract::QpType;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, accept_with};
use rustix::process::Pid;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use zerocopy::{Immutable, IntoBytes};

/// A peer's line to us.
pub(super) struct Client {
    pub(super) socket: OwnedFd,
    pid: Option<Pid>,
    /// The member of a multicast group that it has called.
    member: Option<u32>,
    /// Its context, once it has said.
    host: OnceLock<u64>,
}

/// Waits a little for the kernel's memory, as closing the line would end the peer's connections.
fn reply(
    socket: &OwnedFd,
    message: &(impl IntoBytes + Immutable),
    files: &[BorrowedFd<'_>],
) -> Result<(), Errno> {
    for _ in 0..3 {
        match message::send(socket, message, files) {
            Err(Errno::NOMEM | Errno::NOBUFS) => std::thread::sleep(message::ACCEPT_PAUSE),
            sent => return sent,
        }
    }
    message::send(socket, message, files)
}

impl Host {
    /// Takes every waiting connection of our own user's, and closes the others. It says
    /// whether none is left.
    pub(super) fn accept_all(&self, listener: &OwnedFd, role: &Role) -> bool {
        loop {
            let socket = match accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(socket) => socket,
                Err(errno) => return errno == Errno::AGAIN,
            };
            let owner = message::owner(&socket).ok().filter(|owner| owner.uid == self.address.user);
            let Some(owner) = owner else { continue };
            let member = match role {
                Role::Numbers => None,
                Role::Member(number) => Some(*number),
                // Hanging up is the answer.
                Role::Sender(has_changed) => {
                    has_changed.store(true, Ordering::Release);
                    continue;
                }
            };
            let client = Arc::new(Client { socket, pid: owner.pid, member, host: OnceLock::new() });
            // If it cannot be watched it is closed, and the peer calls again.
            let _ = self.agent.watch(
                &client.socket,
                self.agent.new_token(),
                Watchee::Client(client.clone()),
            );
        }
    }

    /// Answers one request, and says whether to keep the connection.
    pub(super) fn answer(&self, client: &Client) -> bool {
        let socket = &client.socket;
        let request = match message::receive::<Request>(socket, RecvFlags::DONTWAIT) {
            Ok((request, _)) => request,
            Err(errno) => return errno == Errno::AGAIN,
        };
        let number =
            client.member.filter(|_| request.kind == DESCRIBE).unwrap_or(request.qp_number);
        let qp = self.qp(number).filter(|_| request.version == VERSION);
        let sent = match (request.kind, qp) {
            (KNOCK, qp) => {
                qp.inspect(|qp| self.serve_mailbox(qp));
                self.attend_alerts();
                reply(socket, &request, &[])
            }
            (DESCRIBE, Some(qp)) => {
                let channel = qp.recv.seat.cq.bell.channel.as_deref();
                let files: Vec<_> =
                    [&self.arena.file].into_iter().chain(channel).map(AsFd::as_fd).collect();
                let caller = self.admit(client, request.host, &qp);
                reply(socket, &Description { caller, ..self.describe(&qp) }, &files)
            }
            _ => reply(socket, &Description { version: VERSION, ..Description::default() }, &[]),
        };
        // A full socket holds answers enough.
        matches!(sent, Ok(()) | Err(Errno::AGAIN))
    }

    /// Counts a client's line, and returns its name in the claims that it makes for `qp`.
    fn admit(&self, client: &Client, host: u64, qp: &Qp) -> u32 {
        let mut callers = lock(&self.callers);
        let host = *client.host.get_or_init(|| {
            callers.add_line(host);
            host
        });
        let name = (qp.qp_type == QpType::UD).then(|| callers.name(&self.agent, host, client.pid));
        name.flatten().unwrap_or(0)
    }

    /// A client's line has closed, perhaps with knocks still on it.
    pub(super) fn hang_up(&self, client: &Client) {
        let gone =
            client.host.get().and_then(|host| lock(&self.callers).remove_line(&self.agent, *host));
        match gone {
            Some(caller) => self.mend_after_caller(caller),
            None => self.attend_alerts(),
        }
    }

    /// The process of a caller has ended.
    pub(super) fn bury(&self, host: u64) {
        let gone = lock(&self.callers).remove(&self.agent, host);
        gone.inspect(|caller| self.mend_after_caller(*caller));
    }

    fn describe(&self, qp: &Qp) -> Description {
        let pool = qp.recv.pool();
        Description {
            version: VERSION,
            qp_number: qp.number,
            qp_type: qp.qp_type.0.into(),
            pool_slots: pool.map_or(0, |pool| pool.block.shape.slots),
            pool_pieces: pool.map_or(0, |pool| pool.block.shape.pieces),
            pool_offset: pool.map_or(0, |pool| pool.offset),
            recv_domain: qp.visitor().recv_domain,
            caller: 0,
            slots: qp.block.shape.slots,
            pieces: qp.block.shape.pieces,
            domain: qp.domain,
            member: qp.recv.seat.number,
            asymmetric_fences: self.fences.asymmetric.into(),
            test_device: self.identity.index,
            process: self.arena.process,
            host: self.id,
            device_offset: self.device_offset,
            block_offset: qp.block_offset,
            board_offset: qp.recv.seat.cq.board_offset,
        }
    }

    /// Carries out the request in a mailbox, after making every check again.
    fn serve_mailbox(&self, qp: &Qp) {
        let _serving = lock(&self.serving);
        let door = qp.block.door();
        let Some((action, target)) = qp.block.mailbox.request(door).filter(|_| door.is_open())
        else {
            return;
        };
        let loan = self.device.keys.entry(target.key.0).lend(target.key.0, qp.visitor());
        let (grant, bias) = loan.unwrap_or_default();
        let address = target.address.wrapping_add(bias);
        let allowed = (1..=BOUNCE_BYTES).contains(&target.length)
            && (!action.is_atomic() || target.length == 8 && address % 8 == 0)
            && grant.allows(action.needs(), target.address, target.length);
        if allowed {
            // SAFETY: the range lies in a registration, which cannot end while `serving` is held,
            // and the bounce buffer is ours until we answer.
            unsafe { action.perform(qp.block.bounce(), at(address), target.length as usize) };
        }
        qp.block.mailbox.answer(allowed);
    }
}
