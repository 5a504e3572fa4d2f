//! Devices, contexts and their attributes.

use super::{Gid, Opaque};
use libc::pthread_mutex_t;

crate::c_declarations! {
    constants {
        IBV_FORK_UNNEEDED = 2, IBV_QPF_GRH_REQUIRED = 1, IBV_ODP_SUPPORT = 1,
    }

    Device = "struct ibv_device" {
        _ops: [Opaque; 2], node_type: i32, transport_type: i32, name: [u8; 64], dev_name: [u8; 64],
        dev_path: [u8; 256], ibdev_path: [u8; 256],
    }

    Ops = "struct ibv_context_ops" {
        _compat_query_device: Opaque, _compat_query_port: Opaque, _compat_alloc_pd: Opaque,
        _compat_dealloc_pd: Opaque, _compat_reg_mr: Opaque, _compat_rereg_mr: Opaque,
        _compat_dereg_mr: Opaque, alloc_mw: Opaque, bind_mw: Opaque, dealloc_mw: Opaque,
        _compat_create_cq: Opaque, poll_cq: Opaque, req_notify_cq: Opaque, _compat_cq_event: Opaque,
        _compat_resize_cq: Opaque, _compat_destroy_cq: Opaque, _compat_create_srq: Opaque,
        _compat_modify_srq: Opaque, _compat_query_srq: Opaque, _compat_destroy_srq: Opaque,
        post_srq_recv: Opaque, _compat_create_qp: Opaque, _compat_query_qp: Opaque,
        _compat_modify_qp: Opaque, _compat_destroy_qp: Opaque, post_send: Opaque, post_recv: Opaque,
        _compat_create_ah: Opaque, _compat_destroy_ah: Opaque, _compat_attach_mcast: Opaque,
        _compat_detach_mcast: Opaque, _compat_async_event: Opaque,
    }

    Context<P> = "struct ibv_context" {
        device: P::Device, ops: Ops, cmd_fd: i32, async_fd: i32, num_comp_vectors: i32,
        mutex: pthread_mutex_t, abi_compat: usize,
    }

    ExtendedContext<P> = "struct verbs_context" {
        query_port: Opaque, advise_mr: Opaque, alloc_null_mr: Opaque, read_counters: Opaque,
        attach_counters_point_flow: Opaque, create_counters: Opaque, destroy_counters: Opaque,
        reg_dm_mr: Opaque, alloc_dm: Opaque, free_dm: Opaque, modify_flow_action_esp: Opaque,
        destroy_flow_action: Opaque, create_flow_action_esp: Opaque, modify_qp_rate_limit: Opaque,
        alloc_parent_domain: Opaque, dealloc_td: Opaque, alloc_td: Opaque, modify_cq: Opaque,
        post_srq_ops: Opaque, destroy_rwq_ind_table: Opaque, create_rwq_ind_table: Opaque,
        destroy_wq: Opaque, modify_wq: Opaque, create_wq: Opaque, query_rt_values: Opaque,
        create_cq_ex: Opaque, private as "priv": Opaque, query_device_ex: Opaque,
        ibv_destroy_flow: Opaque, placeholder2 as "ABI_placeholder2": Opaque,
        ibv_create_flow: Opaque, placeholder1 as "ABI_placeholder1": Opaque, open_qp: Opaque,
        create_qp_ex: Opaque, get_srq_num: Opaque, create_srq_ex: Opaque, open_xrcd: Opaque,
        close_xrcd: Opaque, placeholder3 as "_ABI_placeholder3": u64, sz: usize, context: Context<P>,
    }

    DeviceAttr = "struct ibv_device_attr" {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32,
        max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }

    OdpCaps = "struct ibv_odp_caps" {
        general_caps: u64, rc_odp_caps as "per_transport_caps.rc_odp_caps": u32,
        uc_odp_caps as "per_transport_caps.uc_odp_caps": u32,
        ud_odp_caps as "per_transport_caps.ud_odp_caps": u32,
    }

    TsoCaps = "struct ibv_tso_caps" {
        max_tso: u32, supported_qpts: u32,
    }

    RssCaps = "struct ibv_rss_caps" {
        supported_qpts: u32, max_rwq_indirection_tables: u32, max_rwq_indirection_table_size: u32,
        rx_hash_fields_mask: u64, rx_hash_function: u8,
    }

    PacingCaps = "struct ibv_packet_pacing_caps" {
        qp_rate_limit_min: u32, qp_rate_limit_max: u32, supported_qpts: u32,
    }

    TmCaps = "struct ibv_tm_caps" {
        max_rndv_hdr_size: u32, max_num_tags: u32, flags: u32, max_ops: u32, max_sge: u32,
    }

    ModerationCaps = "struct ibv_cq_moderation_caps" {
        max_cq_count: u16, max_cq_period: u16,
    }

    DeviceAttrEx = "struct ibv_device_attr_ex" {
        orig_attr: DeviceAttr, comp_mask: u32, odp_caps: OdpCaps, completion_timestamp_mask: u64,
        hca_core_clock: u64, device_cap_flags_ex: u64, tso_caps: TsoCaps, rss_caps: RssCaps,
        max_wq_type_rq: u32, packet_pacing_caps: PacingCaps, raw_packet_caps: u32, tm_caps: TmCaps,
        cq_mod_caps: ModerationCaps, max_dm_size: u64, pci_atomic_caps: [u16; 3],
        xrc_odp_caps: u32, phys_port_cnt_ex: u32,
    }

    PortAttr = "struct ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        port_cap_flags2: u16,
    }

    GidEntry = "struct ibv_gid_entry" {
        gid: Gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }

    AsyncEvent = "struct ibv_async_event" {
        element: Opaque, event_type: u32,
    }
}
