//! Posting receives, shared or not.

use super::list::{self, List, Post};
use super::object::{Session, function};
use super::{Driver, siw};
use crate::contract::{QueueLimits, RecvRing, Result, Sge};
use rdma_verbs_sys::libibverbs as abi;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

pub(super) type PostRecv = Post<c_void, abi::RecvWr>;

/// A receive queue of libibverbs.
pub struct RecvQueue {
    list: List<c_void, abi::RecvWr>,
    is_shared: bool,
    strands_work: bool,
    session: Arc<Session>,
}

impl RecvQueue {
    pub(super) fn of_queue_pair(
        session: &Arc<Session>,
        qp: *mut abi::QpBase,
        limits: &QueueLimits,
    ) -> Result<Self> {
        Self::new(session, qp.cast(), false, limits.recv_depth, limits.recv_pieces)
    }

    pub(super) fn shared(
        session: &Arc<Session>,
        srq: *mut abi::Srq,
        depth: u32,
        pieces: u32,
    ) -> Result<Self> {
        Self::new(session, srq.cast(), true, depth, pieces)
    }

    fn new(
        session: &Arc<Session>,
        queue: *mut c_void,
        is_shared: bool,
        depth: u32,
        pieces: u32,
    ) -> Result<Self> {
        let (slot, on_siw): (_, PostRecv) = match is_shared {
            true => (session.table().post_srq_recv, siw::post_recv::<true>),
            false => (session.table().post_recv, siw::post_recv::<false>),
        };
        let strands_work = session.driver == Driver::Siw;
        // SAFETY: that is the slot's type, and a control end outlives its ring.
        let list = unsafe {
            let post = function("post_recv", slot)?;
            List::new(if strands_work { on_siw } else { post }, queue, depth, pieces)
        };
        let verb = if is_shared { "create_srq" } else { "create_qp" };
        let list = list.map_err(|cause| crate::contract::Error::os(verb, cause))?;
        Ok(Self { list, is_shared, strands_work, session: Arc::clone(session) })
    }

    /// # Safety
    ///
    /// As for [`RecvRing::post_alone`].
    #[cold]
    #[inline(never)]
    unsafe fn post_by_list(&mut self, id: u64, pieces: &[Sge]) -> Result<(), i32> {
        self.list.staged = 0;
        // SAFETY: the list is empty, and the caller vouches for the rest.
        unsafe { self.list.push(id, pieces.iter().copied()) };
        self.list.submit()
    }
}

impl RecvRing for RecvQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.list.has_room()
    }

    #[inline(always)]
    fn strands_work(&self) -> bool {
        self.strands_work
    }

    #[inline(always)]
    unsafe fn stage(&mut self, id: u64, _length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the list is as deep as the queue, and takes as many pieces.
        unsafe { self.list.push(id, pieces) };
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.list.submit()
    }

    #[inline(always)]
    unsafe fn post_alone(&mut self, id: u64, pieces: &[Sge]) -> Option<Result<(), i32>> {
        let mut request = MaybeUninit::<abi::RecvWr>::uninit();
        // SAFETY: the request is whole, and the caller vouches for its pieces.
        Some(unsafe {
            if list::has_no_empty_piece(pieces) {
                list::start(
                    request.as_mut_ptr(),
                    id,
                    ptr::null(),
                    pieces.as_ptr(),
                    pieces.len() as u32,
                );
                self.list.post_chain(request.as_mut_ptr(), 0..1)
            } else {
                self.post_by_list(id, pieces)
            }
        })
    }

    fn withdraw_refused(&mut self) -> usize {
        self.list.withdraw()
    }

    #[cold]
    unsafe fn flush_refused(&mut self) {
        if self.is_shared {
            return self.list.keep_refused();
        }
        let (refused, qp) = (std::mem::take(&mut self.list.refused), self.list.queue.cast());
        // SAFETY: they were staged, and a failed queue pair only flushes them.
        unsafe {
            if !refused.is_empty() && !self.strands_work && self.session.fail(qp) {
                for index in refused.clone() {
                    (*self.list.request(index)).num_sge = 0;
                }
                let _ = self.list.post_range(refused);
                // rxe flushes receives only as it enters the state.
                self.session.fail(qp);
            }
        }
    }
}
