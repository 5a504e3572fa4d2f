//! One engine with one queue pair and one registration.
#![allow(unsafe_code)]

use rdma_verbs_providers::contract::*;
use rdma_verbs_providers::roce::protocol::wire::UDP_PORT;
use rdma_verbs_providers::roce::protocol::{Arrival, Burst, CqPlan, Engine, Link, QpPlan};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};

pub const DEPTH: u32 = 32;
pub const MEMORY: usize = 2 << 20;
/// Bytes on both sides of the registration.
const GUARD: usize = 4096;

struct Wire(Sender<Vec<u8>>);

impl Link for Wire {
    fn send(&mut self, bursts: &[Burst], bytes: &[u8]) {
        let packets =
            bursts.iter().flat_map(|burst| bytes[burst.range.clone()].chunks(burst.segment));
        packets.for_each(|packet| self.0.send(packet.to_vec()).unwrap());
    }
}

pub struct Node {
    pub engine: Engine,
    pub address: IpAddr,
    pub qp: u32,
    pub sent: Receiver<Vec<u8>>,
    cq: u32,
    receives: u32,
    keys: (LocalKey, RemoteKey),
    memory: Mapping,
}

impl Node {
    pub fn new(address: IpAddr, service: QpType) -> Self {
        let (wire, sent) = channel();
        let mut engine =
            Engine::new(address, Box::new(Wire(wire)), 8 << 20, || fastrand::u64(..)).unwrap();
        let memory = Mapping::anonymous(MEMORY + 2 * GUARD).unwrap();
        let range = (memory.as_ptr().expose_provenance() as u64 + GUARD as u64, MEMORY as u64);
        // SAFETY: the node keeps the memory for as long as the engine, and lends no reference to it.
        let keys = unsafe { engine.register(1, range, Access::LOCAL_WRITE | Access::REMOTE_ALL) };
        let cq = engine
            .create_cq(CqPlan {
                capacity: 4 * DEPTH,
                is_filled: Default::default(),
                wake: Box::new(|| {}),
                notify: Box::new(|event| panic!("{event}")),
            })
            .unwrap();
        let receives = engine.create_receives(1, (DEPTH, 2), None).unwrap();
        let qp = engine
            .create_qp(QpPlan {
                service,
                domain: 1,
                limits: QueueLimits { send_depth: DEPTH, ..QueueLimits::default() },
                send_cq: cq,
                recv_cq: cq,
                receives,
                port_mtu: Mtu::BYTES_4096,
                notify: Box::new(|_| {}),
            })
            .unwrap();
        Self { engine, address, qp, sent, cq, receives, keys, memory }
    }

    /// Connects with these attributes, which bring the sequence numbers.
    pub fn connect(&mut self, peer: (IpAddr, u32), attributes: &QpAttributes) {
        let route = Some(GlobalRoute::new(0, peer.0.into()));
        let change = QpAttributes {
            state: Some(QpState::RTS),
            path: Some(AddressVector { route, ..AddressVector::default() }),
            dest_qp_number: Some(peer.1),
            ..attributes.clone()
        };
        assert!(self.engine.modify_qp(self.qp, &change));
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress {
            address: self.memory.as_ptr() as u64 + (GUARD + offset) as u64,
            key: self.keys.1,
        }
    }

    /// The range as two pieces, unless it is a word.
    fn pieces(&self, range: Range<usize>) -> Vec<Sge> {
        let cut =
            if range.len() == 8 { range.end } else { fastrand::usize(range.start..=range.end) };
        let piece = |part: Range<usize>| Sge {
            address: self.remote(part.start).address,
            length: part.len() as u32,
            key: self.keys.0,
        };
        vec![piece(range.start..cut), piece(cut..range.end)]
    }

    pub fn post(&mut self, id: u64, operation: SendOperation, range: Range<usize>) {
        assert!(self.engine.has_room(self.qp, 1));
        let header = SendHeader { id, operation, flags: SendFlags::SIGNALED };
        // SAFETY: there is room, and the request keeps to the limits.
        unsafe { self.engine.stage(self.qp, header, range.len() as u32, &self.pieces(range)) };
        self.engine.submit(self.qp);
    }

    pub fn post_receive(&mut self, id: u64, range: Range<usize>) {
        let (length, pieces) = (range.len() as u32, self.pieces(range));
        self.engine.stage_receive(self.receives, id, length, &pieces);
        self.engine.submit_receives(self.receives, Some(self.qp));
    }

    pub fn receive(&mut self, from: IpAddr, packet: &[u8]) {
        let arrival = Arrival { source: (from, UDP_PORT).into(), traffic_class: 0, hop_limit: 64 };
        self.engine.receive(&arrival, packet, 0);
    }

    pub fn poll(&mut self) -> Option<WorkCompletion> {
        self.engine.poll(self.cq)
    }

    fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the engine cannot run while the node is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr(), self.memory.len()) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.whole()[GUARD..][..MEMORY]
    }

    pub fn word(&mut self, offset: usize) -> u64 {
        u64::from_ne_bytes(*self.bytes()[offset..].first_chunk().unwrap())
    }

    pub fn assert_guards_intact(&mut self) {
        let whole = self.whole();
        assert!(whole[..GUARD] == [0; GUARD] && whole[GUARD + MEMORY..] == [0; GUARD]);
    }
}
