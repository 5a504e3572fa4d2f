//! Connections on `shm0`, between one user's processes on one machine.
//!
//! A port is an abstract Unix socket, so no network port is opened and the name vanishes with its
//! process. The handshake is InfiniBand's. All connections from one channel to one listener share a
//! socket, and its closing ends them all. There is no thread: whoever takes events reads the sockets.

mod exchange;
mod message;
mod trunk;

use super::inbox::Inbox;
use super::stage::{Stage, Terms, free_ports};
use super::{Addresses, Event, EventKind, IdOption, Key, Parameters};
use crate::contract::{
    AddressVector, Device, Error, GlobalRoute, Mtu, QpAttributes, QpState, Result,
};
use crate::os::random;
use crate::process::{PerProcess, Process};
use crate::shm::Address;
use crate::soft::lock;
use crate::uninherited::Uninherited;
use exchange::{Exchange, Record};
use message::{Message, READY, REQUEST, RESPONSE};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use trunk::Role;

/// A listener is edge-triggered, so that running out of descriptors spins nobody.
const CALLS: EventFlags = EventFlags::IN.union(EventFlags::ET);

fn exchange() -> MutexGuard<'static, Exchange> {
    static EXCHANGE: PerProcess<Mutex<Exchange>> = PerProcess::new();
    lock(EXCHANGE.get())
}

/// Opens a channel.
pub fn open(verb: &'static str) -> Result<Arc<dyn super::Channel>> {
    Ok(Arc::new(Channel(Arc::new(Inbox::new().map_err(|errno| Error::os(verb, errno))?))))
}

struct Channel(Arc<Inbox>);

impl Channel {
    fn adopt(&self, key: Key) -> Box<dyn super::Id> {
        Box::new(Id { key, owner: self.0.owner })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.as_fd()
    }
}

impl super::Channel for Channel {
    fn create_id(&self, key: Key) -> Result<Box<dyn super::Id>> {
        let record = Record::new(key, self.0.clone(), Address::here("create_id", 0)?);
        exchange().ids.insert(key, record);
        Ok(self.adopt(key))
    }

    fn take_event(&self) -> Result<Option<Event<Box<dyn super::Id>>>> {
        loop {
            let mut exchange = exchange();
            if let Some(Event { key, kind, status, parameters, request }) = self.0.take() {
                let request = request.map(|key| self.adopt(key));
                return Ok(Some(Event { key, kind, status, parameters, request }));
            }
            let ready = self.0.ready().map_err(|errno| Error::os("get_cm_event", errno))?;
            if ready.is_empty() {
                return Ok(None);
            }
            ready.into_iter().for_each(|key| exchange.attend(key));
        }
    }
}

struct Id {
    key: Key,
    owner: Process,
}

impl Id {
    /// Runs `step` if the id is at one of the stages `from`, and moves it on if that succeeds.
    fn advance(
        &self,
        verb: &'static str,
        (from, to): (&[Stage], Stage),
        step: impl FnOnce(&mut Exchange) -> Result<(), Errno>,
    ) -> Result<()> {
        let mut exchange = exchange();
        let stage = exchange.record(self.key).stage;
        stage.check(verb, from)?;
        exchange.record(self.key).stage = to;
        step(&mut exchange).map_err(|errno| {
            exchange.record(self.key).stage = stage;
            Error::os(verb, errno)
        })
    }
}

impl super::Id for Id {
    fn key(&self) -> Key {
        self.key
    }

    fn set_option(&self, option: IdOption) -> Result<()> {
        match option {
            IdOption::FamilyOnly(on) => exchange().record(self.key).family_only = on,
            IdOption::AckTimeout(wait) => exchange().record(self.key).ack_timeout = Some(wait),
            // There are no packets to mark, and a port is free as soon as its id has gone.
            IdOption::TypeOfService(_) | IdOption::ReuseAddress(_) => {}
        }
        Ok(())
    }

    fn bind(&self, mut address: SocketAddr) -> Result<()> {
        self.advance("bind", (&[Stage::New], Stage::Bound), |exchange| {
            let record = exchange.record(self.key);
            let socket = Uninherited::open(|| crate::shm::message::socket(SocketFlags::NONBLOCK))?;
            let claim = |port| net::bind(&socket, &record.place.port_socket(port)?).map(|()| port);
            let port = match address.port() {
                0 => free_ports(random())
                    .map(claim)
                    .find(|claimed| *claimed != Err(Errno::ADDRINUSE)),
                port => Some(claim(port)),
            };
            address.set_port(port.unwrap_or(Err(Errno::ADDRINUSE))?);
            (record.addresses.local, record.socket) = (Some(address), Some(socket));
            Ok(())
        })
    }

    /// Requests wait in their sockets until they are read, so there is no backlog to limit.
    fn listen(&self, _backlog: u32) -> Result<()> {
        self.advance("listen", (&[Stage::Bound], Stage::Listening), |exchange| {
            let Record { socket, inbox, .. } = exchange.record(self.key);
            let socket = socket.as_ref().expect("a bound id has a socket");
            net::listen(socket, i32::MAX)?;
            inbox.watch(socket, self.key, CALLS)
        })
    }

    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        _: Duration,
    ) -> Result<()> {
        let stages = (&[Stage::New, Stage::Bound][..], Stage::AddressResolved);
        self.advance("resolve_addr", stages, |exchange| {
            let record = exchange.record(self.key);
            let given = record.addresses.local.or(source);
            let mut local = given.filter(|given| !given.ip().is_unspecified()).unwrap_or(peer);
            // A client's port is only a label, so it is not claimed.
            let port = given.map(|given| given.port()).filter(|port| *port != 0);
            local.set_port(port.or_else(|| free_ports(random()).next()).unwrap_or_default());
            record.addresses = Addresses { local: Some(local), peer: Some(peer) };
            record.report(EventKind::ADDR_RESOLVED, 0, Parameters::default());
            Ok(())
        })
    }

    fn resolve_route(&self, _: Duration) -> Result<()> {
        let stages = (&[Stage::AddressResolved][..], Stage::RouteResolved);
        self.advance("resolve_route", stages, |exchange| {
            exchange.record(self.key).report(EventKind::ROUTE_RESOLVED, 0, Parameters::default());
            Ok(())
        })
    }

    fn addresses(&self) -> Result<Addresses> {
        Ok(exchange().record(self.key).addresses)
    }

    fn device(&self) -> Result<Option<(Arc<dyn Device>, u8)>> {
        let local = self.addresses()?.local;
        local
            .filter(|local| !local.ip().is_unspecified())
            .map(|_| Ok((crate::shm0()?, 1)))
            .transpose()
    }

    fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        let mut exchange = exchange();
        let record = exchange.record(self.key);
        let terms = record.heard.map(|heard| Terms {
            path: AddressVector {
                port: 1,
                dest_lid: record.place.lid(),
                route: Some(GlobalRoute::new(0, record.place.gid())),
                ..AddressVector::default()
            },
            mtu: Mtu::BYTES_4096,
            send_psn: record.psn,
            recv_psn: heard.psn,
            ack_timeout: record.ack_timeout,
            retries: record.retries,
            peer: heard.parameters(),
        });
        record.stage.qp_attributes(state, terms)
    }

    fn connect(&self, parameters: &Parameters) -> Result<()> {
        self.advance("connect", (&[Stage::RouteResolved], Stage::RequestSent), |exchange| {
            let (record, mut request) =
                (exchange.record(self.key), Message::new(REQUEST, parameters));
            record.retries = parameters.retries.min(7);
            request.psn = record.psn;
            request.client = record.addresses.local.map(Into::into).unwrap_or_default();
            request.server = record.addresses.peer.map(Into::into).unwrap_or_default();
            match exchange.request(self.key, request) {
                Err(errno @ (Errno::CONNREFUSED | Errno::AGAIN)) => {
                    exchange.fail_request(self.key, errno);
                    Ok(())
                }
                sent => sent,
            }
        })
        .map_err(|error| match error.errno() {
            libc::EACCES => error.context("another user's process has taken the port's socket"),
            _ => error,
        })
    }

    fn accept(&self, parameters: &Parameters) -> Result<()> {
        self.advance("accept", (&[Stage::RequestReceived], Stage::ResponseSent), |exchange| {
            let mut response = Message::new(RESPONSE, parameters);
            response.psn = exchange.record(self.key).psn;
            exchange.send(self.key, response);
            Ok(())
        })
    }

    fn reject(&self, private_data: &[u8]) -> Result<()> {
        let from = [Stage::RequestReceived, Stage::ResponseReceived];
        self.advance("reject", (&from, Stage::Ended), |exchange| {
            exchange.hang_up(self.key, private_data);
            Ok(())
        })
    }

    fn establish(&self) -> Result<()> {
        self.advance("establish", (&[Stage::ResponseReceived], Stage::Established), |exchange| {
            exchange.send(self.key, Message::new(READY, &Parameters::default()));
            Ok(())
        })
    }

    fn disconnect(&self) -> Result<()> {
        let from = [Stage::ResponseSent, Stage::Established, Stage::Ended];
        self.advance("disconnect", (&from, Stage::Ended), |exchange| {
            if exchange.record(self.key).line.is_some() {
                exchange.hang_up(self.key, &[]);
                exchange.record(self.key).report(EventKind::DISCONNECTED, 0, Parameters::default());
            }
            Ok(())
        })
    }

    fn migrate(&self, channel: &dyn super::Channel) -> Result<()> {
        let Channel(new) = super::own(channel);
        move_id(&mut exchange(), self.key, new).map_err(|errno| Error::os("migrate_id", errno))
    }
}

fn move_id(exchange: &mut Exchange, key: Key, new: &Arc<Inbox>) -> Result<(), Errno> {
    let line = exchange.record(key).line;
    for trunk in exchange.trunks.values_mut() {
        if trunk.role == Role::Server(key) || line.is_some_and(|(own, _)| own == trunk.key) {
            trunk.add_reader(new)?;
        }
    }
    let record = exchange.record(key);
    if let Some(socket) = record.socket.as_ref().filter(|_| record.stage == Stage::Listening) {
        record.inbox.unwatch(socket);
        new.watch(socket, key, CALLS)?;
    }
    if record.awaits_listener() {
        new.postpone(key);
    }
    for event in std::mem::replace(&mut record.inbox, new.clone()).take_all_of(key) {
        let request = event.request;
        new.post(event);
        request.map_or(Ok(()), |request| move_id(exchange, request, new))?;
    }
    Ok(())
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.owner.is_current() {
            exchange().destroy(self.key);
        }
    }
}
