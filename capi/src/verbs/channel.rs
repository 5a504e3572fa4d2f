//! Completion channels and their events.

use super::{Context, ContextHandle, Cq};
use crate::abi::{self, Opaque};
use crate::boundary::{guard, zero_or_errno};
use crate::object::{Handle, Object, field};
use crate::wait::{Mirror, next_event};
use rdma_verbs::raw::CompletionChannel;
use rdma_verbs::{Result, Subject};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

pub type Channel = Object<abi::Channel, Arc<ChannelBody>>;

pub struct ChannelBody {
    mirror: Mirror,
    pub raw: CompletionChannel,
    context: Weak<Context>,
}

pub fn create(context: ContextHandle) -> Result<Handle<Channel>> {
    let raw = CompletionChannel::create(&context.raw)?;
    let mirror = Mirror::of("create_comp_channel", raw.as_fd())?;
    let public = abi::Channel { context: context.as_ptr(), fd: mirror.fd(), refcnt: 0 };
    let body = ChannelBody { mirror, raw, context: context.this.clone() };
    Ok(context.adopt(None, public, Arc::new(body)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: ContextHandle) -> Option<Handle<Channel>> {
    guard(|| create(context)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> c_int {
    zero_or_errno(|| channel.destroy("destroy_comp_channel"))
}

/// Passes over the events of queues that are being destroyed.
fn take_event(channel: &ChannelBody) -> Result<Option<Handle<Cq>>> {
    while let Some(context) = channel.context.upgrade()
        && let Some(token) = channel.raw.try_event()?
    {
        if let Some(cq) = context.objects.report(Subject::CompletionQueue(token)) {
            return Ok(Some(cq));
        }
    }
    Ok(None)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Handle<Channel>,
    cq: &mut MaybeUninit<Handle<Cq>>,
    cq_context: &mut MaybeUninit<Opaque>,
) -> c_int {
    let fd = channel.mirror.fd();
    let Ok(found) = next_event(Arc::downgrade(&channel), fd, take_event) else { return -1 };
    cq.write(found);
    cq_context.write(field!(found, cq_context));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Handle<Cq>, events: u32) {
    cq.unacknowledged.acknowledge(events);
}
