#![allow(unsafe_code)]

use super::producer::{Producer, start_payload, write_pieces};
use crate::contract::{
    DatagramTarget, FlushExtent, Placement, RemoteAddress, RemoteKey, SendFlags, SendHeader,
    SendOperation, SendRing, Sge,
};
use crate::ring::Ring;
use crate::uverbs::Doorbell;
use rdma_verbs_sys::rxe::{self as abi, DmaInfo, SendWqe};
use rdma_verbs_sys::uverbs::{RxeFlush, flush, placement_opcode, send_flags, wr_opcode};
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

// The flags go into the ring as they are.
const _: () = assert!(
    SendFlags::FENCE.bits() == send_flags::FENCE
        && SendFlags::SIGNALED.bits() == send_flags::SIGNALED
        && SendFlags::SOLICITED.bits() == send_flags::SOLICITED
        && SendFlags::INLINE.bits() == send_flags::INLINE
);

/// rxe's send queue.
pub struct SendQueue {
    producer: Producer,
    doorbell: Doorbell,
    /// The queue pair's own Q_Key.
    qkey: Arc<AtomicU32>,
}

impl SendQueue {
    pub(super) fn new(ring: Ring, doorbell: Doorbell, qkey: Arc<AtomicU32>) -> Self {
        Self { producer: Producer::new(ring), doorbell, qkey }
    }

    pub(super) fn depth(&self) -> u32 {
        self.producer.ring.capacity()
    }

    pub(super) fn max_inline(&self) -> u32 {
        self.producer.ring.room_after::<SendWqe>()
    }

    pub(super) fn max_pieces(&self) -> u32 {
        self.max_inline() / size_of::<abi::Sge>() as u32
    }
}

impl SendRing for SendQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.producer.has_room()
    }

    #[inline]
    fn has_room_for(&mut self, count: usize) -> bool {
        self.producer.has_room_for(count)
    }

    // Only the fields that the kernel reads before it writes them are set. `has_rd_atomic` is one,
    // but it is zero in a new or reset ring, and the kernel clears it when it completes a request.
    #[inline(always)]
    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the queue has room, so the slot is ours, and both limits are what it holds.
        self.producer.claim(
            #[inline(always)]
            |wqe: *mut SendWqe| unsafe {
                (*wqe).wr.wr_id = header.id;
                (*wqe).wr.opcode = write_operands(wqe, header.operation, &self.qkey);
                (*wqe).wr.send_flags = header.flags.bits();
                mark_unstarted(wqe);
                let dma = &raw mut (*wqe).dma;
                match header.operation {
                    // These two have no pieces, yet the kernel takes a length from the payload.
                    SendOperation::Flush { extent, .. } => start_payload(dma, covered(extent), 0),
                    SendOperation::AtomicWrite { value, .. } => {
                        dma.add(1).cast::<u64>().write(value);
                        start_payload(dma, 8, 0);
                    }
                    _ if header.flags.contains(SendFlags::INLINE) => {
                        write_inline(dma, length, pieces)
                    }
                    _ => write_pieces(dma, length, pieces),
                }
            },
        );
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.producer.publish();
        self.doorbell.ring()
    }
}

/// Clears a slot's status and state. It is atomic, as a drain may do it while a post does.
///
/// # Safety
///
/// `wqe` is a slot whose request, if it has one, the kernel has not started.
#[inline(always)]
pub(super) unsafe fn mark_unstarted(wqe: *mut SendWqe) {
    const STATUS: usize = offset_of!(SendWqe, status);
    const { assert!(STATUS.is_multiple_of(8) && offset_of!(SendWqe, state) == STATUS + 4) };
    // SAFETY: the two fields are one aligned word, which the kernel only reads for now.
    unsafe { AtomicU64::from_ptr(wqe.byte_add(STATUS).cast()) }.store(0, Ordering::Relaxed);
}

/// Writes the fields that depend on the operation, and returns its opcode.
///
/// The kernel takes a remote address from `iova` on the first try, and from the union on a retry.
///
/// # Safety
///
/// `wqe` is a claimed slot.
#[inline(always)]
unsafe fn write_operands(
    wqe: *mut SendWqe,
    operation: SendOperation,
    own_qkey: &Arc<AtomicU32>,
) -> u32 {
    // SAFETY: the caller owns the slot.
    let with_imm = |imm: Option<u32>, plain, immediate| unsafe {
        let Some(imm) = imm else { return plain };
        (*wqe).wr.ex = imm.to_be();
        immediate
    };
    // SAFETY: the caller owns the slot.
    let aim = |target: RemoteAddress| unsafe {
        (*wqe).iova = target.address;
        (*wqe).wr.wr.rdma.remote_addr = target.address;
        (*wqe).wr.wr.rdma.rkey = target.key.0;
    };
    // SAFETY: the caller owns the slot.
    let aim_atomic = |word: RemoteAddress, compare_add, swap| unsafe {
        (*wqe).iova = word.address;
        (*wqe).wr.wr.atomic = abi::Atomic {
            remote_addr: word.address,
            compare_add,
            swap,
            rkey: word.key.0,
            reserved: 0,
        };
    };
    // SAFETY: the caller owns the slot.
    let address = |to: DatagramTarget| unsafe {
        // The driver would send a key with the top bit set as it is.
        let is_own = to.qkey.cast_signed() < 0;
        (*wqe).wr.wr.ud.remote_qkey =
            if is_own { own_qkey.load(Ordering::Relaxed) } else { to.qkey };
        (*wqe).wr.wr.ud.remote_qpn = to.qp_number;
        (*wqe).wr.wr.ud.ah_num = to.handle as u32;
    };
    // SAFETY: the caller owns the slot.
    let invalidating = |key: RemoteKey, opcode| unsafe {
        (*wqe).wr.ex = key.0;
        opcode
    };
    match operation {
        SendOperation::Send { imm } => with_imm(imm, wr_opcode::SEND, wr_opcode::SEND_WITH_IMM),
        SendOperation::Write { to, imm } => {
            aim(to);
            with_imm(imm, wr_opcode::RDMA_WRITE, wr_opcode::RDMA_WRITE_WITH_IMM)
        }
        SendOperation::Read { from } => {
            aim(from);
            wr_opcode::RDMA_READ
        }
        SendOperation::FetchAdd { word, add } => {
            aim_atomic(word, add, 0);
            wr_opcode::ATOMIC_FETCH_AND_ADD
        }
        SendOperation::CompareSwap { word, expected, new } => {
            aim_atomic(word, expected, new);
            wr_opcode::ATOMIC_CMP_AND_SWP
        }
        SendOperation::SendTo { to, imm } => {
            address(to);
            with_imm(imm, wr_opcode::SEND, wr_opcode::SEND_WITH_IMM)
        }
        SendOperation::SendInvalidate { key } => invalidating(key, wr_opcode::SEND_WITH_INV),
        SendOperation::Invalidate { key } => invalidating(key, wr_opcode::LOCAL_INV),
        SendOperation::Bind(binding) => {
            let operands = abi::Bind {
                addr: binding.address,
                length: binding.length,
                mr_lkey: binding.region.0,
                mw_rkey: binding.window.0,
                rkey: binding.new_key.0,
                access: binding.access.bits(),
            };
            // SAFETY: the caller owns the slot.
            unsafe { (*wqe).wr.wr.mw = operands };
            wr_opcode::BIND_MW
        }
        SendOperation::Flush { at, extent, placement } => {
            let operands = RxeFlush {
                remote_addr: at.address,
                length: covered(extent),
                rkey: at.key.0,
                r#type: match placement {
                    Placement::Global => flush::GLOBAL,
                    Placement::Persistent => flush::PERSISTENT,
                },
                level: if extent == FlushExtent::Registration { flush::MR } else { flush::RANGE },
            };
            // SAFETY: the caller owns the slot, and these operands are one more member of the union.
            unsafe {
                (*wqe).iova = at.address;
                (&raw mut (*wqe).wr.wr).cast::<RxeFlush>().write(operands);
            }
            placement_opcode::FLUSH
        }
        SendOperation::AtomicWrite { word, .. } => {
            aim(word);
            placement_opcode::ATOMIC_WRITE
        }
    }
}

/// The length that a flush carries.
#[inline(always)]
fn covered(extent: FlushExtent) -> u32 {
    match extent {
        FlushExtent::Bytes(length) => length,
        FlushExtent::Registration => 0,
    }
}

/// Copies the pieces into the slot.
///
/// # Safety
///
/// `dma` lies in a claimed slot that has room after it for the pieces, which are readable.
#[inline(always)]
unsafe fn write_inline(dma: *mut DmaInfo, length: u32, pieces: impl Iterator<Item = Sge>) {
    let mut end = dma.wrapping_add(1).cast::<u8>();
    for piece in pieces {
        let source = ptr::with_exposed_provenance::<u8>(piece.address as usize);
        // SAFETY: the caller vouches for the source and for the room.
        unsafe {
            ptr::copy_nonoverlapping(source, end, piece.length as usize);
            end = end.add(piece.length as usize);
        }
    }
    // SAFETY: the caller owns the slot.
    unsafe { start_payload(dma, length, 0) }
}
