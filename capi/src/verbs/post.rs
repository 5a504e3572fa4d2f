//! Posting lists of requests.
//!
//! The commonest posts, of requests with one piece, have copies of their own in which all else folds away.

use super::{Qp, Srq, window};
use crate::abi::*;
use crate::boundary::{array, guard_data_path, invalid, refusal, zero_or_errno};
use crate::object::Handle;
use rdma_verbs::raw::{BatchError, RemoteAddress, SendOperation, SendRequest, Sge};
use rdma_verbs::{PostError, RemoteKey};
use std::ffi::c_int;
use std::{iter, ptr, slice};

pub fn remote(key: u32, address: u64) -> RemoteAddress {
    RemoteAddress { address, key: RemoteKey(key) }
}

/// # Safety
///
/// The request is filled in as its opcode and the queue pair's type need.
#[inline(always)]
unsafe fn operation(wr: &SendWr, is_datagram: bool) -> Option<SendOperation> {
    use SendOperation as Op;
    let (imm, key) = (Some(u32::from_be(wr.imm_data)), RemoteKey(wr.imm_data));
    // SAFETY: the caller vouches for the member of the union that each arm reads.
    unsafe {
        let place = || remote(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
        let word = || remote(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr);
        let target = || Some(wr.wr.ud.ah?.target(wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey));
        Some(match wr.opcode {
            IBV_WR_SEND if is_datagram => Op::SendTo { to: target()?, imm: None },
            IBV_WR_SEND_WITH_IMM if is_datagram => Op::SendTo { to: target()?, imm },
            IBV_WR_SEND => Op::Send { imm: None },
            IBV_WR_SEND_WITH_IMM => Op::Send { imm },
            IBV_WR_RDMA_WRITE => Op::Write { to: place(), imm: None },
            IBV_WR_RDMA_WRITE_WITH_IMM => Op::Write { to: place(), imm },
            IBV_WR_RDMA_READ => Op::Read { from: place() },
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Op::FetchAdd { word: word(), add: wr.wr.atomic.compare_add }
            }
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let Atomic { compare_add: expected, swap: new, .. } = wr.wr.atomic;
                Op::CompareSwap { word: word(), expected, new }
            }
            IBV_WR_SEND_WITH_INV => Op::SendInvalidate { key },
            IBV_WR_LOCAL_INV => Op::Invalidate { key },
            IBV_WR_BIND_MW => window::bind(wr.bind_mw.mw?, wr.bind_mw.rkey, &wr.bind_mw.bind_info),
            _ => return None,
        })
    }
}

/// A type for each operation that has copies of its own, so that no two share any code.
trait Common {
    const OPCODE: u32;
}

struct PlainSend;
struct PlainWrite;

impl Common for PlainSend {
    const OPCODE: u32 = IBV_WR_SEND;
}

impl Common for PlainWrite {
    const OPCODE: u32 = IBV_WR_RDMA_WRITE;
}

pub unsafe extern "C" fn post_send(qp: Handle<Qp>, wr: &SendWr, bad: *mut *const SendWr) -> c_int {
    // SAFETY: the program vouches for the requests and their memory.
    unsafe {
        if wr.opcode == IBV_WR_SEND && !qp.is_datagram {
            post_common::<PlainSend>(qp, wr, bad)
        } else if wr.opcode == IBV_WR_RDMA_WRITE {
            post_common::<PlainWrite>(qp, wr, bad)
        } else {
            post_list(qp, wr, bad)
        }
    }
}

/// # Safety
///
/// The request has that opcode and one piece.
#[inline(always)]
unsafe fn common_request<'a, C: Common>(qp: &Qp, wr: &'a SendWr) -> SendRequest<'a> {
    // SAFETY: the caller vouches for it.
    unsafe {
        let operation = match C::OPCODE {
            IBV_WR_SEND => SendOperation::Send { imm: None },
            _ => SendOperation::Write {
                to: remote(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr),
                imm: None,
            },
        };
        let (flags, pieces) = (qp.flags(wr.send_flags, &operation), slice::from_ref(&*wr.sg_list));
        SendRequest { id: wr.wr_id, operation, flags, pieces }
    }
}

#[inline(always)]
unsafe fn post_common<C: Common>(qp: Handle<Qp>, wr: &SendWr, bad: *mut *const SendWr) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        if wr.next.is_null() && wr.num_sge == 1 {
            post_one::<C>(qp, wr, bad)
        } else {
            post_alike::<C>(qp, wr, bad)
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_one<C: Common>(
    qp: Handle<Qp>,
    wr: &SendWr,
    bad: *mut *const SendWr,
) -> c_int {
    // SAFETY: as in `post_send`.
    guard_data_path(
        libc::EIO,
        #[inline(always)]
        move || unsafe {
            let mut sender = qp.send.lock();
            let outcome = sender.queue.post(common_request::<C>(&qp, wr));
            outcome.map_or_else(|error| refuse(wr, bad, error), |()| 0)
        },
    )
}

#[inline(never)]
unsafe extern "C" fn post_alike<C: Common>(
    qp: Handle<Qp>,
    first: &SendWr,
    bad: *mut *const SendWr,
) -> c_int {
    // SAFETY: as in `post_send`.
    guard_data_path(libc::EIO, move || unsafe {
        let list = || iter::successors(Some(first), |wr| wr.next.as_ref());
        if !list().all(|wr| wr.opcode == C::OPCODE && wr.num_sge == 1) {
            return post_list(qp, first, bad);
        }
        let requests = list().map(
            #[inline(always)]
            |wr| common_request::<C>(&qp, wr),
        );
        let outcome = qp.send.lock().queue.post_batch(requests);
        outcome.map_or_else(|batch| refuse_nth(list(), batch.accepted, bad, batch.error), |()| 0)
    })
}

#[inline(never)]
unsafe extern "C" fn post_list(qp: Handle<Qp>, first: &SendWr, bad: *mut *const SendWr) -> c_int {
    // SAFETY: as in `post_send`.
    guard_data_path(libc::EIO, || unsafe {
        let list = || iter::successors(Some(first), |wr| wr.next.as_ref());
        let mut malformed = None;
        let requests = list().map_while(
            #[inline(always)]
            |wr| {
                let Some(operation) = operation(wr, qp.is_datagram) else {
                    malformed = Some(wr);
                    return None;
                };
                let has_pieces = !matches!(wr.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW);
                let pieces = if has_pieces { pieces(wr.sg_list, wr.num_sge) } else { &[] };
                let flags = qp.flags(wr.send_flags, &operation);
                Some(SendRequest { id: wr.wr_id, operation, flags, pieces })
            },
        );
        let outcome = qp.send.lock().queue.post_batch(requests);
        match (outcome, malformed) {
            (Ok(()), None) => 0,
            (Err(BatchError { accepted, error }), _) => refuse_nth(list(), accepted, bad, error),
            (Ok(()), Some(wr)) => {
                blame(wr, bad);
                let problem = "is unknown, or the request lacks its address handle or its window";
                zero_or_errno(|| {
                    Err(invalid("post", format_args!("opcode {} {problem}", wr.opcode)))
                })
            }
        }
    })
}

/// # Safety
///
/// A count above 0 is the length of the list.
#[inline(always)]
unsafe fn pieces<'a>(list: *const Sge, count: u32) -> &'a [Sge] {
    // SAFETY: the caller vouches for it.
    unsafe { array(list, count.cast_signed().max(0) as usize) }
}

/// The manual asks for a place to name the refused request in, but some programs give none.
unsafe fn blame<W>(wr: &W, bad: *mut *const W) {
    if !bad.is_null() {
        // SAFETY: the program gave it for this.
        unsafe { bad.write(ptr::from_ref(wr)) };
    }
}

#[cold]
unsafe fn refuse<W>(wr: &W, bad: *mut *const W, error: PostError) -> c_int {
    // SAFETY: it is the program's.
    unsafe { blame(wr, bad) };
    refusal(error)
}

/// A doorbell that fails has no request of its own, and the last one stands for it.
#[cold]
unsafe fn refuse_nth<'a, W: 'a>(
    list: impl Iterator<Item = &'a W>,
    accepted: usize,
    bad: *mut *const W,
    error: PostError,
) -> c_int {
    let wr = list.take(accepted + 1).last().expect("a list has a first request");
    // SAFETY: it is the program's.
    unsafe { refuse(wr, bad, error) }
}

/// The two kinds of receive queue have the same methods.
macro_rules! post_receives {
    ($name:ident($owner:ty, $queue:ident)) => {
        pub unsafe extern "C" fn $name(
            owner: Handle<$owner>,
            wr: &RecvWr,
            bad: *mut *const RecvWr,
        ) -> c_int {
            #[inline(never)]
            unsafe extern "C" fn post_list(
                owner: Handle<$owner>,
                first: &RecvWr,
                bad: *mut *const RecvWr,
            ) -> c_int {
                // SAFETY: the program vouches for the requests and their memory.
                guard_data_path(libc::EIO, || unsafe {
                    let list = || iter::successors(Some(first), |wr| wr.next.as_ref());
                    let receives = list().map(|wr| (wr.wr_id, pieces(wr.sg_list, wr.num_sge)));
                    match owner.$queue.lock().post_batch(receives) {
                        Ok(()) => 0,
                        Err(batch) => refuse_nth(list(), batch.accepted, bad, batch.error),
                    }
                })
            }

            // SAFETY: as above.
            guard_data_path(libc::EIO, || unsafe {
                if !wr.next.is_null() || wr.num_sge != 1 {
                    return post_list(owner, wr, bad);
                }
                let mut queue = owner.$queue.lock();
                let outcome = queue.post(wr.wr_id, slice::from_ref(&*wr.sg_list));
                outcome.map_or_else(|error| refuse(wr, bad, error), |()| 0)
            })
        }
    };
}

post_receives!(post_recv(Qp, recv));
post_receives!(post_srq_recv(Srq, queue));
