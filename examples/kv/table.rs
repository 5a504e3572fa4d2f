//! The table that clients read, and the requests that change it.
//!
//! A slot holds a checksum, a length and a value. A read that races with an update sees a mix of
//! old and new bytes, which the checksum gives away. A request is a key and then a slot.

use anyhow::{Result, ensure};
use rdma_verbs::Buffer;

/// A client's connection request holds this.
pub const GREETING: &[u8] = b"kv 1";
pub const KEYS: usize = 1 << u16::BITS;
pub const SLOT: usize = 64;
pub const REQUEST: usize = size_of::<u16>() + SLOT;
const LONGEST_VALUE: usize = SLOT - size_of::<u32>() - size_of::<u8>();

pub fn offset(key: u16) -> usize {
    usize::from(key) * SLOT
}

pub fn write_request(request: &mut Buffer, key: u16, value: &[u8]) -> Result<()> {
    ensure!(value.len() <= LONGEST_VALUE, "a value has at most {LONGEST_VALUE} bytes");
    let checksum = crc32fast::hash(value).to_be_bytes();
    for part in [&key.to_be_bytes()[..], &checksum, &[value.len() as u8], value] {
        request.extend_from_slice(part)?;
    }
    Ok(())
}

/// The key and the slot of a request that is sound.
pub fn parse_request(request: &[u8]) -> Option<(u16, &[u8])> {
    let (key, slot) = request.split_first_chunk()?;
    value(slot).map(|_| (u16::from_be_bytes(*key), slot))
}

/// The value in a slot that is whole. One that was never written holds an empty value.
pub fn value(slot: &[u8]) -> Option<&[u8]> {
    let (checksum, rest) = slot.split_first_chunk()?;
    let (length, rest) = rest.split_first()?;
    rest.get(..usize::from(*length))
        .filter(|value| crc32fast::hash(value).to_be_bytes() == *checksum)
}
