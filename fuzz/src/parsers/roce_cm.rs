//! No datagram makes the connection manager's parser panic, and what it takes is written back alike.

use crate::input::{damaged, padded};
use rdma_verbs_providers::cm::roce::message::Message;
use rdma_verbs_providers::roce::protocol::Mad;

/// The preamble of the connection manager's datagrams, and the attribute of a request.
const REQUEST: &[u8] = b"\x01\x07\x02\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\x10";

pub fn check(damage: &[u8]) -> bool {
    let mad = padded(&damaged(&padded::<{ size_of::<Mad>() }>(REQUEST), damage));
    let Some(message) = Message::parse(&mad) else { return false };
    assert_eq!(Message::parse(&message.to_mad()), Some(message));
    true
}
