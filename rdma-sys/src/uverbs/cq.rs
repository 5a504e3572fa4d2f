//! Completion queues, their entries and their channels.

use super::command::{commands, number};
use crate::declare::abi;

abi! {
    /// Makes a completion channel.
    struct CreateCompChannel = "struct ib_uverbs_create_comp_channel" {
        response: u64,
    }

    /// The reply to [`CreateCompChannel`]. The caller owns the new descriptor.
    struct CreateCompChannelResp = "struct ib_uverbs_create_comp_channel_resp" {
        fd: u32,
    }

    /// What a read of a completion channel yields: the queue's `user_handle`.
    struct CompEventDesc = "struct ib_uverbs_comp_event_desc" {
        cq_handle: u64,
    }

    /// Makes a completion queue. `comp_channel` is a descriptor, or -1.
    struct CreateCq = "struct ib_uverbs_create_cq" {
        response: u64,
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }

    /// The reply to [`CreateCq`].
    struct CreateCqResp = "struct ib_uverbs_create_cq_resp" {
        cq_handle: u32,
        cqe: u32,
    }

    /// Changes a completion queue's capacity.
    struct ResizeCq = "struct ib_uverbs_resize_cq" {
        response: u64,
        cq_handle: u32,
        cqe: u32,
    }

    /// The reply to [`ResizeCq`].
    struct ResizeCqResp = "struct ib_uverbs_resize_cq_resp" {
        cqe: u32,
        reserved: u32,
    }

    /// Arms a completion queue for one event.
    struct ReqNotifyCq = "struct ib_uverbs_req_notify_cq" {
        cq_handle: u32,
        solicited_only: u32,
    }

    /// Destroys a completion queue.
    struct DestroyCq = "struct ib_uverbs_destroy_cq" {
        response: u64,
        cq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroyCq`].
    struct DestroyCqResp = "struct ib_uverbs_destroy_cq_resp" {
        comp_events_reported: u32,
        async_events_reported: u32,
    }

    /// A work completion. `ex` is big-endian immediate data, or the invalidated key.
    struct Wc = "struct ib_uverbs_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        ex: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u8,
        reserved: u8,
    }
}

commands! {
    CreateCompChannel => CreateCompChannelResp = number::CREATE_COMP_CHANNEL;
    CreateCq => CreateCqResp = number::CREATE_CQ;
    ResizeCq => ResizeCqResp = number::RESIZE_CQ;
    ReqNotifyCq => () = number::REQ_NOTIFY_CQ;
    DestroyCq => DestroyCqResp = number::DESTROY_CQ;
}
