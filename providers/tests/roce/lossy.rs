//! Random requests in both directions over a bad link, with every byte checked.

use crate::net::{Net, Weather, usual};
use crate::node::{DEPTH, Node};
use rdma_verbs_providers::contract::{SendOperation as Op, *};
use std::collections::VecDeque;
use std::ops::Range;

const REQUESTS: u64 = 150;
/// Longer than the part of a read that is asked for at once.
const SLOT: usize = 12_000;
// The areas of a node's memory. The first never changes, and the others have a slot for each request.
const SOURCE: usize = 0;
const WRITTEN: usize = 1;
const FETCHED: usize = 2;
const RECEIVED: usize = 3;
/// The word that the peer counts in.
const COUNTER: usize = 4 * DEPTH as usize * SLOT;

const STORM: Weather =
    Weather { loss: 0.05, duplication: 0.05, reordering: 0.05, corruption: 0.02, bottleneck: None };

fn slot(area: usize, number: u64, length: usize) -> Range<usize> {
    let start = (area * DEPTH as usize + (number % u64::from(DEPTH)) as usize) * SLOT;
    start..start + length
}

fn some_source() -> Range<usize> {
    let edges = [0, 1, 255, 256, 257, 8192, 8193];
    let length = [edges[fastrand::usize(..7)], fastrand::usize(..700), fastrand::usize(..SLOT)];
    let start = SOURCE + fastrand::usize(..SLOT);
    start..start + length[fastrand::usize(..3)]
}

/// What one node has asked for.
#[derive(Default)]
struct Ledger {
    posted: u64,
    /// The operation of each request in flight, its source, and for an atomic the value that it must find.
    requests: VecDeque<(Op, Range<usize>, u64)>,
    /// The peer's receives to come: the source of each, its immediate data and whether it is a send's.
    messages: VecDeque<(Range<usize>, Option<u32>, bool)>,
    atomics: u64,
    receives: u64,
    received: u64,
}

impl Ledger {
    fn post(&mut self, own: &mut Node, peer: &Node) {
        let (id, source, count) = (self.posted, some_source(), self.atomics);
        let (imm, word) = (fastrand::bool().then_some(id as u32), peer.remote(COUNTER));
        let (operation, local) = match fastrand::u8(..5) {
            0 => (Op::Send { imm }, source.clone()),
            1 => (Op::Write { to: peer.remote(slot(WRITTEN, id, 0).start), imm }, source.clone()),
            2 => (Op::Read { from: peer.remote(source.start) }, slot(FETCHED, id, source.len())),
            3 => (Op::FetchAdd { word, add: 1 }, slot(FETCHED, id, 8)),
            _ => (Op::CompareSwap { word, expected: count, new: count + 1 }, slot(FETCHED, id, 8)),
        };
        match operation {
            Op::Send { .. } => self.messages.push_back((source.clone(), imm, true)),
            Op::Write { imm: Some(_), .. } => self.messages.push_back((source.clone(), imm, false)),
            Op::FetchAdd { .. } | Op::CompareSwap { .. } => self.atomics += 1,
            _ => {}
        }
        own.post(id, operation, local);
        self.requests.push_back((operation, source, count));
        self.posted += 1;
    }

    fn check_request(&mut self, done: WorkCompletion, own: &mut Node, peer: &mut Node) {
        assert_eq!(done.id, self.posted - self.requests.len() as u64);
        let (operation, source, count) = self.requests.pop_front().unwrap();
        let place = |area| slot(area, done.id, source.len());
        match operation {
            Op::Send { .. } => {}
            Op::Write { .. } => assert!(peer.bytes()[place(WRITTEN)] == own.bytes()[source]),
            Op::Read { .. } => assert!(own.bytes()[place(FETCHED)] == peer.bytes()[source]),
            _ => assert_eq!(own.word(place(FETCHED).start), count),
        }
    }

    /// `self` is the sender's.
    fn check_receive(&mut self, done: WorkCompletion, receiver: &mut Node, sender: &mut Node) {
        let (source, imm, is_send) = self.messages.pop_front().expect("a message was sent");
        assert_eq!((done.id, done.byte_len as usize), (self.received, source.len()));
        assert_eq!((done.has_imm.then_some(done.imm), done.opcode == Opcode::RECV), (imm, is_send));
        let place = slot(RECEIVED, done.id, source.len());
        assert!(!is_send || receiver.bytes()[place] == sender.bytes()[source]);
        self.received += 1;
    }
}

fn with_sources(seed: u64, service: QpType, weather: Weather) -> Net {
    let depth = Some([1, 4, 16][seed as usize % 3]);
    let attributes = QpAttributes { initiator_depth: depth, responder_depth: depth, ..usual() };
    let mut net = Net::new(seed, service, weather, &attributes);
    net.nodes.iter_mut().for_each(|node| fastrand::fill(&mut node.bytes()[..2 * SLOT]));
    net
}

fn reliable_run(seed: u64, weather: Weather) {
    println!("seed {seed}");
    let mut net = with_sources(seed, QpType::RC, weather);
    let mut ledgers = [Ledger::default(), Ledger::default()];
    loop {
        for side in 0..2 {
            let [own, peer] = net.nodes.get_disjoint_mut([side, 1 - side]).unwrap();
            let [ours, theirs] = ledgers.get_disjoint_mut([side, 1 - side]).unwrap();
            while let Some(done) = own.poll() {
                assert_eq!(done.status, Status::SUCCESS);
                match done.opcode {
                    Opcode::RECV | Opcode::RECV_WRITE_IMM => theirs.check_receive(done, own, peer),
                    _ => ours.check_request(done, own, peer),
                }
            }
            while ours.posted < REQUESTS && ours.requests.len() < DEPTH as usize {
                ours.post(own, peer);
            }
            // Seldom enough that some messages find none.
            if theirs.receives - theirs.received < 3 && fastrand::u8(..8) == 0 {
                own.post_receive(theirs.receives, slot(RECEIVED, theirs.receives, SLOT));
                theirs.receives += 1;
            }
        }
        if !net.step() {
            break;
        }
    }
    for (ledger, peer) in ledgers.iter().zip(net.nodes.iter_mut().rev()) {
        assert_eq!((ledger.posted, ledger.requests.len(), ledger.messages.len()), (REQUESTS, 0, 0));
        assert_eq!(peer.word(COUNTER), ledger.atomics);
        peer.assert_guards_intact();
    }
}

#[test]
fn every_request_runs_once_and_in_order() {
    let calm = Weather::default();
    let kinds = [
        calm,
        Weather { loss: 0.1, ..calm },
        Weather { duplication: 0.3, reordering: 0.1, ..calm },
        Weather { corruption: 0.05, ..calm },
        STORM,
        STORM,
        Weather { bottleneck: Some((5000, 10)), ..STORM },
    ];
    let rounds = std::env::var("ROCE_ROUNDS").map_or(2, |text| text.parse().unwrap());
    (0..).zip(kinds.repeat(rounds)).for_each(|(seed, weather)| reliable_run(seed, weather));
}

#[test]
fn an_unreliable_connection_delivers_whole_messages_or_none() {
    let mut net =
        with_sources(1, QpType::UC, Weather { loss: 0.02, corruption: 0.02, ..Weather::default() });
    let mut arrivals = 0;
    net.nodes[1].post_receive(0, slot(RECEIVED, 0, SLOT));
    for id in 0..200 {
        let source = some_source();
        net.nodes[0].post(id, Op::Send { imm: Some(id as u32) }, source.clone());
        while net.step() {}
        let [sender, receiver] = &mut net.nodes;
        assert_eq!(sender.poll().map(|done| done.status), Some(Status::SUCCESS));
        if let Some(done) = receiver.poll() {
            assert_eq!((done.status, done.imm), (Status::SUCCESS, id as u32));
            assert!(
                receiver.bytes()[slot(RECEIVED, 0, done.byte_len as usize)]
                    == sender.bytes()[source]
            );
            receiver.post_receive(0, slot(RECEIVED, 0, SLOT));
            arrivals += 1;
        }
    }
    assert!((80..190).contains(&arrivals), "{arrivals}");
}
