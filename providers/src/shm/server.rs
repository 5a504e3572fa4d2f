//! What the agent does for peers.
#![allow(unsafe_code)]

use super::agent::Watchee;
use super::copy::at;
use super::host::Host;
use super::layout::BOUNCE_BYTES;
use super::link::Link;
use super::lock;
use super::message::{self, DESCRIBE, Description, KNOCK, Request, VERSION};
use super::qp::Qp;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, accept_with};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

impl Host {
    /// Takes every waiting connection of our own user's, and closes the others.
    pub(super) fn accept_all(&self, listener: &OwnedFd) {
        while let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) {
            if message::owner(&socket).is_ok_and(|owner| owner.uid == self.address.user) {
                let socket = Arc::new(socket);
                // If it cannot be watched it is closed, and the peer finds no queue pair.
                let _ = self.agent.watch(
                    &socket,
                    self.agent.new_token(),
                    Watchee::Client(socket.clone()),
                );
            }
        }
    }

    /// Answers one request, and says whether to keep the connection.
    pub(super) fn answer(&self, socket: &OwnedFd) -> bool {
        let request = match message::receive::<Request>(socket, RecvFlags::DONTWAIT) {
            Ok((request, _)) => request,
            Err(errno) => return errno == Errno::AGAIN,
        };
        let qp = self.qp(request.qp_number).filter(|_| request.version == VERSION);
        let sent = match (request.kind, qp) {
            (KNOCK, qp) => {
                qp.inspect(|qp| self.serve_mailbox(qp));
                message::send(socket, &request, &[])
            }
            (DESCRIBE, Some(qp)) => {
                let channel = qp.recv.seat.cq.bell.channel.as_deref();
                let files: Vec<_> =
                    [&self.arena.file].into_iter().chain(channel).map(AsFd::as_fd).collect();
                message::send(socket, &self.describe(&qp), &files)
            }
            _ => message::send(
                socket,
                &Description { version: VERSION, ..Description::default() },
                &[],
            ),
        };
        // A full socket holds answers enough.
        matches!(sent, Ok(()) | Err(Errno::AGAIN))
    }

    fn describe(&self, qp: &Qp) -> Description {
        Description {
            version: VERSION,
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
        let well_formed = (1..=BOUNCE_BYTES).contains(&target.length)
            && (!action.is_atomic() || target.length == 8 && target.address % 8 == 0);
        let grant = self.device.keys.entry(target.key.0).lend(target.key.0, qp.domain);
        let allowed = well_formed
            && grant
                .is_some_and(|grant| grant.allows(action.needs(), target.address, target.length));
        if allowed {
            // SAFETY: the range lies in a registration, which cannot end while `serving` is held,
            // and the bounce buffer is ours until we answer.
            unsafe {
                action.perform(qp.block.bounce(), at(target.address), target.length as usize)
            };
        }
        qp.block.mailbox.answer(allowed);
    }

    /// A peer that was killed may have stopped halfway through announcing a message.
    pub(super) fn mend_after(&self, link: &Arc<Link>) {
        for qp in self.qps(|qp| lock(&qp.link).as_ref().is_some_and(|own| Arc::ptr_eq(own, link))) {
            if qp.has_arrival() {
                qp.recv.seat.announce(true);
            }
            let bell = &qp.recv.seat.cq.bell;
            bell.board.wake(false, || bell.ring());
        }
    }
}
