//! Shared receive queues.
#![allow(unsafe_code)]

use super::file::{CommandFile, DriverReply};
use super::handle::Handle;
use super::pd::ProtectionDomain;
use crate::contract::{self, Result, SrqRequest};
use rdma_verbs_sys::rxe::MmapInfo;
use rdma_verbs_sys::uverbs::{CreateSrq, DestroySrq, ModifySrq, QuerySrq, srq_attr_mask};

/// The control end of a shared receive queue.
pub(crate) struct SharedRecvQueue {
    pub(super) handle: Handle,
    pieces: u32,
}

impl SharedRecvQueue {
    pub(crate) fn new<Out: DriverReply>(
        pd: &ProtectionDomain,
        request: &SrqRequest,
    ) -> Result<(Self, Out)> {
        let command = CreateSrq {
            user_handle: request.token,
            pd_handle: pd.handle.id,
            max_wr: request.depth,
            max_sge: request.pieces,
            ..Default::default()
        };
        let (reply, driver) = pd.file().call_driver("create_srq", &command)?;
        let handle = Handle::new(pd.file(), reply.srq_handle, |file, srq_handle| {
            file.call("destroy_srq", &DestroySrq { srq_handle, ..Default::default() }).map(drop)
        });
        Ok((Self { handle, pieces: reply.max_sge }, driver))
    }

    pub(crate) fn file(&self) -> &CommandFile {
        &self.handle.file
    }

    /// The piece limit that the kernel replied with.
    pub(crate) fn pieces(&self) -> u32 {
        self.pieces
    }

    /// Has rxe make a ring of another depth. The command has no reply, so it writes to an address.
    pub(crate) fn replace_ring(&self, max_wr: u32) -> Result<MmapInfo> {
        let change = ModifySrq { attr_mask: srq_attr_mask::MAX_WR, max_wr, ..Default::default() };
        let mut place = MmapInfo::default();
        // SAFETY: `place` is that room, and any bytes are valid in it.
        unsafe { self.modify(change, (&raw mut place).expose_provenance() as u64) }?;
        Ok(place)
    }

    /// # Safety
    ///
    /// `reply_at` is 0, or the address of room for what the driver says of a new ring. rxe demands
    /// that word with every change, and siw ignores it.
    unsafe fn modify(&self, change: ModifySrq, reply_at: u64) -> Result<()> {
        let change = ModifySrq { srq_handle: self.handle.id, ..change };
        // SAFETY: the caller vouches for the one address, which the kernel does not keep.
        unsafe { self.file().call_unchecked("modify_srq", &change, &reply_at) }.map(|((), ())| ())
    }
}

impl AsRef<Self> for SharedRecvQueue {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, srq_limit: u32) -> Result<()> {
        let change = ModifySrq { attr_mask: srq_attr_mask::LIMIT, srq_limit, ..Default::default() };
        // SAFETY: there is no address.
        unsafe { self.modify(change, 0) }
    }

    fn limit(&self) -> Result<u32> {
        let request = QuerySrq { srq_handle: self.handle.id, ..Default::default() };
        self.file().call("query_srq", &request).map(|reply| reply.srq_limit)
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        self.handle.destroy()
    }
}
