use super::{OutOfRange, checked_range_u64};
use crate::limits::invalid;
use crate::raw::RemoteAddress;
use crate::wire::{Label, serde_as_bytes};
use crate::{RemoteKey, Result};
use std::ops::RangeBounds;
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const LABEL: Label = Label { magic: *b"RR", version: 1 };

/// A range of a peer's memory, and the key to it.
///
/// It travels as [bytes](Self::to_bytes) or with the `serde` feature. The peer's device checks
/// every access, so a wrong or stale one fails the request and harms no memory here.
///
/// ```
/// use rdma_verbs::{RemoteKey, RemoteRegion};
///
/// let table = RemoteRegion::new(0x1000, 4096, RemoteKey(7))?;
/// let row = RemoteRegion::from_bytes(&table.to_bytes())?.slice(64..128)?;
/// assert_eq!((row.start().address, row.len()), (0x1040, 64));
/// assert!(table.slice(4096..4097).is_err());
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    start: RemoteAddress,
    length: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    label: Label,
    reserved: u8,
    key: U32,
    address: U64,
    length: U64,
}

impl RemoteRegion {
    /// The length of the byte form.
    pub const LEN: usize = size_of::<Wire>();

    /// Describes memory of a peer that does not use this library.
    pub fn new(address: u64, length: u64, key: RemoteKey) -> Result<Self> {
        if address.checked_add(length).is_none() {
            return Err(invalid(
                "remote_region",
                format_args!(
                    "{length} bytes from address {address:#x} pass the end of the address space"
                ),
            ));
        }
        Ok(Self::from_parts(RemoteAddress { address, key }, length))
    }

    pub(crate) fn from_parts(start: RemoteAddress, length: u64) -> Self {
        Self { start, length }
    }

    /// The first byte and the key.
    #[inline]
    pub fn start(&self) -> RemoteAddress {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.length
    }

    /// Whether the range is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A range of it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self, OutOfRange> {
        let range = checked_range_u64(range, self.length)?;
        let start = RemoteAddress { address: self.start.address + range.start, ..self.start };
        Ok(Self { start, length: range.end - range.start })
    }

    /// The versioned byte form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let RemoteAddress { address, key } = self.start;
        zerocopy::transmute!(Wire {
            label: LABEL,
            reserved: 0,
            key: key.0.into(),
            address: address.into(),
            length: self.length.into()
        })
    }

    /// Reads the byte form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire: Wire = LABEL.parse("parse_remote_region", bytes)?;
        Self::new(wire.address.get(), wire.length.get(), RemoteKey(wire.key.get()))
    }
}

serde_as_bytes!(RemoteRegion);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_keeps_its_layout() {
        let remote = RemoteRegion::new(0x0102, 0x0304, RemoteKey(0x0506)).unwrap();
        assert_eq!(
            remote.to_bytes(),
            *b"RR\x01\0\0\0\x05\x06\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\x03\x04"
        );
    }

    #[test]
    fn a_range_that_wraps_is_refused() {
        let mut bytes = RemoteRegion::new(0, 2, RemoteKey(0)).unwrap().to_bytes();
        bytes[8..16].fill(0xff);
        assert!(
            RemoteRegion::from_bytes(&bytes)
                .unwrap_err()
                .to_string()
                .contains("end of the address space")
        );
    }
}
