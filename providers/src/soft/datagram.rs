//! What a datagram carries besides its payload.

use crate::contract::{Gid, GlobalRoute};

/// The bytes at the start of every datagram's receive that belong to its route header.
pub(crate) const HEADER_BYTES: u32 = 40;

/// The key that a datagram carries, given what its request says and its queue pair's own.
pub(crate) fn effective_qkey(requested: u32, own: u32) -> u32 {
    if requested >> 31 == 0 { requested } else { own }
}

pub(crate) fn is_multicast(gid: Gid) -> bool {
    gid.to_ip().is_multicast()
}

/// The InfiniBand route header of a datagram with `length` bytes of payload.
pub(crate) fn route_header(
    source: Gid,
    route: &GlobalRoute,
    length: u32,
    has_imm: bool,
) -> [u8; HEADER_BYTES as usize] {
    const VERSION: u32 = 6;
    const NEXT_HEADER: u8 = 0x1b;
    /// The base and datagram transport headers, and the checksum.
    const FRAMING: u32 = 12 + 8 + 4;
    let flow = VERSION << 28 | u32::from(route.traffic_class) << 20 | route.flow_label;
    let packet = FRAMING + 4 * u32::from(has_imm) + length.next_multiple_of(4);
    let mut header = [0; HEADER_BYTES as usize];
    header[..4].copy_from_slice(&flow.to_be_bytes());
    header[4..6].copy_from_slice(&(packet as u16).to_be_bytes());
    (header[6], header[7]) = (NEXT_HEADER, route.hop_limit);
    header[8..24].copy_from_slice(&source.0);
    header[24..].copy_from_slice(&route.dest_gid.0);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_header_is_laid_out_as_on_the_wire() {
        let route = GlobalRoute {
            traffic_class: 0xab,
            flow_label: 0xcdef1,
            ..GlobalRoute::new(0, Gid([2; 16]))
        };
        let header = route_header(Gid([1; 16]), &route, 5, true);
        assert_eq!(header[..8], [0x6a, 0xbc, 0xde, 0xf1, 0, 36, 0x1b, 64]);
        assert_eq!(header[8..], [[1; 16], [2; 16]].concat());
    }
}
