//! Contexts, device attributes and asynchronous events.

use super::command::{commands, number};
use crate::declare::abi;

abi! {
    /// Makes the context of a freshly opened command descriptor.
    struct GetContext = "struct ib_uverbs_get_context" {
        response: u64,
    }

    /// The reply to [`GetContext`]. The caller owns the new descriptor.
    struct GetContextResp = "struct ib_uverbs_get_context_resp" {
        async_fd: u32,
        num_comp_vectors: u32,
    }

    /// Asks for a device's attributes.
    struct ExQueryDevice = "struct ib_uverbs_ex_query_device" {
        comp_mask: u32,
        reserved: u32,
    }

    /// The attributes that every device has.
    struct QueryDeviceResp = "struct ib_uverbs_query_device_resp" {
        fw_ver: u64,
        /// Big-endian.
        node_guid: u64,
        /// Big-endian.
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        reserved: [u8; 4],
    }

    /// On-demand paging support.
    struct OdpCaps = "struct ib_uverbs_odp_caps" {
        general_caps: u64,
        per_transport_caps: OdpTransportCaps,
        reserved: u32,
    }

    /// On-demand paging support by transport.
    struct OdpTransportCaps = "__typeof__(((struct ib_uverbs_odp_caps *)0)->per_transport_caps)" {
        rc_odp_caps: u32,
        uc_odp_caps: u32,
        ud_odp_caps: u32,
    }

    /// Receive-side scaling limits.
    struct RssCaps = "struct ib_uverbs_rss_caps" {
        supported_qpts: u32,
        max_rwq_indirection_tables: u32,
        max_rwq_indirection_table_size: u32,
        reserved: u32,
    }

    /// Tag matching limits.
    struct TmCaps = "struct ib_uverbs_tm_caps" {
        max_rndv_hdr_size: u32,
        max_num_tags: u32,
        flags: u32,
        max_ops: u32,
        max_sge: u32,
        reserved: u32,
    }

    /// Completion moderation limits.
    struct CqModerationCaps = "struct ib_uverbs_cq_moderation_caps" {
        max_cq_moderation_count: u16,
        max_cq_moderation_period: u16,
        reserved: u32,
    }

    /// The reply to [`ExQueryDevice`].
    struct ExQueryDeviceResp = "struct ib_uverbs_ex_query_device_resp" {
        base: QueryDeviceResp,
        comp_mask: u32,
        response_length: u32,
        odp_caps: OdpCaps,
        timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        rss_caps: RssCaps,
        max_wq_type_rq: u32,
        raw_packet_caps: u32,
        tm_caps: TmCaps,
        cq_moderation_caps: CqModerationCaps,
        max_dm_size: u64,
        xrc_odp_caps: u32,
        reserved: u32,
    }

    /// What a read of a context's event descriptor yields.
    struct AsyncEventDesc = "struct ib_uverbs_async_event_desc" {
        element: u64,
        event_type: u32,
        reserved: u32,
    }

    /// Bits of `device_cap_flags`.
    constants device_cap: u64 = "IB_UVERBS_DEVICE_" {
        SRQ_RESIZE = 1 << 13,
        MEM_MGT_EXTENSIONS = 1 << 21,
        MEM_WINDOW_TYPE_2B = 1 << 24,
    }

    /// Kernel drivers.
    constants driver_id: u32 = "RDMA_DRIVER_" {
        UNKNOWN = 0,
        RXE = 14,
        SIW = 18,
    }
}

commands! {
    GetContext => GetContextResp = number::GET_CONTEXT;
    ExQueryDevice => ExQueryDeviceResp = number::QUERY_DEVICE | number::FLAG_EXTENDED;
}
