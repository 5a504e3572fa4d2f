//! The posts of siw's plug-in, with the care that it and its driver need. They stand in the place of
//! the context's own functions, so that no other device pays for them.

use super::list::{Request, head};
use super::recv::PostRecv;
use super::send::PostSend;
use crate::contract::{LocalKey, Sge};
use rdma_verbs_sys::libibverbs as abi;
use std::ffi::{c_int, c_void};
use std::mem;

static NO_BYTES: Sge = Sge { address: 0, length: 0, key: LocalKey(0) };

/// The plug-in refuses a receive with no pieces, and the driver reads a send's first in any case.
///
/// # Safety
///
/// `first` starts a list of requests.
unsafe fn give_each_a_piece<W: Request>(first: *mut W) {
    let mut request = head(first);
    while !request.is_null() {
        // SAFETY: the caller vouches for the list.
        unsafe {
            if (*request).num_sge == 0 {
                ((*request).sg_list, (*request).num_sge) = ((&raw const NO_BYTES).cast(), 1);
            }
            request = (*request).next.cast_mut();
        }
    }
}

/// # Safety
///
/// `object` is one of libibverbs', which all start with their context.
unsafe fn table<'a, T>(object: *mut T) -> &'a abi::Ops {
    // SAFETY: the caller vouches for the object.
    unsafe { &(*object.cast::<*mut abi::Context>().read()).ops }
}

/// A send's post that survives the doorbell's SIGPIPE.
pub(super) fn guarded_post_send() -> PostSend {
    crate::siw::take_over_sigpipe();
    post_send
}

unsafe extern "C" fn post_send(
    qp: *mut abi::QpBase,
    first: *mut abi::SendWr,
    bad: *mut *mut abi::SendWr,
) -> c_int {
    // SAFETY: the arguments are those of the slot, which was checked when the queue was made.
    unsafe {
        give_each_a_piece(first);
        let post = mem::transmute::<abi::Opaque, PostSend>(table(qp).post_send);
        match crate::siw::expecting_sigpipe(|| post(qp, first, bad)) {
            // The doorbell's success hides that the ring took only part of the list.
            0 if !(*bad).is_null() => libc::ENOMEM,
            code => code,
        }
    }
}

pub(super) unsafe extern "C" fn post_recv<const SHARED: bool>(
    queue: *mut c_void,
    first: *mut abi::RecvWr,
    bad: *mut *mut abi::RecvWr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        give_each_a_piece(first);
        let slot = if SHARED { table(queue).post_srq_recv } else { table(queue).post_recv };
        mem::transmute::<abi::Opaque, PostRecv>(slot)(queue, first, bad)
    }
}
