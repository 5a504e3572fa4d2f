use super::open_enum::open_enum;
use rdma_verbs_sys::uverbs::gid_type;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A port's global address. On RoCE it is an IPv6 address, or an IPv4 address mapped into one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID stands for on RoCE.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether every byte is zero, as in an empty table slot.
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.to_ipv6_mapped().octets()),
            IpAddr::V6(address) => Self(address.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

open_enum! {
    /// The wire protocol that a GID speaks. Both ends of a connection need the same.
    #[doc(alias = "ibv_gid_type")]
    GidType(u8) {
        /// InfiniBand. iWARP devices report it too.
        INFINIBAND = gid_type::IB,
        /// RoCE v1, straight on Ethernet.
        ROCE_V1 = gid_type::ROCE_V1,
        /// RoCE v2, on UDP.
        ROCE_V2 = gid_type::ROCE_V2,
    }
}

/// A live slot of a port's GID table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_gid_entry")]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub gid_type: GidType,
    /// The slot. It means nothing to another machine, and changes when addresses do.
    pub index: u32,
    /// The index of the network interface that owns the address.
    pub interface_index: Option<u32>,
}

/// The path to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_ah_attr")]
pub struct AddressVector {
    /// The local port, from 1.
    pub port: u8,
    /// The route by GID. Ethernet ports need it.
    pub route: Option<GlobalRoute>,
    /// The peer's LID, on InfiniBand.
    pub dest_lid: u16,
    /// The service level, up to 15.
    pub service_level: u8,
    /// The low bits of the source LID.
    pub source_path_bits: u8,
    /// A rate limit, as an `ibv_rate` code. 0 is the port's rate.
    pub static_rate: u8,
}

/// The GID part of an [`AddressVector`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_global_route")]
pub struct GlobalRoute {
    /// The peer's GID.
    pub dest_gid: Gid,
    /// The slot of the local GID.
    pub source_gid_index: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The IP traffic class: DSCP and ECN.
    pub traffic_class: u8,
    /// The flow label, 20 bits.
    pub flow_label: u32,
}

impl GlobalRoute {
    /// A route that crosses routers, with no traffic class or flow label.
    pub const fn new(source_gid_index: u8, dest_gid: Gid) -> Self {
        Self { dest_gid, source_gid_index, hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}
