//! Shared receive queues.

use super::command::{commands, number};
use crate::declare::abi;

abi! {
    /// Makes a shared receive queue.
    struct CreateSrq = "struct ib_uverbs_create_srq" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    /// The reply to [`CreateSrq`].
    struct CreateSrqResp = "struct ib_uverbs_create_srq_resp" {
        srq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srqn: u32,
    }

    /// Sets the attributes that `attr_mask` names.
    struct ModifySrq = "struct ib_uverbs_modify_srq" {
        srq_handle: u32,
        attr_mask: u32,
        max_wr: u32,
        srq_limit: u32,
    }

    /// Asks for a shared receive queue's attributes.
    struct QuerySrq = "struct ib_uverbs_query_srq" {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`QuerySrq`].
    struct QuerySrqResp = "struct ib_uverbs_query_srq_resp" {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    /// Destroys a shared receive queue.
    struct DestroySrq = "struct ib_uverbs_destroy_srq" {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroySrq`].
    struct DestroySrqResp = "struct ib_uverbs_destroy_srq_resp" {
        events_reported: u32,
    }
}

commands! {
    CreateSrq => CreateSrqResp = number::CREATE_SRQ;
    ModifySrq => () = number::MODIFY_SRQ;
    QuerySrq => QuerySrqResp = number::QUERY_SRQ;
    DestroySrq => DestroySrqResp = number::DESTROY_SRQ;
}
