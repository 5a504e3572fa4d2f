//! No UDP payload makes the packet parser panic, and what it takes is written back alike.

use rdma_verbs_providers::roce::protocol::wire::{self, MAX_PACKET};

pub fn check(bytes: &[u8]) -> bool {
    // So that zeros are the default partition.
    let packet = &mut bytes.to_vec()[..];
    packet.iter_mut().skip(2).take(2).for_each(|byte| *byte = !*byte);
    let Some((header, payload)) = wire::parse(packet) else { return false };
    assert!(packet.len() <= MAX_PACKET);
    assert_eq!(header.packet_bytes(payload.len()), packet.len());
    let mut copy = vec![0; packet.len()];
    header.write(&mut copy, payload.len()).copy_from_slice(payload);
    assert_eq!(wire::parse(&copy), Some((header, payload)));
    true
}
