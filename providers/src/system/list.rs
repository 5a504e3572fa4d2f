//! The linked list of requests that a post hands to libibverbs.

use super::object::errno_of;
use crate::contract::Sge;
use rdma_verbs_sys::libibverbs as abi;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr;

/// `ibv_post_send`, `ibv_post_recv` or `ibv_post_srq_recv`.
pub(super) type Post<Queue, W> = unsafe extern "C" fn(*mut Queue, *mut W, *mut *mut W) -> c_int;

/// A kind of request. Each starts with the fields of a receive.
pub(super) trait Request: Copy {}

impl Request for abi::SendWr {}
impl Request for abi::RecvWr {}

pub(super) fn head<W: Request>(request: *mut W) -> *mut abi::RecvWr {
    request.cast()
}

/// Room for a queue's depth of requests. It is reached only through raw pointers, and only what
/// is written is ever touched.
pub(super) struct List<Queue, W> {
    post: Post<Queue, W>,
    pub(super) queue: *mut Queue,
    pub(super) staged: usize,
    depth: usize,
    pieces_each: usize,
    requests: Vec<W>,
    pieces: Vec<Sge>,
    /// The requests that the last failed post did not take.
    pub(super) refused: Range<usize>,
}

// SAFETY: libibverbs is thread-safe, and the other pointers lead into the list itself.
unsafe impl<Queue, W> Send for List<Queue, W> {}
// SAFETY: `&List` gives access to nothing.
unsafe impl<Queue, W> Sync for List<Queue, W> {}

impl<Queue, W: Request> List<Queue, W> {
    /// # Safety
    ///
    /// `post` takes `queue`, which lives for as long as the list is used.
    pub(super) unsafe fn new(
        post: Post<Queue, W>,
        queue: *mut Queue,
        depth: u32,
        pieces: u32,
    ) -> std::io::Result<Self> {
        let (depth, pieces_each) = (depth as usize, pieces.max(1) as usize);
        let (requests, pieces) =
            (crate::heap::with_capacity(depth)?, crate::heap::with_capacity(depth * pieces_each)?);
        Ok(Self { post, queue, staged: 0, depth, pieces_each, requests, pieces, refused: 0..0 })
    }

    /// libibverbs does not tell how full its queue is, so that shows only in a refusal.
    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.staged < self.depth
    }

    #[inline(always)]
    pub(super) fn request(&mut self, index: usize) -> *mut W {
        self.requests.as_mut_ptr().wrapping_add(index)
    }

    /// Starts the next request. Empty pieces are left out, as some adapters take a length of 0 for 2 GiB.
    ///
    /// # Safety
    ///
    /// The list has room, and the pieces keep to the limit.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, wr_id: u64, pieces: impl Iterator<Item = Sge>) -> *mut W {
        let request = self.request(self.staged);
        let (list, mut count) =
            (self.pieces.as_mut_ptr().wrapping_add(self.staged * self.pieces_each), 0);
        self.staged += 1;
        // SAFETY: the caller vouches for the room.
        unsafe {
            for piece in pieces {
                list.add(count as usize).write(piece);
                count += u32::from(piece.length != 0);
            }
            start(request, wr_id, request.add(1), list, count);
        }
        request
    }

    /// Posts the staged requests.
    #[inline(always)]
    pub(super) fn submit(&mut self) -> Result<(), i32> {
        let staged = std::mem::take(&mut self.staged);
        // SAFETY: `push` wrote them, and its caller vouched for their memory.
        unsafe { self.post_range(0..staged) }
    }

    /// # Safety
    ///
    /// Those requests are written, and each but the last is linked to the next.
    #[inline(always)]
    pub(super) unsafe fn post_range(&mut self, range: Range<usize>) -> Result<(), i32> {
        if range.is_empty() {
            return Ok(());
        }
        let first = self.request(range.start);
        // SAFETY: the caller vouches for the requests.
        unsafe {
            (*head(self.request(range.end - 1))).next = ptr::null();
            self.post_chain(first, range)
        }
    }

    /// Posts `first` and those after it, which count as the requests of `range`.
    ///
    /// # Safety
    ///
    /// They lie in a row, and the device may use their pieces.
    #[inline(always)]
    pub(super) unsafe fn post_chain(
        &mut self,
        first: *mut W,
        range: Range<usize>,
    ) -> Result<(), i32> {
        let mut bad = ptr::null_mut();
        // SAFETY: the caller vouches for the requests, and that of `new` for the queue.
        match unsafe { (self.post)(self.queue, first, &raw mut bad) } {
            0 => Ok(()),
            code => Err(self.note_failure(code, bad.addr().wrapping_sub(first.addr()), range)),
        }
    }

    /// A failure that points at no request of ours is the doorbell's, after all were taken.
    #[cold]
    #[inline(never)]
    fn note_failure(&mut self, code: c_int, offset: usize, range: Range<usize>) -> i32 {
        self.refused = range.start + (offset / size_of::<W>()).min(range.len())..range.end;
        errno_of(code)
    }

    /// Forgets the refused requests, and counts them.
    pub(super) fn withdraw(&mut self) -> usize {
        std::mem::take(&mut self.refused).len()
    }
}

impl<Queue> List<Queue, abi::RecvWr> {
    /// Stages the refused receives again.
    pub(super) fn keep_refused(&mut self) {
        for index in std::mem::take(&mut self.refused) {
            // SAFETY: it was written, and moves no further up than it was.
            unsafe {
                let abi::RecvWr { wr_id, sg_list, num_sge, .. } = self.request(index).read();
                let pieces = (0..num_sge as usize).map(|at| sg_list.cast::<Sge>().add(at).read());
                self.push(wr_id, pieces);
            }
        }
    }
}

/// Writes the fields that every request has.
///
/// # Safety
///
/// `request` is writable.
#[inline(always)]
pub(super) unsafe fn start<W: Request>(
    request: *mut W,
    wr_id: u64,
    next: *const W,
    pieces: *const Sge,
    count: u32,
) {
    let head = head(request);
    // SAFETY: the caller vouches for the request. A whole receive would cover a send's opcode.
    unsafe {
        ((*head).wr_id, (*head).next) = (wr_id, next.cast());
        ((*head).sg_list, (*head).num_sge) = (pieces.cast(), count);
    }
}

/// Whether libibverbs can take the caller's own list.
#[inline(always)]
pub(super) fn has_no_empty_piece(pieces: &[Sge]) -> bool {
    pieces.iter().all(|piece| piece.length != 0)
}
