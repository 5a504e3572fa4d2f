//! Multicast groups, with no process in charge of them.
//!
//! Each member and each sender of a group holds one of its abstract socket names, which vanish with
//! their process. A sender finds the members by calling all of their names, and keeps them until a
//! member that joins or leaves calls the senders' names.

use super::address::Seat;
use super::datagram::Destination;
use super::dial::Call;
use super::host::Host;
use super::listener::{Listener, Role};
use crate::contract::{Error, ErrorKind, Gid, Result};
use crate::soft::{GROUP_MEMBERS, Object, Ticket};
use rustix::net::SocketFlags;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Senders beyond these hear of no change, and so look for the members for each datagram.
const SENDERS: u32 = 256;

/// A group as one sender knows it.
pub(super) struct Group {
    gid: Gid,
    /// By seat, up to the last that may be taken.
    members: Vec<Destination>,
    /// The members have been called for the datagram that waits.
    is_asking: bool,
    has_changed: Arc<AtomicBool>,
    listener: Option<Listener>,
}

impl Group {
    pub(super) fn new(host: &Host, gid: Gid) -> Self {
        let has_changed = Arc::new(AtomicBool::new(true));
        let name = |index| host.address.group_socket(gid, Seat::Sender, index);
        let bound =
            Listener::bind_any(&host.agent, Role::Sender(has_changed.clone()), 0..SENDERS, name);
        let listener = bound.ok().flatten().map(|(listener, _)| listener);
        Self { gid, members: Vec::new(), is_asking: false, has_changed, listener }
    }

    /// `None` while word from any of them is due.
    pub(super) fn members(&mut self, host: &Host) -> Option<&mut [Destination]> {
        if !self.is_asking {
            self.ask(host);
        }
        self.is_asking = false;
        self.members.iter_mut().for_each(|member| self.is_asking |= member.is_due(host));
        (!self.is_asking).then_some(&mut self.members)
    }

    /// Calls every seat after a change, and otherwise those that could not be asked before.
    fn ask(&mut self, host: &Host) {
        let ask = |index| Destination::asked(call(host, self.gid, Seat::Member, index));
        if self.has_changed.swap(false, Ordering::Acquire) || self.listener.is_none() {
            self.members = (0..GROUP_MEMBERS).map(ask).collect();
        } else {
            for (index, member) in (0..).zip(&mut self.members) {
                if matches!(member, Destination::Unknown) {
                    *member = ask(index);
                }
            }
        }
        while self.members.pop_if(|last| matches!(last, Destination::Missing)).is_some() {}
    }

    pub(super) fn sweep(&mut self) {
        for member in &mut self.members {
            if matches!(member, Destination::Found(peer) if peer.is_gone()) {
                *member = Destination::Missing;
            }
        }
    }
}

fn call(host: &Host, gid: Gid, seat: Seat, index: u32) -> Result<Option<Call>> {
    let address = host.address.group_socket(gid, seat, index);
    host.call(&address.map_err(|cause| Error::os("post_send", cause))?, 0, SocketFlags::NONBLOCK)
}

/// A queue pair's place in a group.
pub(super) struct Membership {
    _listener: Listener,
    _ticket: Ticket,
}

impl Membership {
    /// Follow it, and dropping it, with [`tell_senders`].
    pub(super) fn new(host: &Host, gid: Gid, qp_number: u32) -> Result<Self> {
        const VERB: &str = "attach_mcast";
        let _ticket = host.quota.take(VERB, Object::Membership)?;
        let name = |index| host.address.group_socket(gid, Seat::Member, index);
        match Listener::bind_any(&host.agent, Role::Member(qp_number), 0..GROUP_MEMBERS, name) {
            Ok(Some((_listener, _))) => Ok(Self { _listener, _ticket }),
            Ok(None) => {
                let message = format_args!(
                    "the device's max_mcast_qp_attach is {GROUP_MEMBERS}, and that many queue pairs are in the group {gid}"
                );
                Err(Error::new(ErrorKind::Exhausted, VERB, message))
            }
            Err(cause) => Err(Error::os(VERB, cause)),
        }
    }
}

/// Returns once every sender knows that the members have changed. One that is stopped finds out
/// when it goes on.
pub(super) fn tell_senders(verb: &'static str, host: &Host, gid: Gid) -> Result<()> {
    let hear_out = |calls: &mut Vec<Call>| {
        calls.drain(..).for_each(|call| _ = call.is_answered(call.time_left()));
    };
    let mut calls = Vec::new();
    for index in 0..SENDERS {
        let tell = || Error::unless_exhausted(call(host, gid, Seat::Sender, index));
        // The calls that are under way hold descriptors, and one is enough.
        let told = tell().or_else(|_| {
            hear_out(&mut calls);
            tell()
        });
        let untold =
            |error: Error| Error::os(verb, error).context("cannot tell the group's senders");
        calls.extend(told.map_err(untold)?.flatten());
    }
    hear_out(&mut calls);
    Ok(())
}
