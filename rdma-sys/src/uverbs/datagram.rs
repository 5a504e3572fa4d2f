//! Address handles and multicast groups.

use super::command::{commands, number};
use crate::declare::abi;

abi! {
    /// The GID part of a path.
    struct GlobalRoute = "struct ib_uverbs_global_route" {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }

    /// The path to the receivers of datagrams.
    struct AhAttr = "struct ib_uverbs_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    /// Makes an address handle.
    struct CreateAh = "struct ib_uverbs_create_ah" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        reserved: u32,
        attr: AhAttr,
    }

    /// The reply to [`CreateAh`].
    struct CreateAhResp = "struct ib_uverbs_create_ah_resp" {
        ah_handle: u32,
    }

    /// Destroys an address handle.
    struct DestroyAh = "struct ib_uverbs_destroy_ah" {
        ah_handle: u32,
    }

    /// Puts a queue pair in a multicast group.
    struct AttachMcast = "struct ib_uverbs_attach_mcast" {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }

    /// Takes a queue pair out of a multicast group.
    struct DetachMcast = "struct ib_uverbs_detach_mcast" {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }
}

commands! {
    CreateAh => CreateAhResp = number::CREATE_AH;
    DestroyAh => () = number::DESTROY_AH;
    AttachMcast => () = number::ATTACH_MCAST;
    DetachMcast => () = number::DETACH_MCAST;
}
