use super::open_enum::open_enum;
use super::{
    CqModerationCaps, Features, OdpCaps, PacketPacingCaps, RssCaps, TagMatchingCaps, TsoCaps,
};
use rdma_verbs_sys::uverbs::{atomic_cap, link_layer, mtu, node_type, port_state, transport};
use std::fmt;

/// The code that drives a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// The kernel's soft-RoCE.
    Rxe,
    /// The kernel's soft-iWARP.
    Siw,
    /// Shared memory between one user's processes on one machine.
    Shm,
    /// RoCEv2 on a UDP socket of this process.
    Roce,
    /// The machine's libibverbs, loaded at run time.
    System,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
            Self::Shm => "shm",
            Self::Roce => "roce",
            Self::System => "system",
        })
    }
}

/// What is known of a device without opening it.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name, such as `rxe0`.
    pub name: String,
    /// The node GUID, in host order.
    pub guid: u64,
    /// The transport family.
    pub transport: Transport,
    /// What it is in its network.
    pub node_type: NodeType,
    /// The kernel's number for it, where netlink gave one.
    pub kernel_index: Option<u32>,
    /// `None` for a device that no provider drives.
    pub provider: Option<Provider>,
}

/// A function on the PCI bus.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciLocation {
    /// Such as `0000:3b:00.0`.
    pub address: String,
    /// The nearest memory, on a machine that tells.
    pub numa_node: Option<u32>,
}

open_enum! {
    /// What a device is in its network.
    #[doc(alias = "ibv_node_type")]
    NodeType(u8) {
        /// An InfiniBand or RoCE adapter.
        CHANNEL_ADAPTER = node_type::CA,
        /// An InfiniBand switch.
        SWITCH = node_type::SWITCH,
        /// An InfiniBand router.
        ROUTER = node_type::ROUTER,
        /// An iWARP adapter.
        RNIC = node_type::RNIC,
        /// Cisco usNIC.
        USNIC = node_type::USNIC,
        /// Cisco usNIC on UDP.
        USNIC_UDP = node_type::USNIC_UDP,
        /// A kind of the vendor's own, such as EFA.
        UNSPECIFIED = node_type::UNSPECIFIED,
    }
}

/// How to open a device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// Forces one way of sending commands to the kernel. By default they go by `ioctl`, and by
    /// `write` where that is not available.
    pub command_path: Option<CommandPath>,
    /// Drives a kernel device through the machine's libibverbs even if it has a provider of its own,
    /// as `RDMA_VERBS_PROVIDER=system` does.
    pub force_system: bool,
}

/// One of the kernel's two ways of taking a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandPath {
    /// The uverbs `ioctl`.
    Ioctl,
    /// `write` on the device node.
    Write,
}

open_enum! {
    /// A device's transport family.
    #[doc(alias = "ibv_transport_type")]
    Transport(i8) {
        /// Not one of the others.
        UNKNOWN = transport::UNKNOWN,
        /// InfiniBand or RoCE.
        INFINIBAND = transport::IB,
        /// iWARP.
        IWARP = transport::IWARP,
        /// Cisco usNIC.
        USNIC = transport::USNIC,
        /// Cisco usNIC on UDP.
        USNIC_UDP = transport::USNIC_UDP,
        /// A transport of the vendor's own, such as EFA.
        UNSPECIFIED = transport::UNSPECIFIED,
    }
}

/// What a device can do, beyond what its [`DeviceAttributes`] tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The optional operations that it has.
    pub features: Features,
    /// The most inline bytes that a queue pair can ask for.
    pub max_inline_data: u32,
    /// The number of completion vectors.
    pub completion_vectors: u32,
}

open_enum! {
    /// Against whom a device's atomics are atomic.
    #[doc(alias = "ibv_atomic_cap")]
    AtomicSupport(u32) {
        /// It has none.
        NONE = atomic_cap::NONE,
        /// Against this device's own atomics.
        DEVICE = atomic_cap::HCA,
        /// Against other devices and the CPU too.
        GLOBAL = atomic_cap::GLOB,
    }
}

/// A device's identity and limits. The fields keep the names that libibverbs gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_device_attr")]
pub struct DeviceAttributes {
    /// The firmware version. It may be empty.
    pub fw_ver: String,
    /// The vendor's board name.
    pub board_id: Option<String>,
    /// The node GUID, in host order.
    pub node_guid: u64,
    /// The system image GUID, in host order.
    pub sys_image_guid: u64,
    /// The vendor's IEEE number.
    pub vendor_id: u32,
    /// The vendor's part number.
    pub vendor_part_id: u32,
    /// The hardware version.
    pub hw_ver: u32,
    /// The number of ports.
    pub phys_port_cnt: u8,
    /// The `IBV_DEVICE_*` bits, the extended ones included.
    pub device_cap_flags: u64,
    /// The longest registration, in bytes.
    pub max_mr_size: u64,
    /// The supported page sizes, one bit each.
    pub page_size_cap: u64,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The deepest send or receive queue.
    pub max_qp_wr: u32,
    /// The most pieces in a request.
    pub max_sge: u32,
    /// The most pieces in a read.
    pub max_sge_rd: u32,
    /// The most completion queues.
    pub max_cq: u32,
    /// The most entries in a completion queue.
    pub max_cqe: u32,
    /// The most registrations.
    pub max_mr: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most reads and atomics that a queue pair serves at once.
    pub max_qp_rd_atom: u32,
    /// The most reads and atomics that the device serves at once.
    pub max_res_rd_atom: u32,
    /// The most reads and atomics that a queue pair has outstanding.
    pub max_qp_init_rd_atom: u32,
    /// Whether it has atomics.
    pub atomic_cap: AtomicSupport,
    /// The most memory windows.
    pub max_mw: u32,
    /// The most multicast groups.
    pub max_mcast_grp: u32,
    /// The most queue pairs in a multicast group.
    pub max_mcast_qp_attach: u32,
    /// The most multicast attachments in all.
    pub max_total_mcast_qp_attach: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most shared receive queues.
    pub max_srq: u32,
    /// The deepest shared receive queue.
    pub max_srq_wr: u32,
    /// The most pieces in a shared receive.
    pub max_srq_sge: u32,
    /// The most partitions.
    pub max_pkeys: u16,
    /// The delay before an acknowledgement, as the exponent in 4.096 µs × 2ⁿ.
    pub local_ca_ack_delay: u8,
    /// The most end-to-end contexts, which reliable datagrams use.
    pub max_ee: u32,
    /// The most reads and atomics that such a context serves at once.
    pub max_ee_rd_atom: u32,
    /// The most reads and atomics that such a context has outstanding.
    pub max_ee_init_rd_atom: u32,
    /// The most reliable datagram domains.
    pub max_rdd: u32,
    /// The most raw IPv6 queue pairs.
    pub max_raw_ipv6_qp: u32,
    /// The most raw Ethertype queue pairs.
    pub max_raw_ethy_qp: u32,
    /// The most fast memory regions.
    pub max_fmr: u32,
    /// How often one of those can be mapped anew.
    pub max_map_per_fmr: u32,
    /// The valid bits of a completion's timestamp; 0 without timestamps.
    pub completion_timestamp_mask: u64,
    /// The rate of the timestamps' clock, in kHz; 0 if it is unknown.
    pub hca_core_clock: u64,
    /// The `IBV_RAW_PACKET_CAP_*` bits.
    pub raw_packet_caps: u32,
    /// The most receive work queues.
    pub max_wq_type_rq: u32,
    /// The device's own memory that programs can use, in bytes.
    pub max_dm_size: u64,
    /// On-demand paging.
    pub odp_caps: OdpCaps,
    /// TCP segmentation offload.
    pub tso_caps: TsoCaps,
    /// Receive-side scaling.
    pub rss_caps: RssCaps,
    /// Rate limits.
    pub packet_pacing_caps: PacketPacingCaps,
    /// Tag matching.
    pub tm_caps: TagMatchingCaps,
    /// Completion moderation.
    pub cq_mod_caps: CqModerationCaps,
}

open_enum! {
    /// A port's logical state.
    #[doc(alias = "ibv_port_state")]
    PortState(u8) {
        /// The link is down.
        DOWN = port_state::DOWN,
        /// The link is up and waits for a subnet manager.
        INIT = port_state::INIT,
        /// Configured, but not yet carrying data.
        ARMED = port_state::ARMED,
        /// Carrying data.
        ACTIVE = port_state::ACTIVE,
        /// Active, and recovering from a link error.
        ACTIVE_DEFER = port_state::ACTIVE_DEFER,
    }
}

open_enum! {
    /// What a port is cabled to.
    LinkLayer(u8) {
        /// Not reported.
        UNSPECIFIED = link_layer::UNSPECIFIED,
        /// InfiniBand.
        INFINIBAND = link_layer::INFINIBAND,
        /// Ethernet: RoCE or iWARP.
        ETHERNET = link_layer::ETHERNET,
    }
}

open_enum! {
    /// The largest payload of one packet.
    #[doc(alias = "ibv_mtu")]
    Mtu(u8) {
        /// 256 bytes.
        BYTES_256 = mtu::MTU_256,
        /// 512 bytes.
        BYTES_512 = mtu::MTU_512,
        /// 1024 bytes.
        BYTES_1024 = mtu::MTU_1024,
        /// 2048 bytes.
        BYTES_2048 = mtu::MTU_2048,
        /// 4096 bytes.
        BYTES_4096 = mtu::MTU_4096,
    }
}

impl Mtu {
    /// The MTU of exactly this many bytes, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (Self::BYTES_256.0..=Self::BYTES_4096.0).map(Self).find(|mtu| mtu.bytes() == Some(bytes))
    }

    /// The size in bytes, or `None` for an unknown code.
    pub fn bytes(self) -> Option<u32> {
        self.name().map(|_| 128 << self.0)
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes() {
            Some(bytes) => fmt::Display::fmt(&bytes, f),
            None => write!(f, "unknown (code {})", self.0),
        }
    }
}

/// A port's state and limits. The fields keep the names that libibverbs gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct PortAttributes {
    /// The logical state.
    pub state: PortState,
    /// The largest MTU that the port supports.
    pub max_mtu: Mtu,
    /// The MTU that fits the link now.
    pub active_mtu: Mtu,
    /// What the port is cabled to.
    pub link_layer: LinkLayer,
    /// The longest message, in bytes.
    pub max_msg_sz: u32,
    /// The number of GID slots, live or not.
    pub gid_tbl_len: u32,
    /// The number of P_Key slots.
    pub pkey_tbl_len: u16,
    /// The base LID.
    pub lid: u16,
    /// How many low bits of the LID select a path.
    pub lmc: u8,
    /// The subnet manager's LID.
    pub sm_lid: u16,
    /// The subnet manager's service level.
    pub sm_sl: u8,
    /// The `IBV_PORT_*` capability bits.
    pub port_cap_flags: u32,
    /// The second set of capability bits.
    pub port_cap_flags2: u16,
    /// Packets dropped for their P_Key.
    pub bad_pkey_cntr: u32,
    /// Packets dropped for their Q_Key.
    pub qkey_viol_cntr: u32,
    /// The code of the number of virtual lanes.
    pub max_vl_num: u8,
    /// The code of the subnet's propagation delay.
    pub subnet_timeout: u8,
    /// How the subnet manager initialised the port.
    pub init_type_reply: u8,
    /// The code of the link's width.
    pub active_width: u8,
    /// The code of a lane's speed.
    pub active_speed: u8,
    /// The code of the physical state.
    pub phys_state: u8,
    /// Whether every path needs a GID route, though the link is InfiniBand.
    pub grh_required: bool,
}
