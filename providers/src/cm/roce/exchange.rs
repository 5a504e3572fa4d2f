//! The ids of one address, and what their verbs do. There is no I/O and no clock here.

use super::message::{Body, Message, Offer, Rejection, Request, Subject};
use crate::cm::stage::{ACK_TIMEOUT, Stage, Terms, free_ports};
use crate::cm::{Addresses, Event, EventKind, IdOption, Key, Parameters, reason};
use crate::contract::{
    AckTimeout, AddressVector, Error, ErrorKind, GlobalRoute, Mtu, QpAttributes, QpState, Result,
};
use crate::roce::protocol::wire::MASK_24;
use rustix::io::Errno;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The backlog of a listener that names none.
const BACKLOG: u32 = 1024;
/// How many ended requests are remembered, so that a late copy is not taken for a new one.
pub(super) const MEMORY: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long a request is repeated, and how long any other message.
const PATIENCE: [Duration; 2] = [Duration::from_secs(70), Duration::from_secs(15)];

/// What the exchange wants done.
pub(super) enum Output {
    Send(IpAddr, Message),
    Report(Event<Key>),
}

#[derive(Default)]
pub(super) struct Record {
    pub(super) stage: Stage,
    pub(super) addresses: Addresses,
    pub(super) family_only: bool,
    pub(super) traffic_class: Option<u8>,
    pub(super) ack_timeout: Option<AckTimeout>,
    /// A client's or a connection's path MTU, and the largest that a listener takes.
    pub(super) mtu: Option<Mtu>,
    /// How many more unread requests a listener may have.
    pub(super) room: u32,
    pub(super) line: Line,
}

/// What an id has from its request on.
#[derive(Default)]
pub(super) struct Line {
    pub(super) id: u32,
    pub(super) peer_id: u32,
    pub(super) transaction: u64,
    pub(super) psn: u32,
    pub(super) qp_number: u32,
    pub(super) retries: u8,
    pub(super) is_server: bool,
    pub(super) heard: Option<Offer>,
}

/// A message that is sent until its answer comes.
pub(super) struct Repeat {
    pub(super) body: Body,
    pub(super) due: Duration,
    pub(super) pause: Duration,
    pub(super) last_chance: Duration,
}

/// A client's address and communication id.
pub(super) type Caller = (IpAddr, u32);

pub(super) struct Exchange {
    pub(super) address: IpAddr,
    guid: u64,
    random: fn() -> u64,
    /// The time, from any start. The owner sets it before each call.
    pub(super) now: Duration,
    /// The owner empties it after each call.
    pub(super) outputs: Vec<Output>,
    pub(super) ids: BTreeMap<Key, Record>,
    pub(super) ports: BTreeMap<u16, Key>,
    /// The ids that are in touch with a peer, by their communication id.
    pub(super) lines: BTreeMap<u32, Key>,
    /// Those of them that came with a request.
    pub(super) callers: BTreeMap<Caller, Key>,
    pub(super) repeats: BTreeMap<Key, Repeat>,
    /// Requests that have ended, with their sequence number and the answer to a copy.
    pub(super) ended: VecDeque<((Caller, u32), Rejection)>,
    /// A second, and the replies that went to strangers in it.
    pub(super) replies: (u64, u32),
}

pub(super) fn rejection(subject: Subject, reason: i32, private_data: &[u8]) -> Rejection {
    Rejection { subject, reason: reason as u16, guid: None, private_data: private_data.into() }
}

impl Record {
    pub(super) fn peer(&self) -> IpAddr {
        self.addresses.peer.expect("an id with a line has a peer").ip()
    }
}

impl Exchange {
    /// `random` draws communication ids, sequence numbers and ports.
    pub(super) fn new(address: IpAddr, guid: u64, random: fn() -> u64) -> Self {
        let (now, outputs, ids, ports, lines, callers, repeats, ended) = Default::default();
        Self {
            address,
            guid,
            random,
            now,
            outputs,
            ids,
            ports,
            lines,
            callers,
            repeats,
            ended,
            replies: (0, 0),
        }
    }

    pub(super) fn record(&mut self, key: Key) -> &mut Record {
        self.ids.get_mut(&key).expect("a record lives as long as its id")
    }

    /// Moves an id on, if it is at one of the stages `from`.
    fn advance(
        &mut self,
        (verb, key): (&'static str, Key),
        from: &[Stage],
        to: Stage,
    ) -> Result<&mut Record> {
        let record = self.record(key);
        record.stage.check(verb, from)?;
        record.stage = to;
        Ok(record)
    }

    pub(super) fn create(&mut self, key: Key) {
        self.ids.insert(key, Record::default());
    }

    pub(super) fn set_option(&mut self, key: Key, option: IdOption) {
        let record = self.record(key);
        match option {
            IdOption::FamilyOnly(on) => record.family_only = on,
            IdOption::AckTimeout(wait) => record.ack_timeout = Some(wait),
            IdOption::TypeOfService(class) => record.traffic_class = Some(class),
            // Only a listener claims its port.
            IdOption::ReuseAddress(_) => {}
        }
    }

    fn free_port(&self, verb: &'static str) -> Result<u16> {
        let free = free_ports((self.random)()).find(|port| !self.ports.contains_key(port));
        free.ok_or_else(|| Error::os(verb, Errno::ADDRINUSE))
    }

    fn check_port(&self, verb: &'static str, port: u16) -> Result<()> {
        if self.ports.contains_key(&port) { Err(Error::os(verb, Errno::ADDRINUSE)) } else { Ok(()) }
    }

    pub(super) fn bind(&mut self, key: Key, mut address: SocketAddr) -> Result<()> {
        match address.port() {
            0 => address.set_port(self.free_port("bind")?),
            port => self.check_port("bind", port)?,
        }
        self.advance(("bind", key), &[Stage::New], Stage::Bound)?.addresses.local = Some(address);
        Ok(())
    }

    pub(super) fn listen(&mut self, key: Key, backlog: u32, mtu: Mtu) -> Result<()> {
        let port = self.record(key).addresses.local.map_or(0, |local| local.port());
        self.check_port("listen", port)?;
        let record = self.advance(("listen", key), &[Stage::Bound], Stage::Listening)?;
        (record.room, record.mtu) = (if backlog == 0 { BACKLOG } else { backlog }, Some(mtu));
        self.ports.insert(port, key);
        Ok(())
    }

    /// Notes that the program has read one of a listener's requests.
    pub(super) fn make_room(&mut self, listener: Key) {
        self.record(listener).room += 1;
    }

    pub(super) fn resolve_addr(
        &mut self,
        key: Key,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> Result<()> {
        const VERB: &str = "resolve_addr";
        if peer.ip().is_multicast() {
            let message = format_args!("{} is a group, and a connection has one peer", peer.ip());
            return Err(Error::new(ErrorKind::InvalidArgument, VERB, message));
        }
        let given = self.record(key).addresses.local.or(source).map(|given| given.port());
        let port = given.filter(|port| *port != 0).map_or_else(|| self.free_port(VERB), Ok)?;
        let addresses = Addresses { local: Some((self.address, port).into()), peer: Some(peer) };
        let from = [Stage::New, Stage::Bound];
        self.advance((VERB, key), &from, Stage::AddressResolved)?.addresses = addresses;
        self.report(key, EventKind::ADDR_RESOLVED, 0, Parameters::default());
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, key: Key, mtu: Mtu) -> Result<()> {
        let from = [Stage::AddressResolved];
        self.advance(("resolve_route", key), &from, Stage::RouteResolved)?.mtu = Some(mtu);
        self.report(key, EventKind::ROUTE_RESOLVED, 0, Parameters::default());
        Ok(())
    }

    pub(super) fn qp_attributes(&mut self, key: Key, state: QpState) -> Result<QpAttributes> {
        let record = self.record(key);
        let terms = record.line.heard.as_ref().zip(record.mtu).map(|(heard, mtu)| {
            let traffic_class = record.traffic_class.unwrap_or(0);
            let route = GlobalRoute { traffic_class, ..GlobalRoute::new(0, record.peer().into()) };
            Terms {
                path: AddressVector { port: 1, route: Some(route), ..AddressVector::default() },
                mtu,
                send_psn: heard.psn,
                recv_psn: record.line.psn,
                ack_timeout: record.ack_timeout,
                retries: record.line.retries,
                peer: heard.as_heard(),
            }
        });
        record.stage.qp_attributes(state, terms)
    }

    /// Draws the numbers that only the peer is to know.
    pub(super) fn open_line(&mut self, key: Key) -> Line {
        let mut draws = std::iter::repeat_with(|| (self.random)() as u32);
        let id = draws.find(|id| *id != 0 && !self.lines.contains_key(id)).expect("it never ends");
        self.lines.insert(id, key);
        let (transaction, psn) = ((self.random)(), (self.random)() as u32 & MASK_24);
        Line { id, transaction, psn, ..Line::default() }
    }

    fn offer(&mut self, key: Key, parameters: &Parameters) -> Offer {
        let line = &mut self.record(key).line;
        line.qp_number = parameters.qp_number & MASK_24;
        Offer { psn: line.psn, guid: self.guid, parameters: parameters.clone() }
    }

    pub(super) fn connect(&mut self, key: Key, parameters: &Parameters) -> Result<()> {
        self.advance(("connect", key), &[Stage::RouteResolved], Stage::RequestSent)?;
        self.record(key).line = Line { retries: parameters.retries.min(7), ..self.open_line(key) };
        let (offer, record) = (self.offer(key, parameters), self.record(key));
        let (Addresses { local: Some(client), peer: Some(server) }, Some(mtu)) =
            (record.addresses, record.mtu)
        else {
            unreachable!("the route has been resolved");
        };
        let traffic_class = record.traffic_class.unwrap_or(0);
        let ack_timeout = record.ack_timeout.map_or(ACK_TIMEOUT, |wait| wait.code());
        let request = Request { offer, client, server, mtu, traffic_class, ack_timeout };
        self.insist(key, Body::Request(request));
        Ok(())
    }

    pub(super) fn accept(&mut self, key: Key, parameters: &Parameters) -> Result<()> {
        self.advance(("accept", key), &[Stage::RequestReceived], Stage::ResponseSent)?;
        let offer = self.offer(key, parameters);
        self.insist(key, Body::Response(offer));
        Ok(())
    }

    pub(super) fn reject(&mut self, key: Key, private_data: &[u8]) -> Result<()> {
        let from = [Stage::RequestReceived, Stage::ResponseReceived];
        self.record(key).stage.check("reject", &from)?;
        self.hang_up(key, private_data);
        Ok(())
    }

    pub(super) fn establish(&mut self, key: Key) -> Result<()> {
        self.advance(("establish", key), &[Stage::ResponseReceived], Stage::Established)?;
        self.send(key, Body::Ready);
        Ok(())
    }

    pub(super) fn disconnect(&mut self, key: Key) -> Result<()> {
        let record = self.record(key);
        match record.stage {
            Stage::Established => {
                record.stage = Stage::Disconnecting;
                self.insist(key, self.farewell(key));
            }
            Stage::ResponseSent => {
                self.hang_up(key, &[]);
                self.report(key, EventKind::DISCONNECTED, 0, Parameters::default());
            }
            stage => stage.check("disconnect", &[Stage::Disconnecting, Stage::Ended])?,
        }
        Ok(())
    }

    pub(super) fn destroy(&mut self, key: Key) {
        self.hang_up(key, &[]);
        let record = self.ids.remove(&key).expect("a record lives as long as its id");
        if let (Stage::Listening, Some(local)) = (record.stage, record.addresses.local) {
            self.ports.remove(&local.port());
        }
    }

    fn farewell(&self, key: Key) -> Body {
        let heard = self.ids[&key].line.heard.as_ref().expect("the id was established");
        Body::Disconnect(heard.parameters.qp_number)
    }

    /// Tells the peer, once, that whatever is under way is over.
    pub(super) fn hang_up(&mut self, key: Key, private_data: &[u8]) {
        let refusal = |subject| Body::Reject(rejection(subject, reason::REFUSED, private_data));
        let last_word = match self.record(key).stage {
            Stage::RequestSent => Body::Reject(Rejection {
                guid: Some(self.guid),
                ..rejection(Subject::Other, reason::TIMEOUT, &[])
            }),
            Stage::RequestReceived => refusal(Subject::Request),
            Stage::ResponseReceived => refusal(Subject::Response),
            Stage::ResponseSent => refusal(Subject::Other),
            Stage::Established | Stage::Disconnecting => self.farewell(key),
            _ => return,
        };
        self.send(key, last_word);
        self.close_line(key, private_data);
    }

    /// A copy of its request is refused with `private_data` from now on.
    pub(super) fn close_line(&mut self, key: Key, private_data: &[u8]) {
        self.record(key).stage = Stage::Ended;
        let record = &self.ids[&key];
        self.lines.remove(&record.line.id);
        self.repeats.remove(&key);
        if let Some(heard) = record.line.heard.as_ref().filter(|_| record.line.is_server) {
            let caller = (record.peer(), record.line.peer_id);
            self.callers.remove(&caller);
            self.ended.truncate(MEMORY - 1);
            let answer = rejection(Subject::Request, reason::REFUSED, private_data);
            self.ended.push_front(((caller, heard.psn), answer));
        }
    }

    fn insist(&mut self, key: Key, body: Body) {
        self.send(key, body.clone());
        let patience = PATIENCE[usize::from(!matches!(body, Body::Request(_)))];
        let (due, last_chance) = (self.now + FIRST_PAUSE, self.now + patience);
        self.repeats.insert(key, Repeat { body, due, pause: FIRST_PAUSE, last_chance });
    }

    pub(super) fn send(&mut self, key: Key, body: Body) {
        let record = &self.ids[&key];
        let Line { transaction, id: sender, peer_id: receiver, .. } = record.line;
        let message = Message { transaction, sender, receiver, body };
        self.outputs.push(Output::Send(record.peer(), message));
    }

    pub(super) fn report(
        &mut self,
        key: Key,
        kind: EventKind,
        status: i32,
        parameters: Parameters,
    ) {
        self.outputs.push(Output::Report(Event { key, kind, status, parameters, request: None }));
    }
}
