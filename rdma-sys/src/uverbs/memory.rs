//! Protection domains, memory regions and memory windows.

use super::command::{Command, commands, number, sealed};
use crate::declare::abi;

abi! {
    /// Makes a protection domain.
    struct AllocPd = "struct ib_uverbs_alloc_pd" {
        response: u64,
    }

    /// The reply to [`AllocPd`].
    struct AllocPdResp = "struct ib_uverbs_alloc_pd_resp" {
        pd_handle: u32,
    }

    /// Destroys a protection domain.
    struct DeallocPd = "struct ib_uverbs_dealloc_pd" {
        pd_handle: u32,
    }

    /// Pins memory for the device. It is not [`Contained`](super::Contained).
    struct RegMr = "struct ib_uverbs_reg_mr" {
        response: u64,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`RegMr`].
    struct RegMrResp = "struct ib_uverbs_reg_mr_resp" {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    /// Changes what `flags` names of a memory region. It is not [`Contained`](super::Contained).
    struct ReregMr = "struct ib_uverbs_rereg_mr" {
        response: u64,
        mr_handle: u32,
        flags: u32,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`ReregMr`].
    struct ReregMrResp = "struct ib_uverbs_rereg_mr_resp" {
        lkey: u32,
        rkey: u32,
    }

    /// Destroys a memory region.
    struct DeregMr = "struct ib_uverbs_dereg_mr" {
        mr_handle: u32,
    }

    /// Makes a memory window of type 1 or 2.
    struct AllocMw = "struct ib_uverbs_alloc_mw" {
        response: u64,
        pd_handle: u32,
        mw_type: u8,
        reserved: [u8; 3],
    }

    /// The reply to [`AllocMw`].
    struct AllocMwResp = "struct ib_uverbs_alloc_mw_resp" {
        mw_handle: u32,
        rkey: u32,
    }

    /// Destroys a memory window.
    struct DeallocMw = "struct ib_uverbs_dealloc_mw" {
        mw_handle: u32,
    }
}

commands! {
    AllocPd => AllocPdResp = number::ALLOC_PD;
    DeallocPd => () = number::DEALLOC_PD;
    DeregMr => () = number::DEREG_MR;
    AllocMw => AllocMwResp = number::ALLOC_MW;
    DeallocMw => () = number::DEALLOC_MW;
}

impl sealed::Sealed for RegMr {}

/// Safe code cannot send it:
///
/// ```compile_fail,E0277
/// # use rdma_verbs_sys::uverbs::{Encoding, RegMr};
/// # use std::os::fd::AsFd;
/// Encoding::Write.call::<_, ()>(std::io::stdout().as_fd(), &RegMr::default());
/// ```
impl Command for RegMr {
    const NUMBER: u32 = number::REG_MR;
    type Reply = RegMrResp;
}

impl sealed::Sealed for ReregMr {}

impl Command for ReregMr {
    const NUMBER: u32 = number::REREG_MR;
    type Reply = ReregMrResp;
}
