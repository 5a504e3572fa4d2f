//! The layouts and constants of `rdma_user_cm.h`.
//!
//! Long arrays are nested, as only those of up to 32 items have a default.

use crate::declare::abi;

abi! {
    /// Command numbers.
    constants number: u32 = "RDMA_USER_CM_CMD_" {
        CREATE_ID = 0,
        DESTROY_ID = 1,
        BIND_IP = 2,
        RESOLVE_IP = 3,
        RESOLVE_ROUTE = 4,
        QUERY_ROUTE = 5,
        CONNECT = 6,
        LISTEN = 7,
        ACCEPT = 8,
        REJECT = 9,
        DISCONNECT = 10,
        INIT_QP_ATTR = 11,
        GET_EVENT = 12,
        SET_OPTION = 14,
        MIGRATE_ID = 18,
    }

    /// Port spaces.
    constants port_space: u16 = "RDMA_PS_" {
        TCP = 0x0106,
    }

    /// The level of an id's options, and their names.
    constants option: u32 = "RDMA_OPTION_" {
        ID = 0,
        ID_TOS = 0,
        ID_REUSEADDR = 1,
        ID_AFONLY = 2,
        ID_ACK_TIMEOUT = 3,
    }

    /// A socket address of either family. An IPv4 address lies where the flow label would.
    struct SockAddr = "struct sockaddr_in6" {
        sin6_family: u16,
        sin6_port: [u8; 2],
        sin6_flowinfo: [u8; 4],
        sin6_addr: [u8; 16],
        sin6_scope_id: u32,
    }

    /// Makes an id, whose events carry `uid`.
    struct CreateId = "struct rdma_ucm_create_id" {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }

    /// Destroys an id, and discards its unread events.
    struct DestroyId = "struct rdma_ucm_destroy_id" {
        response: u64,
        id: u32,
        reserved: u32,
    }

    /// Gives an id its local address.
    struct BindIp = "struct rdma_ucm_bind_ip" {
        response: u64,
        addr: SockAddr,
        id: u32,
    }

    /// Starts to find the device that reaches an address.
    struct ResolveIp = "struct rdma_ucm_resolve_ip" {
        src_addr: SockAddr,
        dst_addr: SockAddr,
        id: u32,
        timeout_ms: u32,
    }

    /// Starts to find the path.
    struct ResolveRoute = "struct rdma_ucm_resolve_route" {
        id: u32,
        timeout_ms: u32,
    }

    /// Asks for an id's addresses and device.
    struct QueryRoute = "struct rdma_ucm_query" {
        response: u64,
        id: u32,
        option: u32,
    }

    /// The reply to [`QueryRoute`]. The GUID is big-endian, and zero without a device.
    struct QueryRouteResp = "struct rdma_ucm_query_route_resp" {
        node_guid: u64,
        ib_route: [[u32; 16]; 2],
        src_addr: SockAddr,
        dst_addr: SockAddr,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }

    /// What one end tells the other.
    struct ConnParam = "struct rdma_ucm_conn_param" {
        qp_num: u32,
        qkey: u32,
        private_data: [[u8; 32]; 8],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    /// Sends a request.
    struct Connect = "struct rdma_ucm_connect" {
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: [u32; 2],
    }

    /// Starts to take requests.
    struct Listen = "struct rdma_ucm_listen" {
        id: u32,
        backlog: u32,
    }

    /// Accepts a request or, without valid parameters, confirms a response.
    struct Accept = "struct rdma_ucm_accept" {
        uid: u64,
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: [u32; 2],
    }

    /// Refuses a request.
    struct Reject = "struct rdma_ucm_reject" {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [[u8; 32]; 8],
    }

    /// Ends a connection, or answers the peer's end of it.
    struct Disconnect = "struct rdma_ucm_disconnect" {
        id: u32,
    }

    /// Asks for the attributes that take a queue pair to a state.
    struct InitQpAttr = "struct rdma_ucm_init_qp_attr" {
        response: u64,
        id: u32,
        qp_state: u32,
    }

    /// The GID part of [`PathAttr`].
    struct RouteAttr = "struct ib_uverbs_global_route" {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }

    /// The path in [`QpAttr`].
    struct PathAttr = "struct ib_uverbs_ah_attr" {
        grh: RouteAttr,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    /// The reply to [`InitQpAttr`].
    struct QpAttr = "struct ib_uverbs_qp_attr" {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: PathAttr,
        alt_ah_attr: PathAttr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }

    /// Takes the oldest event.
    struct GetEvent = "struct rdma_ucm_get_event" {
        response: u64,
    }

    /// The reply to [`GetEvent`]. A request has the listener's `uid` and a new `id`.
    struct EventResp = "struct rdma_ucm_event_resp" {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: [[u32; 19]; 4],
        reserved: u32,
        ece: [u32; 2],
    }

    /// Sets an option.
    struct SetOption = "struct rdma_ucm_set_option" {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }

    /// Takes an id and its unread events over from the file `fd`.
    struct MigrateId = "struct rdma_ucm_migrate_id" {
        response: u64,
        id: u32,
        fd: u32,
    }
}
