//! Completion queues.

use super::poll::{self, Poller};
use super::{Channel, ContextHandle};
use crate::abi::{self, Opaque};
use crate::boundary::{guard, only_bits, zero_or_errno};
use crate::lock::Mutex;
use crate::object::{Claim, Handle, Object, field, fresh_serial};
use rdma_verbs::raw::{CompletionQueue, CompletionQueueHandle, CqOptions};
use rdma_verbs::{Result, Subject};
use std::ffi::c_int;

/// `ibv_cq_ex` starts with the fields of `ibv_cq`, so every queue is an extended one.
pub type Cq = Object<abi::Cq, CqBody>;

pub struct CqBody {
    pub(super) poller: Mutex<Poller>,
    pub(super) raw: CompletionQueueHandle,
    channel: Option<Claim>,
}

pub fn create(
    context: ContextHandle,
    capacity: u32,
    cq_context: Opaque,
    channel: Option<Handle<Channel>>,
    vector: u32,
) -> Result<Handle<Cq>> {
    let mut options = CqOptions::default();
    options.channel = channel.map(|channel| channel.raw.clone());
    (options.token, options.vector) = (fresh_serial(), vector);
    let queue = CompletionQueue::create_with(&context.raw, capacity, &options)?;
    let public = abi::Cq {
        context: context.as_ptr(),
        channel,
        cq_context,
        cqe: queue.capacity(),
        ..poll::extended_calls()
    };
    let body = CqBody {
        raw: queue.handle(),
        poller: Mutex::new(Poller::new(queue)),
        channel: channel.map(|channel| channel.claim()),
    };
    Ok(context.adopt(Some(Subject::CompletionQueue(options.token)), public, body))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: ContextHandle,
    capacity: u32,
    cq_context: Opaque,
    channel: Option<Handle<Channel>>,
    vector: u32,
) -> Option<Handle<Cq>> {
    guard(|| create(context, capacity, cq_context, channel, vector)).ok()
}

pub extern "C" fn create_cq_ex(
    context: ContextHandle,
    attr: &abi::CqInitAttr,
) -> Option<Handle<Cq>> {
    const VERB: &str = "create_cq_ex";
    let create = || {
        only_bits(VERB, "wc_flags", attr.wc_flags, abi::IBV_WC_STANDARD_FLAGS)?;
        only_bits(VERB, "comp_mask", attr.comp_mask.into(), abi::IBV_CQ_INIT_ATTR_MASK_FLAGS)?;
        if attr.comp_mask != 0 {
            only_bits(VERB, "flags", attr.flags.into(), abi::IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
        }
        create(context, attr.cqe, attr.cq_context, attr.channel, attr.comp_vector)
    };
    guard(create).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Handle<Cq>, capacity: u32) -> c_int {
    zero_or_errno(|| {
        let mut poller = cq.poller.lock();
        poller.queue.resize(capacity)?;
        field!(cq, cqe = cq.raw.capacity());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Handle<Cq>) -> c_int {
    zero_or_errno(|| cq.destroy("destroy_cq"))
}

pub extern "C" fn req_notify_cq(cq: Handle<Cq>, solicited_only: c_int) -> c_int {
    zero_or_errno(|| match (&cq.channel, solicited_only) {
        (None, _) => Ok(()),
        (_, 0) => cq.raw.arm(),
        _ => cq.raw.arm_solicited(),
    })
}
