//! Seeded properties of the messages, and of two exchanges on a simulated link.

use super::exchange::{Exchange, MEMORY, Output};
use super::message::{Body, Message};
use crate::cm::stage::Stage;
use crate::cm::{Event, EventKind, Key, Parameters, reason};
use crate::contract::{Mtu, QpState};
use crate::roce::protocol::Mad;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

const CLIENT: usize = 0;
const SERVER: usize = 1;
const PORT: u16 = 7471;
const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 99));

/// Two exchanges, of which the second listens.
struct World {
    ends: [Exchange; 2],
    events: [Vec<Event<Key>>; 2],
    listener: Key,
    /// When each datagram arrives, and at which end.
    flying: Vec<(Duration, usize, Mad)>,
    /// All that was ever sent, and to which end.
    history: Vec<(usize, Mad)>,
    /// The share of datagrams that are lost, and that of those that come twice.
    loss: f32,
    now: Duration,
}

fn parameters(qp_number: u32) -> Parameters {
    let private_data = qp_number.to_be_bytes().into();
    Parameters { private_data, qp_number, initiator_depth: 3, responder_depth: 5, ..<_>::default() }
}

impl World {
    fn new(seed: u64, loss: f32, backlog: u32) -> Self {
        fastrand::seed(seed);
        let addresses = [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]];
        let mut ends = addresses[seed as usize % 2]
            .map(|address| Exchange::new(address.parse().unwrap(), 1, || fastrand::u64(..)));
        let (server, listener) = (&mut ends[SERVER], Key::unused());
        server.create(listener);
        server.bind(listener, (server.address, PORT).into()).unwrap();
        server.listen(listener, backlog, Mtu::BYTES_1024).unwrap();
        let (events, flying, history, now) = Default::default();
        Self { ends, events, listener, flying, history, loss, now }
    }

    fn dial(&mut self, port: u16, mtu: Mtu) -> Key {
        let (key, server) = (Key::unused(), SocketAddr::new(self.ends[SERVER].address, port));
        let client = &mut self.ends[CLIENT];
        client.create(key);
        client.resolve_addr(key, None, server).unwrap();
        client.resolve_route(key, mtu).unwrap();
        client.outputs.clear();
        client.connect(key, &parameters(17)).unwrap();
        key
    }

    /// Goes on to the next arrival or deadline, and says whether there was one.
    fn step(&mut self) -> bool {
        self.collect();
        let arrivals = self.flying.iter().map(|(time, ..)| *time);
        let Some(now) = arrivals.chain(self.ends.iter().filter_map(Exchange::deadline)).min()
        else {
            return false;
        };
        self.now = now;
        self.ends.iter_mut().for_each(|end| end.now = now);
        for (_, to, mad) in self.flying.extract_if(.., |(time, ..)| *time == now) {
            let source = self.ends[1 - to].address;
            self.ends[to].receive(source, &Message::parse(&mad).unwrap());
        }
        self.ends.iter_mut().for_each(Exchange::expire);
        self.collect();
        true
    }

    fn collect(&mut self) {
        for (from, end) in self.ends.iter_mut().enumerate() {
            for output in end.outputs.drain(..) {
                match output {
                    Output::Report(event) => self.events[from].push(event),
                    Output::Send(_, message) => {
                        self.history.push((1 - from, message.to_mad()));
                        for chance in [1.0 - self.loss, self.loss] {
                            // Often longer than the first pause, so copies cross their answers.
                            let time = self.now + Duration::from_millis(fastrand::u64(..400));
                            let copy = (time, 1 - from, message.to_mad());
                            self.flying.extend((fastrand::f32() < chance).then_some(copy));
                        }
                    }
                }
            }
        }
    }

    #[track_caller]
    fn expect(&mut self, end: usize, kind: EventKind) -> Event<Key> {
        while self.events[end].is_empty() {
            assert!(self.step(), "{kind:?} never came");
        }
        let event = self.events[end].remove(0);
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }

    fn request(&mut self) -> Key {
        let event = self.expect(SERVER, EventKind::CONNECT_REQUEST);
        assert_eq!(event.parameters.private_data[..5], [0, 0, 0, 17, 0]);
        assert_eq!((event.parameters.initiator_depth, event.parameters.responder_depth), (5, 3));
        self.ends[SERVER].make_room(self.listener);
        event.request.unwrap()
    }

    fn connect(&mut self) -> [Key; 2] {
        let (client, server) = (self.dial(PORT, Mtu::BYTES_1024), self.request());
        self.complete([client, server])
    }

    fn complete(&mut self, [client, server]: [Key; 2]) -> [Key; 2] {
        self.ends[SERVER].accept(server, &parameters(18)).unwrap();
        assert_eq!(self.expect(CLIENT, EventKind::CONNECT_RESPONSE).parameters.qp_number, 18);
        self.ends[CLIENT].establish(client).unwrap();
        self.expect(SERVER, EventKind::ESTABLISHED);
        [client, server]
    }

    /// Lets all traffic die down, which must bring no further event and leave no line open.
    fn assert_over(&mut self) {
        while self.step() {}
        assert!(self.events.iter().all(Vec::is_empty), "{:?}", self.events);
        assert!(self.ends.iter().all(|end| end.lines.is_empty() && end.callers.is_empty()));
    }
}

#[test]
fn whatever_parses_is_written_back_alike() {
    let mut world = World::new(0, 0.0, 1);
    world.connect();
    let mut requests = 0;
    for _ in 0..20_000 {
        let (_, mut mad) = *fastrand::choice(&world.history).unwrap();
        mad[17] = fastrand::u8(0x0f..0x18);
        (0..fastrand::u8(..40)).for_each(|_| mad[fastrand::usize(..256)] = fastrand::u8(..));
        if let Some(message) = Message::parse(&mad) {
            assert_eq!(Message::parse(&message.to_mad()).as_ref(), Some(&message));
            requests += usize::from(matches!(message.body, Body::Request(_)));
        }
    }
    assert!(requests > 100, "only {requests} were requests");
}

#[test]
fn each_event_comes_once_on_a_bad_link() {
    for seed in 0..200 {
        let mut world = World::new(seed, 0.1, 4);
        let keys = world.connect();
        let [near, far] = [CLIENT, SERVER].map(|end| {
            [QpState::RTR, QpState::RTS]
                .map(|state| world.ends[end].qp_attributes(keys[end], state).unwrap())
        });
        assert_eq!((near[0].recv_psn, near[1].send_psn), (far[1].send_psn, far[0].recv_psn));
        assert_eq!((near[0].dest_qp_number, far[0].dest_qp_number), (Some(18), Some(17)));
        for end in [&[CLIENT][..], &[SERVER], &[CLIENT, SERVER]][seed as usize % 3] {
            world.ends[*end].disconnect(keys[*end]).unwrap();
        }
        for end in [CLIENT, SERVER] {
            assert_eq!(world.expect(end, EventKind::DISCONNECTED).status, 0, "seed {seed}");
        }

        world.dial(PORT, Mtu::BYTES_1024);
        let refused = world.request();
        world.ends[SERVER].reject(refused, b"why").unwrap();
        let event = world.expect(CLIENT, EventKind::REJECTED);
        assert_eq!(event.status, reason::REFUSED);
        assert!(event.parameters.private_data.starts_with(b"why\0"));

        world.dial(PORT + 1, Mtu::BYTES_1024);
        assert_eq!(world.expect(CLIENT, EventKind::REJECTED).status, reason::NO_LISTENER);
        world.dial(PORT, Mtu::BYTES_2048);
        assert_eq!(world.expect(CLIENT, EventKind::REJECTED).status, reason::WRONG_MTU);
        world.assert_over();
    }
}

#[test]
fn a_slow_program_is_waited_for_and_a_silent_peer_is_not() {
    let mut world = World::new(1, 0.0, 1);
    let keys = [world.dial(PORT, Mtu::BYTES_1024), world.request()];
    while world.now < Duration::from_secs(300) {
        assert!(world.step());
    }
    world.complete(keys);

    let (abandoned, accepted) = (world.dial(PORT, Mtu::BYTES_1024), world.request());
    world.ends[CLIENT].destroy(abandoned);
    world.ends[SERVER].accept(accepted, &parameters(19)).unwrap();
    world.expect(SERVER, EventKind::REJECTED);

    world.ends[CLIENT].disconnect(keys[CLIENT]).unwrap();
    world.dial(PORT, Mtu::BYTES_1024);
    let mut ends = Vec::new();
    let client = &mut world.ends[CLIENT];
    while let Some(deadline) = client.deadline() {
        client.now = deadline;
        client.expire();
        ends.extend(client.outputs.drain(..).filter_map(|output| match output {
            Output::Report(event) => Some((event.kind, -event.status)),
            Output::Send(..) => None,
        }));
    }
    let kinds = [EventKind::DISCONNECTED, EventKind::UNREACHABLE];
    assert_eq!(ends, kinds.map(|kind| (kind, libc::ETIMEDOUT)));
    assert!(client.lines.is_empty());
}

#[test]
fn only_the_peer_ends_a_connection() {
    let mut world = World::new(2, 0.0, 1);
    let keys = world.connect();
    for end in [CLIENT, SERVER] {
        let (line, peer) = (&world.ends[end].ids[&keys[end]].line, world.ends[1 - end].address);
        let (sender, receiver, body) = (line.peer_id, line.id, Body::Disconnect(line.qp_number));
        let genuine = Message { transaction: 0, sender, receiver, body };
        for (source, message) in [
            (STRANGER, genuine.clone()),
            (peer, Message { sender: sender ^ 1, ..genuine.clone() }),
            (peer, Message { receiver: 0, ..genuine.clone() }),
            (peer, Message { body: Body::Disconnect(99), ..genuine.clone() }),
        ] {
            world.ends[end].receive(source, &message);
            assert_eq!(world.ends[end].record(keys[end]).stage, Stage::Established);
        }
        world.ends[end].receive(peer, &genuine);
        assert_eq!(world.ends[end].record(keys[end]).stage, Stage::Ended);
    }
}

#[test]
fn damaged_messages_leave_bounded_state() {
    const BACKLOG: usize = 8;
    let mut world = World::new(3, 0.0, BACKLOG as u32);
    let keys = world.connect();
    world.ends[CLIENT].disconnect(keys[CLIENT]).unwrap();
    let abandoned = world.dial(PORT, Mtu::BYTES_1024);
    world.ends[CLIENT].destroy(abandoned);
    world.collect();
    let (source, [_, server]) = (world.ends[CLIENT].address, &mut world.ends);
    let (mut unread, mut most_unread) = (Vec::new(), 0);
    for _ in 0..30_000 {
        let (_, mut mad) = *fastrand::choice(&world.history).unwrap();
        // Half of the damage is to the communication ids.
        for place in [fastrand::usize(24..32), fastrand::usize(..256)] {
            mad[place] ^= fastrand::u8(..) * u8::from(fastrand::u8(..4) > 0);
        }
        Message::parse(&mad).inspect(|message| server.receive(source, message));
        assert!(server.outputs.len() <= 2);
        unread.extend(server.outputs.drain(..).filter_map(|output| match output {
            Output::Report(event) => event.request,
            Output::Send(..) => None,
        }));
        most_unread = most_unread.max(unread.len());
        if let Some(request) = unread.pop_if(|_| fastrand::u8(..12) == 0) {
            server.make_room(world.listener);
            server.destroy(request);
            server.outputs.clear();
        }
        assert!(server.ids.len() <= BACKLOG + 2 && server.lines.len() <= BACKLOG + 1);
        assert!(server.callers.len() == server.lines.len() && server.ended.len() <= MEMORY);
    }
    assert_eq!((most_unread, server.ended.len()), (BACKLOG, MEMORY), "both limits were reached");
}
