//! What `ibv_devinfo` calls each code and each bit, its misspellings included.

use rdma_verbs::{LinkLayer, Transport};

/// The names of an attribute's values.
pub struct Codes {
    names: &'static [(u32, &'static str)],
    otherwise: &'static str,
}

impl Codes {
    /// Such as `PORT_DOWN (1)`.
    pub fn show(&self, code: impl Into<u32>) -> String {
        let code = code.into();
        let named = self.names.iter().find(|(known, _)| *known == code);
        format!("{} ({code})", named.map_or(self.otherwise, |(_, name)| name))
    }
}

pub const ATOMICS: Codes = Codes {
    names: &[(0, "ATOMIC_NONE"), (1, "ATOMIC_HCA"), (2, "ATOMIC_GLOB")],
    otherwise: "invalid atomic capability",
};
pub const STATE: Codes = Codes {
    names: &[(1, "PORT_DOWN"), (2, "PORT_INIT"), (3, "PORT_ARMED"), (4, "PORT_ACTIVE")],
    otherwise: "invalid state",
};
pub const MTU: Codes = Codes {
    names: &[(1, "256"), (2, "512"), (3, "1024"), (4, "2048"), (5, "4096")],
    otherwise: "invalid MTU",
};
pub const VIRTUAL_LANES: Codes = Codes {
    names: &[(1, "1"), (2, "2"), (3, "4"), (4, "8"), (5, "15")],
    otherwise: "invalid value",
};
pub const WIDTH: Codes = Codes {
    names: &[(1, "1X"), (2, "4X"), (4, "8X"), (8, "12X"), (16, "2X")],
    otherwise: "invalid widthX",
};
pub const SPEED: Codes = Codes {
    names: &[
        (1, "2.5 Gbps"),
        (2, "5.0 Gbps"),
        (4, "10.0 Gbps"),
        (8, "10.0 Gbps"),
        (16, "14.0 Gbps"),
        (32, "25.0 Gbps"),
        (64, "50.0 Gbps"),
        (128, "100.0 Gbps"),
    ],
    otherwise: "invalid speed",
};
pub const PHYSICAL_STATE: Codes = Codes {
    names: &[
        (1, "SLEEP"),
        (2, "POLLING"),
        (3, "DISABLED"),
        (4, "PORT_CONFIGURATION TRAINNING"),
        (5, "LINK_UP"),
        (6, "LINK_ERROR_RECOVERY"),
        (7, "PHY TEST"),
    ],
    otherwise: "invalid physical state",
};

/// The names of bits, by position, in the order that they are printed.
pub type Bits = &'static [(u32, &'static str)];

pub const DEVICE_FLAGS: Bits = &[
    (0, "RESIZE_MAX_WR"),
    (1, "BAD_PKEY_CNTR"),
    (2, "BAD_QKEY_CNTR"),
    (3, "RAW_MULTI"),
    (4, "AUTO_PATH_MIG"),
    (5, "CHANGE_PHY_PORT"),
    (6, "UD_AV_PORT_ENFORCE"),
    (7, "CURR_QP_STATE_MOD"),
    (8, "SHUTDOWN_PORT"),
    (9, "INIT_TYPE"),
    (10, "PORT_ACTIVE_EVENT"),
    (11, "SYS_IMAGE_GUID"),
    (12, "RC_RNR_NAK_GEN"),
    (13, "SRQ_RESIZE"),
    (14, "N_NOTIFY_CQ"),
    (17, "MEM_WINDOW"),
    (18, "UD_IP_CSUM"),
    (20, "XRC"),
    (21, "MEM_MGT_EXTENSIONS"),
    (23, "MEM_WINDOW_TYPE_2A"),
    (24, "MEM_WINDOW_TYPE_2B"),
    (25, "RC_IP_CSUM"),
    (26, "RAW_IP_CSUM"),
    (29, "MANAGED_FLOW_STEERING"),
];
pub const EXTENDED_DEVICE_FLAGS: Bits = &[(34, "RAW_SCATTER_FCS"), (36, "PCI_WRITE_END_PADDING")];
pub const ODP: Bits = &[(0, "ODP_SUPPORT"), (1, "ODP_SUPPORT_IMPLICIT")];
pub const ODP_OPERATIONS: Bits = &[
    (0, "SUPPORT_SEND"),
    (1, "SUPPORT_RECV"),
    (2, "SUPPORT_WRITE"),
    (3, "SUPPORT_READ"),
    (4, "SUPPORT_ATOMIC"),
    (5, "SUPPORT_SRQ"),
];
pub const RAW_PACKET: Bits = &[
    (0, "C-VLAN stripping offload"),
    (1, "Scatter FCS offload"),
    (2, "IP csum offload"),
    (3, "Delay drop"),
];
pub const QP_TYPES: Bits = &[(8, "SUPPORT_RAW_PACKET"), (4, "SUPPORT_UD")];
pub const TAG_MATCHING: Bits = &[(0, "IBV_TM_CAP_RC")];

pub fn guid(guid: u64) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":")
}

pub fn transport(transport: Transport) -> &'static str {
    match transport {
        Transport::INFINIBAND => "InfiniBand",
        Transport::IWARP => "iWARP",
        Transport::USNIC => "usNIC",
        Transport::USNIC_UDP => "usNIC UDP",
        Transport::UNSPECIFIED => "unspecified",
        _ => "invalid transport",
    }
}

pub fn link_layer(layer: LinkLayer) -> &'static str {
    match layer {
        LinkLayer::UNSPECIFIED => "Unspecified",
        LinkLayer::INFINIBAND => "InfiniBand",
        LinkLayer::ETHERNET => "Ethernet",
        _ => "Unknown",
    }
}
