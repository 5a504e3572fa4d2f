//! A peer that knows the keys and the sequence numbers, and breaks the rules.

use crate::net::{Net, Weather, usual};
use crate::node::MEMORY;
use rdma_verbs_providers::contract::{SendOperation as Op, *};
use rdma_verbs_providers::roce::protocol::Envelope;
use rdma_verbs_providers::roce::protocol::wire::{self, Header, UDP_PORT, opcode, syndrome};

fn connected(seed: u64) -> (Net, u32) {
    (Net::new(seed, QpType::RC, Weather::default(), &usual()), usual().send_psn.unwrap())
}

fn encode(header: &Header, payload: usize) -> Vec<u8> {
    let mut packet = vec![0; header.packet_bytes(payload)];
    header.write(&mut packet, payload).fill(0xee);
    packet
}

/// Gives node 0 a packet as if from node 1.
fn inject(net: &mut Net, header: Header, payload: usize) {
    let [victim, peer] = &mut net.nodes;
    let mut packet = encode(&Header { qp_number: victim.qp, ..header }, payload);
    Envelope { source: peer.address, source_port: UDP_PORT, destination: victim.address }
        .seal(&mut packet, 0);
    victim.receive(peer.address, &packet);
}

fn some_opcode() -> u8 {
    fastrand::choice((0..=0x14).chain([0x16, 0x17, 0x1c, 0x1d]).collect::<Vec<_>>()).unwrap()
}

#[test]
fn a_read_never_completes_without_all_its_data() {
    let bad = Some(Status::BAD_RESPONSE);
    // Its opcode, its place in the read, and the length of its payload.
    type Answer = (u8, u32, usize);
    let cases: [(&[Answer], _); 6] = [
        (&[(opcode::ACKNOWLEDGE, 0, 0), (opcode::ACKNOWLEDGE, 1, 0)], None),
        (&[(opcode::RESPONSE_LAST, 1, 44)], None),
        (&[(opcode::RESPONSE_ONLY, 0, 256), (opcode::ACKNOWLEDGE, 1, 0)], None),
        (&[(opcode::RESPONSE_ONLY, 0, 0)], bad),
        (&[(opcode::RESPONSE_FIRST, 0, 256), (opcode::RESPONSE_LAST, 1, 40)], bad),
        (
            &[(opcode::RESPONSE_FIRST, 0, 256), (opcode::RESPONSE_LAST, 1, 44)],
            Some(Status::SUCCESS),
        ),
    ];
    for (answers, outcome) in cases {
        let (mut net, first) = connected(0);
        net.nodes[0].post(0, Op::Read { from: RemoteAddress::default() }, 0..300);
        net.nodes[0].engine.transmit(false);
        for &(opcode, index, payload) in answers {
            let header =
                Header { opcode, psn: first + index, syndrome: syndrome::ACK, ..Header::default() };
            inject(&mut net, header, payload);
        }
        assert_eq!(net.nodes[0].poll().map(|done| done.status), outcome, "{answers:?}");
    }
}

#[test]
fn a_refusal_behind_a_lost_response_fails_the_request_that_it_names() {
    let (mut net, first) = connected(0);
    let place = RemoteAddress::default();
    net.nodes[0].post(0, Op::Read { from: place }, 0..300);
    for id in 1..4 {
        net.nodes[0].post(id, Op::Write { to: place, imm: None }, 0..8);
    }
    net.nodes[0].engine.transmit(false);
    let (opcode, syndrome) = (opcode::ACKNOWLEDGE, syndrome::REMOTE_ACCESS);
    // The read takes two numbers, so this is the second write's.
    inject(&mut net, Header { opcode, psn: first + 3, syndrome, ..Header::default() }, 0);
    let ends: Vec<_> =
        std::iter::from_fn(|| net.nodes[0].poll()).map(|done| (done.id, done.status)).collect();
    let flushed = Status::FLUSHED;
    assert_eq!(ends, [(0, flushed), (1, flushed), (2, Status::REMOTE_ACCESS), (3, flushed)]);
}

#[test]
fn packets_in_the_window_stay_within_the_registration() {
    let (mut net, first) = connected(1);
    let peer = (net.nodes[1].address, net.nodes[1].qp);
    let mut successes = 0;
    for _ in 0..4000 {
        let victim = &mut net.nodes[0];
        let reset = QpAttributes { state: Some(QpState::RESET), ..QpAttributes::default() };
        victim.engine.modify_qp(victim.qp, &reset);
        victim.connect(peer, &usual());
        victim.post_receive(0, MEMORY - 300..MEMORY);
        let place = RemoteAddress::default();
        let (operation, length) = [
            (Op::Read { from: place }, 300),
            (Op::FetchAdd { word: place, add: 1 }, 8),
            (Op::Send { imm: None }, 300),
        ][fastrand::usize(..3)];
        victim.post(1, operation, MEMORY - length..MEMORY);
        victim.engine.transmit(false);
        for index in 0..4 {
            let edge = net.nodes[0].remote([0, MEMORY][fastrand::usize(..2)]);
            let shift = [-512, -256, -8, -1, 0, i64::MIN][fastrand::usize(..6)];
            let lengths = [0, 8, 44, 256, 257, 512, u32::MAX];
            let header = Header {
                opcode: some_opcode(),
                psn: first + fastrand::u32(..=index + 1) - 1,
                remote: RemoteAddress { address: edge.address.wrapping_add_signed(shift), ..edge },
                length: lengths[fastrand::usize(..7)],
                operand: u64::MAX,
                syndrome: if fastrand::bool() { syndrome::ACK } else { fastrand::u8(..) },
                ..Header::default()
            };
            inject(
                &mut net,
                header,
                lengths[fastrand::usize(..5)] as usize * usize::from(fastrand::u8(..3) > 0),
            );
            net.nodes[0].engine.transmit(false);
        }
        let victim = &mut net.nodes[0];
        successes += std::iter::from_fn(|| victim.poll())
            .filter(|done| done.status == Status::SUCCESS)
            .count();
        victim.sent.try_iter().for_each(drop);
    }
    net.nodes[0].assert_guards_intact();
    assert!(successes > 100, "too few packets got past the first checks: {successes}");
}

#[test]
fn what_parses_is_written_back_with_the_same_meaning() {
    fastrand::seed(1);
    let mut parsed = 0;
    for _ in 0..20_000 {
        let mut packet = vec![0; fastrand::usize(4..72)];
        fastrand::fill(&mut packet);
        let flags = packet[1] & 0xf0;
        packet[..4].copy_from_slice(&[some_opcode() | fastrand::u8(..4) << 5, flags, 0xff, 0xff]);
        if let Some((header, payload)) = wire::parse(&packet) {
            let copy = encode(&header, payload.len());
            let again = wire::parse(&copy).map(|(header, payload)| (header, payload.len()));
            assert_eq!((again, copy.len()), (Some((header, payload.len())), packet.len()));
            parsed += 1;
        }
    }
    assert!(parsed > 500, "{parsed}");
}
