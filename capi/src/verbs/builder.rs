//! The `ibv_wr_*` calls, which gather requests between `wr_start` and `wr_complete`.
//!
//! `shm0` runs a request as soon as it is staged, so none reaches the raw level before the batch is
//! whole, and `wr_abort` has nothing to undo.

use super::post::remote;
use super::qp::Sender;
use super::{Ah, Mw, Qp, window};
use crate::abi::{self, Opaque};
use crate::boundary::{array, guard_data_path, refusal};
use crate::lock::MutexGuard;
use crate::object::{Handle, field};
use rdma_verbs::raw::{LocalKey, SendFlags, SendOperation as Op, SendQueue, SendRequest, Sge};
use rdma_verbs::{PostError, RemoteKey};
use std::ffi::c_int;
use std::ops::Range;
use std::slice;

#[derive(Default)]
pub(super) struct Batch {
    requests: Vec<Draft>,
    pieces: Vec<Sge>,
    /// The copies of inline data. Until the batch is whole, their pieces hold offsets into this.
    inline: Vec<u8>,
    refused: Option<PostError>,
}

struct Draft {
    id: u64,
    operation: Op,
    flags: SendFlags,
    data: Data,
}

enum Data {
    One(Sge),
    /// A range of the batch's `pieces`.
    List(Range<usize>),
}

impl Draft {
    #[inline(always)]
    fn request<'a>(&'a self, lists: &'a [Sge]) -> SendRequest<'a> {
        let pieces = match &self.data {
            Data::One(piece) => slice::from_ref(piece),
            Data::List(range) => &lists[range.clone()],
        };
        SendRequest { id: self.id, operation: self.operation, flags: self.flags, pieces }
    }

    #[inline(always)]
    fn with_one_piece(&self, operation: Op) -> Option<SendRequest<'_>> {
        let Data::One(piece) = &self.data else { return None };
        Some(SendRequest {
            id: self.id,
            operation,
            flags: self.flags,
            pieces: slice::from_ref(piece),
        })
    }

    #[inline(always)]
    fn as_plain_send(&self) -> Option<SendRequest<'_>> {
        let Op::Send { imm: None } = self.operation else { return None };
        self.with_one_piece(Op::Send { imm: None })
    }

    #[inline(always)]
    fn as_plain_write(&self) -> Option<SendRequest<'_>> {
        let Op::Write { to, imm: None } = self.operation else { return None };
        self.with_one_piece(Op::Write { to, imm: None })
    }
}

impl Batch {
    fn clear(&mut self) {
        self.requests.clear();
        self.pieces.clear();
        self.inline.clear();
        self.refused = None;
    }

    #[inline(always)]
    fn set_data(&mut self, data: Data, flags: SendFlags) {
        if let Some(last) = self.requests.last_mut() {
            (last.data, last.flags) = (data, last.flags | flags);
        }
    }
}

/// # Safety
///
/// The caller is between `wr_start` and the end of its batch, and so has the lock.
#[inline(always)]
unsafe fn open_batch<'a>(qp: Handle<Qp>) -> &'a mut Batch {
    // SAFETY: the caller vouches for it.
    unsafe { &mut (*qp.send.data_ptr()).batch }
}

extern "C" fn start(qp: Handle<Qp>) {
    MutexGuard::leak(qp.send.lock()).batch.clear();
}

unsafe extern "C" fn abort(qp: Handle<Qp>) {
    // SAFETY: the caller has the lock from `start`.
    unsafe { qp.send.force_unlock() }
}

unsafe extern "C" fn complete(qp: Handle<Qp>) -> c_int {
    // SAFETY: the caller has the lock from `start`, and vouches for the memory of its requests.
    guard_data_path(libc::EIO, || unsafe {
        let mut sender = qp.send.make_guard_unchecked();
        post(&mut sender).map_or_else(refusal, |()| 0)
    })
}

/// Posts all of the batch or none of it, as a program tries the whole again.
#[inline(always)]
unsafe fn post(Sender { queue, batch }: &mut Sender) -> Result<(), PostError> {
    batch.refused.map_or(Ok(()), Err)?;
    let Batch { requests, pieces, inline, .. } = batch;
    if !inline.is_empty() {
        for draft in requests.iter_mut().filter(|draft| draft.flags.contains(SendFlags::INLINE)) {
            if let Data::One(piece) = &mut draft.data {
                piece.address += inline.as_ptr().expose_provenance() as u64;
            }
        }
    }
    // SAFETY: the caller vouches for the memory.
    unsafe {
        if requests.iter().all(|draft| draft.as_plain_send().is_some()) {
            post_as(queue, requests, |draft| draft.as_plain_send().unwrap_unchecked())
        } else if requests.iter().all(|draft| draft.as_plain_write().is_some()) {
            post_as(queue, requests, |draft| draft.as_plain_write().unwrap_unchecked())
        } else {
            post_as(queue, requests, |draft| draft.request(pieces))
        }
    }
}

/// Each `read` gets a copy of its own, in which all that it rules out folds away.
#[inline(never)]
unsafe fn post_as<'a>(
    queue: &mut SendQueue,
    drafts: &'a [Draft],
    read: impl Fn(&'a Draft) -> SendRequest<'a>,
) -> Result<(), PostError> {
    if let [_, later @ ..] = drafts
        && !later.is_empty()
    {
        later.iter().try_for_each(|draft| queue.check(read(draft)))?;
        queue.check_room(drafts.len())?;
    }
    // SAFETY: the caller vouches for the memory.
    unsafe { queue.post_batch(drafts.iter().map(read)) }.map_err(|batch| batch.error)
}

/// Declares the calls that each begin a request.
macro_rules! operations {
    ($($name:ident($($parameter:ident: $type:ty),*) => $operation:expr;)*) => {
        $(unsafe extern "C" fn $name(qp: Handle<Qp>, $($parameter: $type),*) {
            let operation = $operation;
            // The setter of the data decides whether it is inline.
            let flags = qp.flags(field!(qp, wr_flags), &operation) - SendFlags::INLINE;
            let draft = Draft { id: field!(qp, wr_id), operation, flags, data: Data::List(0..0) };
            // SAFETY: the caller has started a batch.
            unsafe { open_batch(qp) }.requests.push(draft);
        })*

        /// A queue pair with only its function table filled in.
        pub(super) fn extended_calls() -> abi::Qp {
            abi::Qp {
                $($name: $name as Opaque,)*
                wr_start: start as Opaque,
                wr_complete: complete as Opaque,
                wr_abort: abort as Opaque,
                wr_set_ud_addr: set_ud_addr as Opaque,
                wr_set_inline_data: set_inline_data as Opaque,
                wr_set_inline_data_list: set_inline_data_list as Opaque,
                wr_set_sge: set_sge as Opaque,
                wr_set_sge_list: set_sge_list as Opaque,
                ..Default::default()
            }
        }
    };
}

operations! {
    wr_send() => Op::Send { imm: None };
    wr_send_imm(imm: u32) => Op::Send { imm: Some(u32::from_be(imm)) };
    wr_send_inv(key: u32) => Op::SendInvalidate { key: RemoteKey(key) };
    wr_rdma_write(key: u32, address: u64) => Op::Write { to: remote(key, address), imm: None };
    wr_rdma_write_imm(key: u32, address: u64, imm: u32) =>
        Op::Write { to: remote(key, address), imm: Some(u32::from_be(imm)) };
    wr_rdma_read(key: u32, address: u64) => Op::Read { from: remote(key, address) };
    wr_atomic_fetch_add(key: u32, address: u64, add: u64) =>
        Op::FetchAdd { word: remote(key, address), add };
    wr_atomic_cmp_swp(key: u32, address: u64, expected: u64, new: u64) =>
        Op::CompareSwap { word: remote(key, address), expected, new };
    wr_atomic_write(key: u32, address: u64, value: &[u8; 8]) =>
        Op::AtomicWrite { word: remote(key, address), value: u64::from_ne_bytes(*value) };
    wr_local_inv(key: u32) => Op::Invalidate { key: RemoteKey(key) };
    wr_bind_mw(mw: Handle<Mw>, key: u32, info: &abi::BindInfo) => window::bind(mw, key, info);
}

unsafe extern "C" fn set_ud_addr(qp: Handle<Qp>, ah: Handle<Ah>, qp_number: u32, qkey: u32) {
    // SAFETY: the caller has started a batch.
    if let Some(last) = unsafe { open_batch(qp) }.requests.last_mut()
        && let Op::Send { imm } = last.operation
    {
        last.operation = Op::SendTo { to: ah.target(qp_number, qkey), imm };
    }
}

unsafe extern "C" fn set_sge(qp: Handle<Qp>, key: u32, address: u64, length: u32) {
    let piece = Sge { address, length, key: LocalKey(key) };
    // SAFETY: the caller has started a batch.
    unsafe { open_batch(qp) }.set_data(Data::One(piece), SendFlags::empty());
}

unsafe extern "C" fn set_sge_list(qp: Handle<Qp>, count: usize, list: *const Sge) {
    // SAFETY: the caller has started a batch, and gives a list of that length.
    let (batch, list) = unsafe { (open_batch(qp), array(list, count)) };
    let data = match list {
        [piece] => Data::One(*piece),
        _ => {
            batch.pieces.extend_from_slice(list);
            Data::List(batch.pieces.len() - list.len()..batch.pieces.len())
        }
    };
    batch.set_data(data, SendFlags::empty());
}

unsafe extern "C" fn set_inline_data(qp: Handle<Qp>, addr: *const u8, length: usize) {
    // SAFETY: the contract is the same.
    unsafe { set_inline_data_list(qp, 1, &abi::DataBuf { addr, length }) }
}

unsafe extern "C" fn set_inline_data_list(qp: Handle<Qp>, count: usize, list: *const abi::DataBuf) {
    // SAFETY: the caller has started a batch, and gives a list of that length.
    let (batch, list) = unsafe { (open_batch(qp), array(list, count)) };
    let length = list.iter().fold(0, |sum: u64, part| sum.saturating_add(part.length as u64));
    let limit = qp.raw.limits().inline_bytes;
    if length > limit.into() {
        batch.refused = Some(PostError::InlineTooLong { length, limit });
        return;
    }
    let piece = Sge { address: batch.inline.len() as u64, length: length as u32, key: LocalKey(0) };
    batch.set_data(Data::One(piece), SendFlags::INLINE);
    for part in list {
        // SAFETY: the caller's buffers are readable.
        batch.inline.extend_from_slice(unsafe { array(part.addr, part.length) });
    }
}
