//! No UDP payload makes the packet parser panic, and what it takes is written back alike.
#![no_main]

use rdma_verbs_providers::roce::protocol::wire::{self, MAX_PACKET};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    let Some((header, payload)) = wire::parse(packet) else { return };
    assert!(packet.len() <= MAX_PACKET);
    assert_eq!(header.packet_bytes(payload.len()), packet.len());
    let mut copy = vec![0; packet.len()];
    header.write(&mut copy, payload.len()).copy_from_slice(payload);
    assert_eq!(wire::parse(&copy), Some((header, payload)));
});
