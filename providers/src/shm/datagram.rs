//! Sending datagrams.
//!
//! A sender puts the datagram in a parcel of the receiver's pool, and the receiver's poller places
//! it. So a sender never touches a program's memory, and needs none of its keys.
#![allow(unsafe_code)]

use super::claims::Claims;
use super::copy::{at, copy};
use super::dial::Call;
use super::handle::Path;
use super::host::Host;
use super::layout::kind;
use super::multicast::Group;
use super::peer::{Peer, Stop};
use super::protocol::Arrival;
use super::qp::Qp;
use crate::contract::{DatagramTarget, Gid, QpType, SendFlags, Sge};
use crate::soft::{
    Faults, HEADER_BYTES, Violation, Work, effective_qkey, is_multicast, route_header,
};
use fnv::FnvHashMap;
use rustix::net::SocketFlags;
use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// A queue pair that sends to more groups than this finds their members again.
const MAX_GROUPS: usize = 64;

/// A receiver, from when it is first asked for. Asking never blocks.
pub(super) enum Destination {
    Asked(Call),
    Found(Box<Peer>),
    Missing,
    /// Asking failed, perhaps for want of a descriptor. It loses this datagram, and is asked again.
    Unknown,
}

impl Destination {
    pub(super) fn asked(call: crate::contract::Result<Option<Call>>) -> Self {
        call.map_or(Self::Unknown, |call| call.map_or(Self::Missing, Self::Asked))
    }

    /// Takes the answer if it has come, and says whether to wait for it otherwise.
    pub(super) fn is_due(&mut self, host: &Host) -> bool {
        let Self::Asked(call) = self else { return false };
        if !call.is_answered(Duration::ZERO) {
            return !call.time_left().is_zero();
        }
        if let Self::Asked(call) = std::mem::replace(self, Self::Unknown)
            && let Ok(peer) = host.take_answer(call, 0, QpType::UD)
        {
            *self = peer.map_or(Self::Missing, |peer| Self::Found(Box::new(peer)));
        }
        false
    }

    pub(super) fn is_gone(&self) -> bool {
        match self {
            Self::Asked(_) => false,
            Self::Found(peer) => peer.is_gone(),
            Self::Missing | Self::Unknown => true,
        }
    }

    fn deliver(&mut self, datagram: &Datagram<'_>) {
        if let Self::Found(peer) = self {
            peer.deliver_datagram(datagram);
        }
    }
}

/// The receivers that a UD queue pair has sent to.
#[derive(Default)]
pub(super) struct Destinations {
    single: FnvHashMap<u32, Destination>,
    groups: HashMap<Gid, Group>,
    /// How many single ones the last sweep left.
    swept: usize,
}

struct Datagram<'a> {
    pieces: &'a [Sge],
    header: Option<[u8; HEADER_BYTES as usize]>,
    arrival: Arrival,
    source: u32,
    qkey: u32,
    solicited: bool,
}

impl Destinations {
    /// Lets go of the receivers that no longer exist, and of single ones that never answered.
    pub(super) fn sweep(&mut self) {
        self.single.retain(|_, destination| match destination {
            Destination::Asked(call) => !call.time_left().is_zero(),
            _ => !destination.is_gone(),
        });
        self.groups.values_mut().for_each(Group::sweep);
        self.swept = self.single.len();
    }

    /// Sends a datagram or drops it, unless it has to wait for word of its receivers.
    ///
    /// # Safety
    ///
    /// The pieces are the device's, and add up to the length of `work`.
    pub(super) unsafe fn send(
        &mut self,
        qp: &Qp,
        (to, imm): (DatagramTarget, Option<u32>),
        work: &Work,
        pieces: &[Sge],
    ) -> Result<(), Stop> {
        let host = &*qp.host;
        if Some(work.length) > host.quota.limits.mtu.bytes() {
            return Err(Stop::Broke(Violation::DatagramTooLong));
        }
        let is_down = host.quota.faults.as_ref().is_some_and(Faults::is_port_down);
        let Some(path) = Path::of(host, to.handle).filter(|_| !is_down) else { return Ok(()) };
        let header =
            path.route.map(|route| route_header(host.gid, &route, work.length, imm.is_some()));
        let datagram = Datagram {
            pieces,
            header,
            arrival: Arrival {
                length: HEADER_BYTES + work.length,
                imm: imm.unwrap_or(0),
                kind: imm.map_or(0, |_| kind::IMM) | header.map_or(0, |_| kind::ROUTED),
            },
            source: u32::from(path.service_level) << 24 | qp.number,
            qkey: effective_qkey(to.qkey, qp.block.qkey.load(Ordering::Relaxed)),
            solicited: work.has(SendFlags::SOLICITED),
        };
        let receivers =
            match path.route.map(|route| route.dest_gid).filter(|gid| is_multicast(*gid)) {
                Some(gid) => self.group(host, gid).members(host),
                None => {
                    let destination = self.single(host, to.qp_number);
                    (!destination.is_due(host)).then_some(std::slice::from_mut(destination))
                }
            };
        receivers
            .ok_or(Stop::Delegated)?
            .iter_mut()
            .for_each(|receiver| receiver.deliver(&datagram));
        Ok(())
    }

    fn single(&mut self, host: &Host, number: u32) -> &mut Destination {
        if self.single.len() > 2 * self.swept + 8 {
            self.sweep();
        }
        let destination = self.single.entry(number).or_insert(Destination::Missing);
        if destination.is_gone() {
            *destination = Destination::asked(host.call_owner(number, SocketFlags::NONBLOCK));
        }
        destination
    }

    fn group(&mut self, host: &Host, gid: Gid) -> &mut Group {
        if self.groups.len() == MAX_GROUPS && !self.groups.contains_key(&gid) {
            self.groups.clear();
        }
        self.groups.entry(gid).or_insert_with(|| Group::new(host, gid))
    }
}

impl Peer {
    fn deliver_datagram(&mut self, datagram: &Datagram<'_>) {
        let door = self.block.door();
        let listens = door.is_open()
            && self.block.qkey.load(Ordering::Relaxed) == datagram.qkey
            && !self.faults.as_ref().is_some_and(Faults::is_port_down);
        let Some((slot, pool)) = listens.then(|| self.claim()).flatten().zip(self.pool.as_ref())
        else {
            return;
        };
        let now = self.block.door();
        if !now.is_open() || now.epoch() != door.epoch() {
            pool.tag(slot).give_back();
            self.claimed = None;
            return self.link.alert();
        }
        let parcel = pool.parcel(slot);
        // SAFETY: the claim makes the parcel ours, and it holds a header and the largest MTU, which
        // the pieces keep to. They are the device's.
        unsafe {
            datagram.header.inspect(|header| copy(header.as_ptr(), parcel, header.len()));
            datagram.pieces.iter().fold(parcel.add(HEADER_BYTES as usize), |end, piece| {
                copy(at(piece.address), end, piece.length as usize);
                end.add(piece.length as usize)
            });
        }
        pool.slot(slot).source.store(datagram.source, Ordering::Relaxed);
        self.hand_in(datagram.arrival, datagram.solicited);
    }
}
