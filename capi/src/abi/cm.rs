//! Connection management, and the kernel's forms of its answers.

use super::{Gid, Opaque};
use crate::cm;
use crate::object::Handle;
use crate::verbs::{self, ContextHandle};
use libc::{sockaddr, sockaddr_storage};

rdma_verbs_sys::c_declarations! {
    constants {
        RDMA_PS_TCP = 0x106, RDMA_PS_UDP = 0x111, RDMA_MAX_RESP_RES = 0xff,
        RAI_PASSIVE = 1, RAI_NUMERICHOST = 2,
        RDMA_OPTION_ID = 0, RDMA_OPTION_ID_TOS = 0, RDMA_OPTION_ID_REUSEADDR = 1,
        RDMA_OPTION_ID_AFONLY = 2, RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    }

    EventChannel = "struct rdma_event_channel" {
        fd: i32,
    }

    IbAddr = "struct rdma_ib_addr" {
        sgid: Gid, dgid: Gid, pkey: u16,
    }

    Route = "struct rdma_route" {
        src as "addr.src_storage": sockaddr_storage, dst as "addr.dst_storage": sockaddr_storage,
        ibaddr as "addr.addr.ibaddr": IbAddr, path_rec: Opaque, num_paths: i32,
    }

    Id = "struct rdma_cm_id" {
        verbs: Option<ContextHandle>, channel: Option<Handle<cm::Channel>>, context: Opaque,
        qp: Option<Handle<verbs::Qp>>, route: Route, ps: u32, port_num: u8, event: *mut cm::Event,
        send_cq_channel: Option<Handle<verbs::Channel>>, send_cq: Option<Handle<verbs::Cq>>,
        recv_cq_channel: Option<Handle<verbs::Channel>>, recv_cq: Option<Handle<verbs::Cq>>,
        srq: Option<Handle<verbs::Srq>>, pd: Option<Handle<verbs::Pd>>, qp_type: u32,
    }

    ConnParam = "struct rdma_conn_param" {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32,
    }

    CmEvent = "struct rdma_cm_event" {
        id: Option<Handle<cm::Id>>, listen_id: Option<Handle<cm::Id>>, event: u32, status: i32,
        param: EventParam,
    }

    AddrInfo = "struct rdma_addrinfo" {
        ai_flags: u32, ai_family: i32, ai_qp_type: u32, ai_port_space: u32, ai_src_len: u32,
        ai_dst_len: u32, ai_src_addr: *mut sockaddr, ai_dst_addr: *mut sockaddr,
        ai_src_canonname: Opaque, ai_dst_canonname: Opaque, ai_route_len: usize, ai_route: Opaque,
        ai_connect_len: usize, ai_connect: Opaque, ai_next: *mut AddrInfo,
    }

    PathRecord = "struct ibv_sa_path_rec" {
        dgid: Gid, sgid: Gid, dlid: u16, slid: u16, raw_traffic: u32, flow_label: u32,
        hop_limit: u8, traffic_class: u8, reversible: u32, numb_path: u8, pkey: u16, sl: u8,
        mtu_selector: u8, mtu: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8,
    }

    KernelPathRecord = "struct ib_user_path_rec" {
        dgid: [u8; 16], sgid: [u8; 16], dlid: u16, slid: u16, raw_traffic: u32, flow_label: u32,
        reversible: u32, mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8, numb_path: u8,
        sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8,
    }
}

/// The union in an event. Its larger member, for datagrams, is never used.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EventParam {
    pub conn: ConnParam,
    _rest_of_ud: [u64; 4],
}
