//! Netlink framing, and the nldev numbers in use.

use crate::declare::abi;

abi! {
    /// Starts a message.
    struct MessageHeader = "struct nlmsghdr" {
        nlmsg_len: u32,
        nlmsg_type: u16,
        nlmsg_flags: u16,
        nlmsg_seq: u32,
        nlmsg_pid: u32,
    }

    /// Starts an attribute.
    struct AttributeHeader = "struct nlattr" {
        nla_len: u16,
        nla_type: u16,
    }

    /// Message types that all netlink families share, and the alignment of records.
    constants message: u16 = "NLMSG_" {
        ERROR = 2,
        DONE = 3,
        ALIGNTO = 4,
    }

    /// Flags of a message.
    constants flags: u16 = "NLM_F_" {
        REQUEST = 1,
        ACK = 4,
        DUMP = 0x300,
    }

    /// Users of the RDMA netlink family.
    constants client: u16 = "RDMA_NL_" {
        NLDEV = 5,
    }

    /// Values of [`Device::node_type`](crate::nldev::Device::node_type).
    constants node_type: u8 = "RDMA_NODE_" {
        IB_CA = 1,
        IB_SWITCH = 2,
        IB_ROUTER = 3,
        RNIC = 4,
        USNIC = 5,
        USNIC_UDP = 6,
        UNSPECIFIED = 7,
    }

    /// Requests.
    constants command: u16 = "RDMA_NLDEV_CMD_" {
        GET = 1,
        NEWLINK = 3,
        DELLINK = 4,
        PORT_GET = 5,
        SYS_GET = 6,
        GET_CHARDEV = 15,
        RES_CTX_GET = 22,
    }

    /// Attribute types.
    constants attribute: u16 = "RDMA_NLDEV_ATTR_" {
        DEV_INDEX = 1,
        DEV_NAME = 2,
        PORT_INDEX = 3,
        NODE_GUID = 6,
        DEV_NODE_TYPE = 14,
        RES_PID = 28,
        NDEV_NAME = 51,
        LINK_TYPE = 65,
        CHARDEV_TYPE = 69,
        CHARDEV_NAME = 70,
        CHARDEV_ABI = 71,
        CHARDEV = 72,
        UVERBS_DRIVER_ID = 73,
        RES_CTX = 86,
        RES_CTX_ENTRY = 87,
    }

    /// Attribute types of the settings that all devices share.
    constants setting: u16 = "RDMA_NLDEV_SYS_ATTR_" {
        NETNS_MODE = 66,
    }
}
