//! Posting send requests.

use super::domain::ProtectionDomain;
use super::list::{self, List, Post};
use super::object::{Session, function};
use super::registration::Bindable;
use super::{Driver, siw};
use crate::contract::{
    Binding, LocalKey, QueueLimits, RemoteAddress, RemoteKey, Result, SendFlags, SendHeader,
    SendOperation, SendRing, Sge,
};
use crate::queues::gather;
use rdma_verbs_sys::libibverbs as abi;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{iter, ptr};

pub(super) type PostSend = Post<abi::QpBase, abi::SendWr>;

/// A send queue of libibverbs.
pub struct SendQueue {
    list: List<abi::QpBase, abi::SendWr>,
    /// Inline bytes wait here, as their source is only lent while they are staged.
    inline: Vec<u8>,
    inline_each: usize,
    strands_work: bool,
    /// The queue pair's own Q_Key.
    qkey: Arc<AtomicU32>,
    bindable: Arc<Bindable>,
    session: Arc<Session>,
}

impl SendQueue {
    pub(super) fn new(
        pd: &ProtectionDomain,
        qp: *mut abi::QpBase,
        limits: &QueueLimits,
        qkey: Arc<AtomicU32>,
    ) -> Result<Self> {
        let session = Arc::clone(&pd.object.session);
        let strands_work = session.driver == Driver::Siw;
        // SAFETY: that is the slot's type, and a control end outlives its ring.
        let list = unsafe {
            let post: PostSend = function("post_send", session.table().post_send)?;
            let post = if strands_work { siw::guarded_post_send() } else { post };
            List::new(post, qp, limits.send_depth, limits.send_pieces)
        };
        let refused = |cause| crate::contract::Error::os("create_qp", cause);
        let list = list.map_err(refused)?;
        let inline_each = limits.inline_bytes as usize;
        let inline = crate::heap::with_capacity(limits.send_depth as usize * inline_each)
            .map_err(refused)?;
        let bindable = Arc::clone(&pd.bindable);
        Ok(Self { list, inline, inline_each, strands_work, qkey, bindable, session })
    }

    /// Writes the fields that a receive lacks. Those that the operation does not use stay as they are.
    ///
    /// # Safety
    ///
    /// `request` is writable.
    #[inline(always)]
    unsafe fn describe(&self, request: *mut abi::SendWr, header: SendHeader) {
        // SAFETY: the caller vouches for the request.
        unsafe {
            let with_imm = move |imm: Option<u32>, plain, immediate| {
                let Some(imm) = imm else { return plain };
                (*request).imm_data = imm.to_be();
                immediate
            };
            let aim = move |RemoteAddress { address, key }| {
                (*request).wr.rdma = abi::Rdma { remote_addr: address, rkey: key.0 };
            };
            let aim_atomic = move |RemoteAddress { address, key }, compare_add, swap| {
                (*request).wr.atomic =
                    abi::Atomic { remote_addr: address, compare_add, swap, rkey: key.0 };
            };
            let invalidating = move |key: RemoteKey, opcode| {
                (*request).imm_data = key.0;
                // siw's plug-in looks for the key there.
                aim(RemoteAddress { address: 0, key });
                opcode
            };
            let opcode = match header.operation {
                SendOperation::Send { imm } => {
                    with_imm(imm, abi::IBV_WR_SEND, abi::IBV_WR_SEND_WITH_IMM)
                }
                SendOperation::Write { to, imm } => {
                    aim(to);
                    with_imm(imm, abi::IBV_WR_RDMA_WRITE, abi::IBV_WR_RDMA_WRITE_WITH_IMM)
                }
                SendOperation::Read { from } => {
                    aim(from);
                    abi::IBV_WR_RDMA_READ
                }
                SendOperation::FetchAdd { word, add } => {
                    aim_atomic(word, add, 0);
                    abi::IBV_WR_ATOMIC_FETCH_AND_ADD
                }
                SendOperation::CompareSwap { word, expected, new } => {
                    aim_atomic(word, expected, new);
                    abi::IBV_WR_ATOMIC_CMP_AND_SWP
                }
                SendOperation::SendTo { to, imm } => {
                    // rxe would send a key with the top bit set as it is.
                    let is_own = to.qkey.cast_signed() < 0;
                    (*request).wr.ud = abi::Ud {
                        ah: ptr::with_exposed_provenance_mut(to.handle as usize),
                        remote_qpn: to.qp_number,
                        remote_qkey: if is_own {
                            self.qkey.load(Ordering::Relaxed)
                        } else {
                            to.qkey
                        },
                    };
                    with_imm(imm, abi::IBV_WR_SEND, abi::IBV_WR_SEND_WITH_IMM)
                }
                SendOperation::SendInvalidate { key } => {
                    invalidating(key, abi::IBV_WR_SEND_WITH_INV)
                }
                SendOperation::Invalidate { key } => invalidating(key, abi::IBV_WR_LOCAL_INV),
                SendOperation::Bind(binding) => self.describe_binding(request, binding),
                SendOperation::Flush { .. } | SendOperation::AtomicWrite { .. } => {
                    unreachable!("the device does not announce it")
                }
            };
            ((*request).opcode, (*request).send_flags) = (opcode, header.flags.bits());
        }
    }

    /// # Safety
    ///
    /// As for [`describe`](Self::describe).
    #[inline(never)]
    unsafe fn describe_binding(&self, request: *mut abi::SendWr, binding: Binding) -> u32 {
        // SAFETY: the caller vouches for the request.
        unsafe {
            (*request).imm_data = 0;
            // Keys that name nothing must fail in their turn. So does the invalidation of key 0.
            let Some(operands) = self.bindable.operands(binding) else {
                return abi::IBV_WR_LOCAL_INV;
            };
            (*request).bind_mw = operands;
        }
        abi::IBV_WR_BIND_MW
    }

    /// Posts a request that has all its own fields, with a copy of its list.
    ///
    /// # Safety
    ///
    /// As for [`SendRing::post_alone`].
    #[cold]
    #[inline(never)]
    unsafe fn post_by_list(
        &mut self,
        request: *mut abi::SendWr,
        pieces: &[Sge],
    ) -> Result<(), i32> {
        self.list.staged = 0;
        // SAFETY: the list is empty, and the caller vouches for the rest.
        unsafe {
            let (id, flags) =
                ((*request).wr_id, SendFlags::from_bits_retain((*request).send_flags));
            let length = pieces.iter().map(|piece| piece.length).sum();
            let staged = self.push(id, flags, length, pieces.iter().copied());
            list::start(request, id, ptr::null(), (*staged).sg_list.cast(), (*staged).num_sge);
            self.list.staged = 0;
            self.list.post_chain(request, 0..1)
        }
    }

    /// # Safety
    ///
    /// As for [`SendRing::stage`].
    #[inline(always)]
    unsafe fn push(
        &mut self,
        id: u64,
        flags: SendFlags,
        length: u32,
        pieces: impl Iterator<Item = Sge>,
    ) -> *mut abi::SendWr {
        // SAFETY: the list is as deep as the queue, and each request has room for both limits.
        unsafe {
            if !flags.contains(SendFlags::INLINE) {
                return self.list.push(id, pieces);
            }
            let bytes = self.inline.as_mut_ptr().add(self.list.staged * self.inline_each);
            gather(pieces, bytes);
            self.list.push(id, iter::once(Sge::new(bytes, length, LocalKey(0))))
        }
    }
}

impl SendRing for SendQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.list.has_room()
    }

    #[inline(always)]
    fn strands_work(&self) -> bool {
        self.strands_work
    }

    #[inline(always)]
    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            let request = self.push(header.id, header.flags, length, pieces);
            self.describe(request, header);
        }
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.list.submit()
    }

    #[inline(always)]
    unsafe fn post_alone(&mut self, header: SendHeader, pieces: &[Sge]) -> Option<Result<(), i32>> {
        let mut place = MaybeUninit::<abi::SendWr>::uninit();
        let request = place.as_mut_ptr();
        let is_inline_list = header.flags.contains(SendFlags::INLINE) && pieces.len() > 1;
        // SAFETY: the request has the fields that its opcode uses, and the caller vouches for its pieces.
        Some(unsafe {
            list::start(request, header.id, ptr::null(), pieces.as_ptr(), pieces.len() as u32);
            self.describe(request, header);
            if list::has_no_empty_piece(pieces) && !is_inline_list {
                self.list.post_chain(request, 0..1)
            } else {
                self.post_by_list(request, pieces)
            }
        })
    }

    fn withdraw_refused(&mut self) -> usize {
        self.list.withdraw()
    }

    #[cold]
    unsafe fn flush_refused(&mut self) {
        let refused = std::mem::take(&mut self.list.refused);
        // SAFETY: they were staged, and a failed queue pair only flushes them.
        unsafe {
            if !refused.is_empty() && !self.strands_work && self.session.fail(self.list.queue) {
                // Empty sends give the library nothing to object to, and keep the ids in their order.
                for index in refused.clone() {
                    let request = self.list.request(index);
                    ((*request).opcode, (*request).num_sge) = (abi::IBV_WR_SEND, 0);
                    (*request).send_flags = SendFlags::SIGNALED.bits();
                }
                let _ = self.list.post_range(refused);
            }
        }
    }
}
