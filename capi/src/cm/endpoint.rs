//! Endpoints: ids without a channel, which come resolved and with their queue pair.

use super::events::complete;
use super::{Id, id, queues};
use crate::abi::{self, AddrInfo, QpInitAttr};
use crate::boundary::{guard, invalid, set_errno, zero_or_minus_one};
use crate::object::{Handle, Public, field};
use crate::verbs::Pd;
use nix::errno::Errno;
use rdma_verbs::raw::cm::EventKind;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

const RESOLVE_MILLISECONDS: c_int = 2000;

/// Gives the endpoint to the program, or destroys it and keeps `errno`.
fn hand_over(id: Handle<Id>, is_ready: bool, result: &mut MaybeUninit<Handle<Id>>) -> c_int {
    if is_ready {
        result.write(id);
        return 0;
    }
    let errno = Errno::last_raw();
    destroy_ep(id);
    set_errno(errno);
    -1
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_ep")]
unsafe extern "C-unwind" fn create_ep(
    result: &mut MaybeUninit<Handle<Id>>,
    info: &AddrInfo,
    pd: Option<Handle<Pd>>,
    mut init: Option<&mut QpInitAttr>,
) -> c_int {
    let Ok(id) = guard(|| Id::create(None, ptr::null(), info.ai_port_space)) else { return -1 };
    if let Some(init) = &mut init {
        init.qp_type = info.ai_qp_type;
    }
    let (source, peer) = (info.ai_src_addr, info.ai_dst_addr);
    let is_ready = if info.ai_flags & abi::RAI_PASSIVE != 0 {
        field!(id, pd = pd);
        id.state.lock().template = init.map(|init| Public::new(*init));
        // SAFETY: it is the program's address.
        unsafe { id::bind_addr(id, source) == 0 }
    } else {
        // SAFETY: they are the program's addresses.
        let resolved = unsafe { id::resolve_addr(id, source, peer, RESOLVE_MILLISECONDS) };
        resolved == 0
            && id::resolve_route(id, RESOLVE_MILLISECONDS) == 0
            && init.is_none_or(|init| queues::create_qp(id, pd, init) == 0)
    };
    hand_over(id, is_ready, result)
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_get_request")]
extern "C-unwind" fn get_request(
    listener: Handle<Id>,
    result: &mut MaybeUninit<Handle<Id>>,
) -> c_int {
    const VERB: &str = "get_request";
    let check = || match listener.is_synchronous() {
        true => Ok(()),
        false => Err(invalid(VERB, "the listener has a channel; take its events from there")),
    };
    if complete(listener, check) != 0 {
        return -1;
    }
    let held = field!(listener, event);
    // SAFETY: `complete` has left the event with the listener.
    let event = unsafe { &mut *held };
    let kind = EventKind(event.public.event);
    let Some(id) = event.public.id.filter(|_| kind == EventKind::CONNECT_REQUEST) else {
        return zero_or_minus_one(|| Err(invalid(VERB, format_args!("the event is {kind:?}"))));
    };
    event.hand_to(id);
    field!(listener, event = ptr::null_mut());
    field!(id, event = held);
    // SAFETY: nothing changes the template.
    let template = listener.state.lock().template.as_ref().map(|init| unsafe { *init.as_ptr() });
    let pd = field!(listener, pd);
    hand_over(id, template.is_none_or(|mut init| queues::create_qp(id, pd, &mut init) == 0), result)
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_destroy_ep")]
extern "C" fn destroy_ep(id: Handle<Id>) {
    zero_or_minus_one(|| {
        let outcome = id.destroy_qp().and_then(|()| id.destroy_srq());
        Id::destroy(id);
        outcome
    });
}
