//! The exchange at work: messages from anyone, and deadlines.

use super::exchange::{Exchange, Line, Output, Record, rejection};
use super::message::{Body, Message, Request, Subject};
use crate::cm::stage::Stage;
use crate::cm::{Addresses, Event, EventKind, Key, Parameters, reason};
use crate::contract::AckTimeout;
use std::net::IpAddr;
use std::time::Duration;

const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// The code of the time that a slow program asks for, and the most that a peer is granted: 69 s.
const SERVICE_TIMEOUT: u8 = 24;

/// The most replies to peers that have no connection here.
const REPLIES_A_SECOND: u32 = 64;

impl Exchange {
    /// Takes a message from anyone. It draws at most one in reply.
    pub(super) fn receive(&mut self, source: IpAddr, message: &Message) {
        let refusal = |subject, reason| Body::Reject(rejection(subject, reason, &[]));
        let reply = match (&message.body, self.addressee(source, message)) {
            (_, Some(key)) => return self.hear(key, message),
            (Body::Request(request), None) => match self.recall(source, message, request) {
                Some(answer) => answer,
                None => match self.find_listener(source, request) {
                    Ok(listener) => return self.take_request(listener, message, request),
                    Err(reason) => refusal(Subject::Request, reason),
                },
            },
            (Body::ForeignRequest, None) => refusal(Subject::Request, reason::NO_LISTENER),
            (Body::Response(_), None) => refusal(Subject::Response, reason::UNKNOWN_ID),
            // The first answer may have been lost.
            (Body::Disconnect(_), None) => Body::Disconnected,
            _ => return,
        };
        // A reply to an address that nobody has takes room in the socket for seconds. An honest
        // peer asks again.
        let second = self.now.as_secs();
        let count = if self.replies.0 == second { self.replies.1 } else { 0 };
        if count < REPLIES_A_SECOND {
            self.replies = (second, count + 1);
            self.outputs.push(Output::Send(source, message.answer(reply)));
        }
    }

    /// The id that a message is for. Only its peer can name it.
    fn addressee(&self, source: IpAddr, message: &Message) -> Option<Key> {
        if message.receiver == 0 {
            let is_early = matches!(message.body, Body::Request(_) | Body::Reject(_));
            return self.callers.get(&(source, message.sender)).copied().filter(|_| is_early);
        }
        self.lines.get(&message.receiver).copied().filter(|key| {
            let record = &self.ids[key];
            record.peer() == source
                && (record.stage == Stage::RequestSent || record.line.peer_id == message.sender)
        })
    }

    /// The answer to a request that has ended already.
    fn recall(&self, source: IpAddr, message: &Message, request: &Request) -> Option<Body> {
        let name = ((source, message.sender), request.offer.psn);
        let (_, answer) = self.ended.iter().find(|(ended, _)| *ended == name)?;
        Some(Body::Reject(answer.clone()))
    }

    /// The listener that takes a request, or the reason why none does.
    fn find_listener(&self, source: IpAddr, request: &Request) -> Result<Key, i32> {
        if (request.client.ip(), request.server.ip()) != (source, self.address) {
            return Err(reason::WRONG_ADDRESS);
        }
        let key = *self.ports.get(&request.server.port()).ok_or(reason::NO_LISTENER)?;
        let listener = &self.ids[&key];
        let is_ipv6 = listener.addresses.local.is_some_and(|local| local.is_ipv6());
        if listener.family_only && is_ipv6 && source.is_ipv4() {
            Err(reason::NO_LISTENER)
        } else if request.mtu.bytes().is_none() || Some(request.mtu) > listener.mtu {
            Err(reason::WRONG_MTU)
        } else if listener.room == 0 {
            Err(reason::REFUSED)
        } else {
            Ok(key)
        }
    }

    fn take_request(&mut self, listener_key: Key, message: &Message, request: &Request) {
        let (key, parameters) = (Key::unused(), request.offer.as_heard());
        let line = Line {
            peer_id: message.sender,
            transaction: message.transaction,
            retries: parameters.retries,
            is_server: true,
            heard: Some(request.offer.clone()),
            ..self.open_line(key)
        };
        let listener = self.record(listener_key);
        listener.room -= 1;
        let record = Record {
            stage: Stage::RequestReceived,
            addresses: Addresses { local: Some(request.server), peer: Some(request.client) },
            traffic_class: listener.traffic_class.or(Some(request.traffic_class)),
            ack_timeout: listener.ack_timeout.or(AckTimeout::from_code(request.ack_timeout)),
            mtu: Some(request.mtu),
            line,
            ..Record::default()
        };
        self.ids.insert(key, record);
        self.callers.insert((request.client.ip(), message.sender), key);
        let (kind, request) = (EventKind::CONNECT_REQUEST, Some(key));
        let event = Event { key: listener_key, kind, status: 0, parameters, request };
        self.outputs.push(Output::Report(event));
    }

    fn hear(&mut self, key: Key, message: &Message) {
        let (now, record) = (self.now, self.record(key));
        match (&message.body, record.stage) {
            // A copy means that the peer has not had an answer.
            (Body::Request(_), Stage::RequestReceived) => {
                self.send(key, Body::Wait(Subject::Request, SERVICE_TIMEOUT));
            }
            (Body::Request(_), Stage::ResponseSent) => {
                self.send(key, self.repeats[&key].body.clone());
            }
            (Body::Response(_), Stage::ResponseReceived) => {
                self.send(key, Body::Wait(Subject::Response, SERVICE_TIMEOUT));
            }
            (Body::Response(_), Stage::Established) if !record.line.is_server => {
                self.send(key, Body::Ready);
            }
            (Body::Wait(Subject::Request, code), Stage::RequestSent)
            | (Body::Wait(Subject::Response, code), Stage::ResponseSent) => {
                // The repeats go on, as a rejection is only sent again in reply to one.
                let granted = now + Duration::from_nanos(4096 << SERVICE_TIMEOUT.min(*code));
                let repeat = self.repeats.get_mut(&key).expect("these stages have one");
                repeat.last_chance = repeat.last_chance.max(granted);
            }
            (Body::Response(offer), Stage::RequestSent) => {
                record.stage = Stage::ResponseReceived;
                (record.line.peer_id, record.line.heard) = (message.sender, Some(offer.clone()));
                self.repeats.remove(&key);
                self.report(key, EventKind::CONNECT_RESPONSE, 0, offer.as_heard());
            }
            (Body::Ready, Stage::ResponseSent) => {
                record.stage = Stage::Established;
                self.repeats.remove(&key);
                self.report(key, EventKind::ESTABLISHED, 0, Parameters::default());
            }
            (
                Body::Disconnect(qp_number),
                Stage::ResponseSent | Stage::Established | Stage::Disconnecting,
            ) if *qp_number == record.line.qp_number => {
                let peer = record.peer();
                self.outputs.push(Output::Send(peer, message.answer(Body::Disconnected)));
                self.end(key, EventKind::DISCONNECTED, 0, &[]);
            }
            (Body::Disconnected, Stage::Disconnecting)
            | (Body::Reject(_), Stage::Established | Stage::Disconnecting) => {
                self.end(key, EventKind::DISCONNECTED, 0, &[]);
            }
            // An id has no events before it is accepted.
            (Body::Reject(_), Stage::RequestReceived) => self.close_line(key, &[]),
            (Body::Reject(refusal), _) => {
                self.end(key, EventKind::REJECTED, refusal.reason.into(), &refusal.private_data);
            }
            _ => {}
        }
    }

    fn end(&mut self, key: Key, kind: EventKind, status: i32, private_data: &[u8]) {
        self.close_line(key, &[]);
        let parameters = Parameters { private_data: private_data.into(), ..Parameters::default() };
        self.report(key, kind, status, parameters);
    }

    /// When [`Self::expire`] next has something to do.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.repeats.values().map(|repeat| repeat.due).min()
    }

    /// Repeats the messages that are due, or gives up on them.
    pub(super) fn expire(&mut self) {
        let mut due = Vec::new();
        for (key, repeat) in self.repeats.iter_mut().filter(|(_, repeat)| repeat.due <= self.now) {
            repeat.pause = LONGEST_PAUSE.min(2 * repeat.pause);
            repeat.due = self.now + repeat.pause;
            due.push((*key, (self.now < repeat.last_chance).then(|| repeat.body.clone())));
        }
        for (key, body) in due {
            match body {
                Some(body) => self.send(key, body),
                None => self.give_up(key),
            }
        }
    }

    fn give_up(&mut self, key: Key) {
        let kind = match self.record(key).stage {
            Stage::Disconnecting => EventKind::DISCONNECTED,
            _ => EventKind::UNREACHABLE,
        };
        self.hang_up(key, &[]);
        self.report(key, kind, -libc::ETIMEDOUT, Parameters::default());
    }
}
