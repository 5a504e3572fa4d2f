//! Shared receive queues.

use super::{ContextHandle, Pd};
use crate::abi::{self, Opaque};
use crate::boundary::{guard, invalid, only_bits, unsupported, zero_or_errno};
use crate::lock::Mutex;
use crate::object::{Claim, Handle, Object};
use rdma_verbs::raw::{SharedRecvQueue, SharedRecvQueueHandle};
use rdma_verbs::{Result, Subject};
use std::ffi::c_int;
use std::mem::MaybeUninit;

pub type Srq = Object<abi::Srq, SrqBody>;

pub struct SrqBody {
    pub(super) queue: Mutex<SharedRecvQueue>,
    pub raw: SharedRecvQueueHandle,
    _pd: Claim,
}

/// As in the kernel, `srq_limit` counts only when the queue is modified.
pub fn create(pd: Handle<Pd>, srq_context: Opaque, attr: &mut abi::SrqAttr) -> Result<Handle<Srq>> {
    let queue = SharedRecvQueue::create(&pd, attr.max_wr, attr.max_sge)?;
    (attr.max_wr, attr.max_sge) = (queue.depth(), queue.pieces());
    let public =
        abi::Srq { context: pd.context.as_ptr(), srq_context, pd: Some(pd), ..Default::default() };
    let subject = Subject::SharedRecvQueue(queue.id());
    let body = SrqBody { raw: queue.handle(), queue: Mutex::new(queue), _pd: pd.claim() };
    Ok(pd.context.adopt(Some(subject), public, body))
}

pub fn create_extended(attr: &mut abi::SrqInitAttrEx) -> Result<Handle<Srq>> {
    const VERB: &str = "create_srq_ex";
    let known = abi::IBV_SRQ_INIT_ATTR_TYPE | abi::IBV_SRQ_INIT_ATTR_PD;
    only_bits(VERB, "comp_mask", attr.comp_mask.into(), known)?;
    if attr.comp_mask & abi::IBV_SRQ_INIT_ATTR_TYPE != 0 && attr.srq_type != abi::IBV_SRQT_BASIC {
        return Err(unsupported(VERB, "XRC and tag matching"));
    }
    let pd = attr.pd.filter(|_| attr.comp_mask & abi::IBV_SRQ_INIT_ATTR_PD != 0);
    create(pd.ok_or_else(|| invalid(VERB, "pd is missing"))?, attr.srq_context, &mut attr.attr)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: Handle<Pd>, init: &mut abi::SrqInitAttr) -> Option<Handle<Srq>> {
    guard(|| create(pd, init.srq_context, &mut init.attr)).ok()
}

pub extern "C" fn create_srq_ex(
    _: ContextHandle,
    attr: &mut abi::SrqInitAttrEx,
) -> Option<Handle<Srq>> {
    guard(|| create_extended(attr)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Handle<Srq>, attr: &mut abi::SrqAttr, mask: u32) -> c_int {
    zero_or_errno(|| {
        only_bits("modify_srq", "the mask", mask.into(), abi::IBV_SRQ_MAX_WR | abi::IBV_SRQ_LIMIT)?;
        if mask & abi::IBV_SRQ_MAX_WR != 0 {
            srq.queue.lock().resize(attr.max_wr)?;
            attr.max_wr = srq.raw.depth();
        }
        if mask & abi::IBV_SRQ_LIMIT != 0 {
            srq.raw.set_limit(attr.srq_limit)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Handle<Srq>, attr: &mut MaybeUninit<abi::SrqAttr>) -> c_int {
    zero_or_errno(|| {
        let (max_wr, max_sge, srq_limit) = (srq.raw.depth(), srq.raw.pieces(), srq.raw.limit()?);
        attr.write(abi::SrqAttr { max_wr, max_sge, srq_limit });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Handle<Srq>) -> c_int {
    zero_or_errno(|| srq.destroy("destroy_srq"))
}
