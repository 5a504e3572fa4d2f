//! Two nodes, and the link between them.

use crate::node::Node;
use rdma_verbs_providers::contract::*;
use rdma_verbs_providers::roce::protocol::{NEVER, Nanos};
use std::collections::BTreeMap;
use std::net::IpAddr;

pub const MILLISECOND: Nanos = 1_000_000;
const DELAY: Nanos = 20_000;

/// How the link behaves, in each direction. The chances are per packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub corruption: f64,
    /// The time that a bottleneck takes for a packet, and how many wait there before it drops any.
    pub bottleneck: Option<(Nanos, u64)>,
}

pub struct Net {
    pub nodes: [Node; 2],
    pub weather: Weather,
    pub now: Nanos,
    /// The packets that each node has sent.
    pub counts: [u64; 2],
    /// By the time of arrival and a serial number: the receiver and the packet.
    flying: BTreeMap<(Nanos, u64), (usize, Vec<u8>)>,
    serial: u64,
    busy_until: [Nanos; 2],
}

/// Sequence numbers that soon wrap, and the library's usual timers.
pub fn usual() -> QpAttributes {
    QpAttributes {
        access: Some(Access::REMOTE_ALL),
        path_mtu: Some(Mtu::BYTES_256),
        recv_psn: Some(0xff_ffe0),
        send_psn: Some(0xff_ffe0),
        initiator_depth: Some(4),
        responder_depth: Some(4),
        ack_timeout: AckTimeout::from_code(16),
        retries: Some(6),
        rnr_timer: RnrTimer::from_code(5),
        rnr_retries: Some(7),
        ..QpAttributes::default()
    }
}

impl Net {
    /// An odd seed uses IPv6.
    pub fn new(seed: u64, service: QpType, weather: Weather, attributes: &QpAttributes) -> Self {
        fastrand::seed(seed);
        let addresses =
            [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]][seed as usize % 2];
        let mut nodes = addresses.map(|ip| Node::new(ip.parse::<IpAddr>().unwrap(), service));
        for side in 0..2 {
            let peer = (nodes[1 - side].address, nodes[1 - side].qp);
            nodes[side].connect(peer, attributes);
        }
        let (counts, flying, busy_until) = Default::default();
        Self { nodes, weather, now: 0, counts, flying, serial: 0, busy_until }
    }

    fn launch(&mut self, from: usize, mut packet: Vec<u8>) {
        let (weather, chance) = (self.weather, |chance| fastrand::f64() < chance);
        self.counts[from] += 1;
        let mut leaves = self.now;
        if let Some((each, room)) = weather.bottleneck {
            leaves = self.busy_until[from].max(self.now) + each;
            if leaves - self.now > each * room {
                return;
            }
            self.busy_until[from] = leaves;
        }
        if chance(weather.corruption) {
            let bit = fastrand::usize(..8 * packet.len());
            packet[bit / 8] ^= 1 << (bit % 8);
        }
        for _ in 0..usize::from(!chance(weather.loss)) + usize::from(chance(weather.duplication)) {
            let detour = if chance(weather.reordering) { fastrand::u64(..10 * DELAY) } else { 0 };
            self.serial += 1;
            self.flying.insert((leaves + DELAY + detour, self.serial), (1 - from, packet.clone()));
        }
    }

    /// Sends what the nodes have, and goes on to the next event. It fails if there is none.
    pub fn step(&mut self) -> bool {
        for side in 0..2 {
            self.nodes[side].engine.transmit(false);
            while let Ok(packet) = self.nodes[side].sent.try_recv() {
                self.launch(side, packet);
            }
        }
        let due =
            |node: &Node| if node.engine.is_ready() { self.now } else { node.engine.deadline() };
        let arrival = self.flying.first_key_value().map_or(NEVER, |((time, _), _)| *time);
        let next = self.nodes.iter().map(due).fold(arrival, Nanos::min);
        if next == NEVER {
            return false;
        }
        self.now = self.now.max(next);
        assert!(self.now < 60_000 * MILLISECOND, "the traffic does not end");
        self.nodes.iter_mut().for_each(|node| node.engine.set_time(self.now));
        while let Some(entry) = self.flying.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (to, packet) = entry.remove();
            let from = self.nodes[1 - to].address;
            self.nodes[to].receive(from, &packet);
        }
        self.nodes.iter_mut().for_each(|node| node.engine.expire());
        true
    }

    /// Runs until this node has a completion.
    pub fn completion(&mut self, side: usize) -> WorkCompletion {
        loop {
            if let Some(completion) = self.nodes[side].poll() {
                return completion;
            }
            assert!(self.step(), "the traffic has stalled");
        }
    }
}
