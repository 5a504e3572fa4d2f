//! Symbols that programs and vendor libraries bind when they load, and that only fail.

use crate::boundary::{unsupported, zero_or_errno};
use std::ffi::c_void;

/// The functions take no parameters, which suits any caller in the C calling conventions of Linux.
macro_rules! failing {
    ($prefix:literal, $type:ty = $result:expr; $($name:ident)*) => {$(
        #[unsafe(export_name = concat!($prefix, stringify!($name)))]
        extern "C" fn $name() -> $type {
            zero_or_errno(|| Err(unsupported(stringify!($name), "this call")));
            $result
        }
    )*};
}

macro_rules! doing_nothing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {}
    )*};
}

failing! { "", *mut c_void = std::ptr::null_mut();
    ibv_import_device ibv_import_dm ibv_import_mr ibv_import_pd ibv_reg_dmabuf_mr
    verbs_open_device _verbs_init_and_alloc_context
}

failing! { "", i32 = libc::EOPNOTSUPP;
    ibv_query_ece ibv_set_ece ibv_resolve_eth_l2_from_gid
    execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_mw ibv_cmd_alloc_pd
    ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah ibv_cmd_create_counters
    ibv_cmd_create_cq ibv_cmd_create_cq_ex ibv_cmd_create_flow ibv_cmd_create_flow_action_esp
    ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table
    ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd
    ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_counters ibv_cmd_destroy_cq
    ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
    ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast
    ibv_cmd_free_dm ibv_cmd_get_context ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp
    ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp
    ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_query_context ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port
    ibv_cmd_query_qp ibv_cmd_query_srq ibv_cmd_read_counters ibv_cmd_reg_dm_mr ibv_cmd_reg_dmabuf_mr
    ibv_cmd_reg_mr ibv_cmd_req_notify_cq ibv_cmd_rereg_mr ibv_cmd_resize_cq
}

// As wide as `ssize_t`, which reads as -1 in an `int` too.
failing! { "rdma_verbs_cm_", isize = -1;
    rdma_get_remote_ece rdma_set_local_ece rdma_join_multicast rdma_join_multicast_ex
    rdma_leave_multicast rdma_notify
    raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap
    riowrite rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto
    rsetsockopt rshutdown rsocket rwrite rwritev
}

failing! { "", i32 = -1; ibv_read_ibdev_sysfs_file }
failing! { "", u32 = 0; __ioctl_final_num_attrs }

// A vendor library registers its driver as it loads. The others need an object that is never made.
doing_nothing! {
    verbs_register_driver_34 verbs_init_cq verbs_set_ops verbs_uninit_context __verbs_log
    ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd
}

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: bool = false;
