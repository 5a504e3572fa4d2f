//! All of a process's ids and trunks, and the handshake between them.

use super::message::{END, Message, READY, REQUEST, RESPONSE};
use super::trunk::{Role, Trunk};
use crate::cm::inbox::Inbox;
use crate::cm::stage::Stage;
use crate::cm::{Addresses, Event, EventKind, Key, Parameters, reason};
use crate::contract::AckTimeout;
use crate::os::random;
use crate::shm::Address;
use crate::uninherited::Uninherited;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a server that still serves this process has to listen again. perftest tells its client
/// to connect before it does, and counts on the client being the slower.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Record {
    pub(super) key: Key,
    pub(super) inbox: Arc<Inbox>,
    pub(super) place: Address,
    pub(super) stage: Stage,
    pub(super) addresses: Addresses,
    /// The claim to its port.
    pub(super) socket: Option<Uninherited>,
    /// Its trunk, and its connection's name there.
    pub(super) line: Option<(Key, u64)>,
    pub(super) psn: u32,
    /// The request or the response that the peer sent.
    pub(super) heard: Option<Message>,
    /// The retry count of the request, which holds for both ends.
    pub(super) retries: u8,
    pub(super) ack_timeout: Option<AckTimeout>,
    pub(super) family_only: bool,
    /// A request that found no listener yet, or went down a trunk whose listener may have gone.
    unconfirmed: Option<Message>,
    first_refused: Option<Instant>,
    /// A listener's caller that it has accepted, and had no memory to watch.
    unwatched: Option<Box<Trunk>>,
}

impl Record {
    pub(super) fn new(key: Key, inbox: Arc<Inbox>, place: Address) -> Self {
        Self {
            key,
            inbox,
            place,
            stage: Stage::New,
            addresses: Addresses::default(),
            socket: None,
            line: None,
            psn: random() as u32 >> 8,
            heard: None,
            retries: 0,
            ack_timeout: None,
            family_only: false,
            unconfirmed: None,
            first_refused: None,
            unwatched: None,
        }
    }

    pub(super) fn report(&self, kind: EventKind, status: i32, parameters: Parameters) {
        self.inbox.post(Event { key: self.key, kind, status, parameters, request: None });
    }

    pub(super) fn awaits_listener(&self) -> bool {
        self.stage == Stage::RequestSent && self.line.is_none()
    }

    /// Loopback addresses are alike, as `localhost` may resolve to either family.
    fn listens_at(&self, wanted: SocketAddr) -> bool {
        self.addresses.local.is_some_and(|own| {
            let (own, wanted) = (own.ip(), wanted.ip());
            let is_near = own.is_unspecified() || own.is_loopback() && wanted.is_loopback();
            own == wanted || is_near && (!self.family_only || own.is_ipv4() == wanted.is_ipv4())
        })
    }
}

#[derive(Default)]
pub(super) struct Exchange {
    pub(super) ids: HashMap<Key, Record>,
    pub(super) trunks: HashMap<Key, Trunk>,
}

impl Exchange {
    pub(super) fn record(&mut self, key: Key) -> &mut Record {
        self.ids.get_mut(&key).expect("a record lives as long as its id")
    }

    /// Sends a request, down a trunk that the id's channel already has if there is one.
    pub(super) fn request(&mut self, key: Key, request: Message) -> Result<(), Errno> {
        let record = self.ids.get_mut(&key).expect("a record lives as long as its id");
        let port = record.addresses.peer.map_or(0, |peer| peer.port());
        let role = Role::Client(record.place, port);
        let old =
            self.trunks.values().find(|old| old.role == role && old.is_read_by(&record.inbox));
        record.unconfirmed = old.map(|_| request);
        let trunk = match old.map(|old| old.key) {
            Some(old) => self.trunks.get_mut(&old).expect("it was just found"),
            None => match Trunk::dial(record.place, port, &record.inbox) {
                Err(Errno::CONNREFUSED)
                    if self.trunks.values().any(|other| other.role == role && other.is_open())
                        && record.first_refused.get_or_insert_with(Instant::now).elapsed()
                            < GRACE =>
                {
                    record.unconfirmed = Some(request);
                    record.inbox.postpone(key);
                    return Ok(());
                }
                dialled => dialled.map(|new| self.trunks.entry(new.key).or_insert(new))?,
            },
        };
        record.line = Some((trunk.key, key.0));
        trunk.ids.insert(key.0, key);
        trunk.send(request.about(key.0));
        Ok(())
    }

    fn request_again(&mut self, key: Key, request: Message) {
        self.request(key, request).unwrap_or_else(|why| self.fail_request(key, why));
    }

    /// Reports a request that could not be sent.
    pub(super) fn fail_request(&mut self, key: Key, errno: Errno) {
        let (kind, status) = match errno {
            Errno::CONNREFUSED => (EventKind::REJECTED, reason::NO_LISTENER),
            _ => (EventKind::UNREACHABLE, -errno.raw_os_error()),
        };
        let record = self.record(key);
        record.stage = Stage::Ended;
        record.report(kind, status, Parameters::default());
    }

    pub(super) fn send(&mut self, key: Key, message: Message) {
        if let Some((trunk, connection)) = self.record(key).line
            && let Some(trunk) = self.trunks.get_mut(&trunk)
        {
            trunk.send(message.about(connection));
        }
    }

    /// Tells the peer that the connection is over.
    pub(super) fn hang_up(&mut self, key: Key, private_data: &[u8]) {
        self.send(key, Message::end(reason::REFUSED, private_data));
        self.detach(key);
        self.record(key).stage = Stage::Ended;
    }

    /// Takes an id off its trunk. That closes with its last id, unless a listener awaits more from it.
    fn detach(&mut self, key: Key) {
        if let Some((trunk_key, connection)) = self.record(key).line.take()
            && let Some(trunk) = self.trunks.get_mut(&trunk_key)
        {
            trunk.ids.remove(&connection);
            if trunk.ids.is_empty() && !matches!(trunk.role, Role::Server(_)) {
                self.trunks.remove(&trunk_key);
            }
        }
    }

    pub(super) fn destroy(&mut self, key: Key) {
        self.hang_up(key, &[]);
        let record = self.ids.remove(&key).expect("a record lives as long as its id");
        for unread in record.inbox.take_all_of(key).into_iter().filter_map(|event| event.request) {
            self.destroy(unread);
        }
        if let Some(socket) = &record.socket {
            record.inbox.unwatch(socket);
            self.trunks.retain(|_, trunk| {
                if trunk.role == Role::Server(key) {
                    trunk.role = Role::Retired;
                }
                trunk.role != Role::Retired || !trunk.ids.is_empty()
            });
        }
    }

    /// Serves a socket that is ready. A trunk gives one message at a time, so none crowds out another.
    pub(super) fn attend(&mut self, key: Key) {
        let Some(trunk) = self.trunks.get_mut(&key) else {
            let waiting = self.ids.get_mut(&key).filter(|record| record.awaits_listener());
            return match waiting.and_then(|record| record.unconfirmed.take()) {
                Some(request) => self.request_again(key, request),
                None => self.take_calls(key),
            };
        };

        trunk.flush();
        match trunk.receive() {
            Ok(None) => {}
            Ok(Some(request)) if request.kind == REQUEST => self.take_request(key, request),
            Ok(Some(message)) => {
                if message.kind == END
                    && message.status == reason::NO_LISTENER
                    && matches!(trunk.role, Role::Client(..))
                {
                    trunk.role = Role::Retired;
                }
                if let Some(id) = trunk.ids.get(&message.connection).copied() {
                    self.hear(id, message);
                }
            }
            Err(errno) => {
                let end = Message::end(-errno.raw_os_error(), &[]);
                if errno == Errno::PROTO {
                    // From this the peer learns that the versions differ.
                    trunk.send(end);
                }
                let ids = std::mem::take(&mut trunk.ids);
                self.trunks.remove(&key);
                ids.into_values().for_each(|id| self.hear(id, end));
            }
        }
    }

    /// Another user's caller is closed. One that there is no room for waits.
    fn take_calls(&mut self, listener: Key) {
        let Some(Record {
            socket: Some(socket),
            stage: Stage::Listening,
            place,
            inbox,
            unwatched,
            ..
        }) = self.ids.get_mut(&listener)
        else {
            return;
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        loop {
            if let Some(mut trunk) = unwatched.take() {
                if trunk.add_reader(inbox).is_err() {
                    *unwatched = Some(trunk);
                    return inbox.postpone(listener);
                }
                self.trunks.insert(trunk.key, *trunk);
            }
            let caller = match Uninherited::open(|| accept_with(&*socket, flags)) {
                Ok(caller) => caller,
                Err(Errno::AGAIN) => return,
                Err(_) => return inbox.postpone(listener),
            };
            *unwatched = Trunk::new(caller, *place, Role::Server(listener)).ok().map(Box::new);
        }
    }

    fn take_request(&mut self, trunk: Key, request: Message) {
        let trunk = self.trunks.get_mut(&trunk).expect("the request came from it");
        let addresses = Addresses { local: request.server.to_ip(), peer: request.client.to_ip() };
        let listener = match (trunk.role, addresses) {
            _ if trunk.ids.contains_key(&request.connection) => return,
            (Role::Server(listener), Addresses { local: Some(wanted), peer: Some(_) }) => {
                self.ids.get(&listener).filter(|listener| listener.listens_at(wanted))
            }
            _ => None,
        };
        let Some(listener) = listener else {
            return trunk.send(Message::end(reason::NO_LISTENER, &[]).about(request.connection));
        };
        let (key, parameters) = (Key::unused(), request.parameters());
        let record = Record {
            stage: Stage::RequestReceived,
            addresses,
            line: Some((trunk.key, request.connection)),
            heard: Some(request),
            retries: parameters.retries,
            ack_timeout: listener.ack_timeout,
            ..Record::new(key, listener.inbox.clone(), listener.place)
        };
        let kind = EventKind::CONNECT_REQUEST;
        record.inbox.post(Event {
            key: listener.key,
            kind,
            status: 0,
            parameters,
            request: Some(key),
        });
        trunk.ids.insert(request.connection, key);
        self.ids.insert(key, record);
    }

    fn hear(&mut self, key: Key, message: Message) {
        let record = self.record(key);
        let unconfirmed = record.unconfirmed.take();
        let (stage, kind, status) = match (message.kind, record.stage) {
            (RESPONSE, Stage::RequestSent) => {
                record.heard = Some(message);
                (Stage::ResponseReceived, Some(EventKind::CONNECT_RESPONSE), 0)
            }
            (READY, Stage::ResponseSent) => (Stage::Established, Some(EventKind::ESTABLISHED), 0),
            (END, Stage::Established) => (Stage::Ended, Some(EventKind::DISCONNECTED), 0),
            (END, Stage::RequestReceived) => (Stage::Ended, None, 0),
            (END, _) if message.status == -libc::EPROTO => {
                (Stage::Ended, Some(EventKind::CONNECT_ERROR), message.status)
            }
            (END, _) => (Stage::Ended, Some(EventKind::REJECTED), message.status),
            _ => return,
        };
        if stage == Stage::Ended {
            self.detach(key);
            if let Some(request) = unconfirmed.filter(|_| status != reason::REFUSED) {
                return self.request_again(key, request);
            }
        }
        let record = self.record(key);
        record.stage = stage;
        kind.inspect(|kind| record.report(*kind, status, message.parameters()));
    }
}
