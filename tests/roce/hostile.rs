//! Bad packets from the test's own sockets, at a queue pair whose keys and numbers it knows.

use crate::port::second_loopback;
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use rdma_verbs::{Device, Endpoint, GidType, QpState};
use rdma_verbs_providers::roce::protocol::Envelope;
use rdma_verbs_providers::roce::protocol::wire::{
    self, Header, MASK_24, UDP_PORT, opcode, syndrome,
};
use rdma_verbs_tests::*;
use std::fs;
use std::net::{IpAddr, UdpSocket};

const BURST: usize = 50;
const BURSTS: usize = 20_000;
/// The bursts between two waits for the port, which any socket buffer holds.
const ROUND: usize = 4;
const FIRST_PSN: u32 = 0xff_fff0;
const WRITE_ONLY: u8 = opcode::of_part(opcode::WRITE_FIRST, true, true, false);
const SEND_ONLY_UD: u8 = 0x64;

pub fn add(suite: &mut Suite) {
    cases!(suite: a_million_bad_packets_change_nothing);
}

struct Source {
    socket: UdpSocket,
    envelope: Envelope,
}

impl Source {
    fn at(source: IpAddr, port: u16) -> Result<Self> {
        let (socket, destination) = (UdpSocket::bind((source, port))?, own_loopback().into());
        socket.set_read_timeout(Some(PATIENCE))?;
        let source_port = socket.local_addr()?.port();
        Ok(Self { socket, envelope: Envelope { source, source_port, destination } })
    }

    fn packet(&self, header: &Header, payload: usize) -> Vec<u8> {
        let mut packet = vec![0; header.packet_bytes(payload)];
        header.write(&mut packet, payload).fill(b'!');
        self.envelope.seal(&mut packet, 0);
        packet
    }

    fn send(&self, packets: &[u8], each: usize) -> Result<()> {
        setsockopt(&self.socket, UdpGsoSegment, &(each as i32))?;
        self.socket.send_to(packets, (self.envelope.destination, UDP_PORT))?;
        Ok(())
    }

    /// Sends a good write, and waits until the port has got to it.
    fn write(&self, header: &Header, payload: usize) -> Result<()> {
        self.send(&self.packet(&Header { length: payload as u32, ..*header }, payload), 0)?;
        let mut answer = [0; 8192];
        loop {
            let length = self.socket.recv(&mut answer)?;
            let (answer, _) = wire::parse(&answer[..length]).expect("answers are well formed");
            // A report of a gap acknowledges all before it.
            let arrived =
                answer.psn.wrapping_sub((answer.syndrome == syndrome::OUT_OF_SEQUENCE).into());
            if (answer.opcode, arrived & MASK_24) == (opcode::ACKNOWLEDGE, header.psn) {
                return Ok(());
            }
        }
    }
}

/// Packets of one length, each of which would be carried out but for one flaw.
fn burst(source: &Source, good: &Header, is_stranger: bool) -> (Vec<u8>, usize) {
    let changes = [WRITE_ONLY, opcode::SEND_ONLY, opcode::FETCH_ADD, opcode::ATOMIC_WRITE];
    let flaw = if is_stranger { 0 } else { fastrand::u8(1..8) };
    let opcode = if flaw == 1 { fastrand::u8(..=0x14) } else { changes[fastrand::usize(..4)] };
    let header = Header { opcode, length: 8, operand: 1, ..*good };
    let payload = if opcode < opcode::READ || opcode == opcode::ATOMIC_WRITE { 8 } else { 0 };
    let mut model = source.packet(&header, payload);
    match flaw {
        2 => model.truncate(fastrand::usize(1..header.packet_bytes(0))),
        3 => model.resize(fastrand::usize(1..200), 0),
        _ => {}
    }
    let mut packets = model.repeat(BURST);
    for packet in packets.chunks_mut(model.len()) {
        let mut flip = |bit: usize| packet[bit / 8] ^= 0x80 >> (bit % 8);
        match flaw {
            // Behind the window, or ahead of it by more than the test will ever move it.
            1 => {
                let psn = (good.psn + fastrand::u32(BURSTS as u32..=MASK_24)) & MASK_24;
                packet[9..12].copy_from_slice(&psn.to_be_bytes()[1..]);
            }
            3 => fastrand::fill(packet),
            // The version or the partition, the queue pair, and the service.
            4 => flip([12, 13, 14, 15, 17, 24, 31][fastrand::usize(..7)]),
            5 => flip(fastrand::usize(40..64)),
            6 => {
                packet[0] =
                    [opcode | 0x20, opcode | 0x40, SEND_ONLY_UD, 0x15, 0x81][fastrand::usize(..5)]
            }
            // The checksum.
            7 => flip(fastrand::usize(64..8 * model.len())),
            _ => {}
        }
        if !matches!(flaw, 3 | 7) && packet.len() >= 16 {
            source.envelope.seal(packet, fastrand::u16(..));
        }
    }
    (packets, model.len())
}

fn anonymous_kib() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    Ok(line.expect("the kernel reports it").trim().parse()?)
}

/// What the kernel has dropped at the port's socket.
fn drops() -> Result<String> {
    let local = format!(" {:08X}:{UDP_PORT:04X} ", u32::from_ne_bytes(own_loopback().octets()));
    let table = fs::read_to_string("/proc/self/net/udp")?;
    let line = table.lines().find(|line| line.contains(&local)).expect("the port is open");
    Ok(line.split_whitespace().last().unwrap_or_default().into())
}

fn a_million_bad_packets_change_nothing(device: &Device) -> Result<()> {
    fastrand::seed(1);
    let peer = Source::at(second_loopback().into(), UDP_PORT)?;
    let stranger = Source::at(own_loopback().into(), 0)?;
    let mut victim = Safe::open(device, &Setup::default())?;
    victim.qp.connect(&Endpoint::new(
        77,
        FIRST_PSN,
        [(peer.envelope.source.into(), GidType::ROCE_V2)],
    ))?;
    let (target, sink) = (Guarded::blank(victim.pd(), 64)?, Guarded::blank(victim.pd(), 64)?);
    victim.recv(1, sink.all())?;
    let mut good = Header {
        opcode: WRITE_ONLY,
        wants_ack: true,
        qp_number: victim.qp.number(),
        psn: FIRST_PSN,
        remote: target.target().start(),
        ..Header::default()
    };
    let mut warm = None;
    for round in 0..BURSTS / ROUND {
        for _ in 0..ROUND {
            let is_stranger = fastrand::u8(..8) == 0;
            let source = if is_stranger { &stranger } else { &peer };
            let (packets, each) = burst(source, &good, is_stranger);
            source.send(&packets, each)?;
        }
        peer.write(&good, 0)?;
        good.psn = (good.psn + 1) & MASK_24;
        if round == 200 {
            warm = Some((Resources::now()?, anonymous_kib()?));
        }
    }
    let (resources, kib) = warm.expect("there are more rounds");
    // A sanitizer keeps what has been freed.
    let now = anonymous_kib()?;
    assert!(now <= kib + 256 || is_sanitized(), "it grew from {kib} KiB to {now}");
    assert_eq!((Resources::now()?, &*drops()?), (resources, "0"));
    target.assert_untouched();
    sink.assert_untouched();
    victim.stays_quiet();
    assert_eq!(victim.qp.state()?, QpState::RTS);
    assert!(victim.pd().context().wait_event(QUIET)?.is_none());
    // With no flaw, such a packet does land.
    peer.write(&good, 8)?;
    target.assert_holds(&[b'!'; 8]);
    Ok(())
}
