//! Open devices, and the tables through which the header's inline functions call.

use super::{DeviceHandle, cq, poll, post, qp, query, srq, window};
use crate::abi::{self, Opaque};
use crate::boundary::{explains, guard, zero_or_minus_one};
use crate::object::{Public, Register};
use crate::wait::Mirror;
use rdma_verbs::Result;
use std::ffi::c_int;
use std::mem::offset_of;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

#[repr(C)]
pub struct Context {
    public: Public<abi::ExtendedContext>,
    pub objects: Register,
    pub events: Mirror,
    pub raw: rdma_verbs::Context,
    pub this: Weak<Self>,
}

/// A pointer to the `ibv_context` inside a live [`Context`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(NonNull<abi::Context>);

const INSIDE: usize = offset_of!(abi::ExtendedContext, context);

// SAFETY: it is a shared reference to a `Context`.
unsafe impl Send for ContextHandle {}
// SAFETY: as above.
unsafe impl Sync for ContextHandle {}

impl ContextHandle {
    pub fn as_ptr(self) -> Opaque {
        self.0.as_ptr().cast()
    }

    pub fn close(self) {
        self.objects.clear();
        // SAFETY: this is the reference that `open` left to C.
        drop(unsafe { Arc::from_raw(self.whole()) });
    }

    fn whole(self) -> *const Context {
        self.as_ptr().wrapping_byte_sub(INSIDE).cast()
    }
}

impl Deref for ContextHandle {
    type Target = Context;

    fn deref(&self) -> &Context {
        // SAFETY: C does not use a context that it has closed.
        unsafe { &*self.whole() }
    }
}

impl Context {
    pub fn open(device: DeviceHandle) -> Result<ContextHandle> {
        let raw = device.raw.open()?;
        let events = Mirror::of("open_device", raw.event_fd()?)?;
        let public = Public::new(describe(device, &raw, &events));
        let objects = Register::default();
        let context =
            Arc::new_cyclic(|this| Self { public, objects, events, raw, this: this.clone() });
        let handle = context.handle();
        // `close` takes it back.
        let _ = Arc::into_raw(context);
        Ok(handle)
    }

    pub fn handle(&self) -> ContextHandle {
        let inside = self.this.as_ptr().wrapping_byte_add(INSIDE).cast_mut().cast();
        ContextHandle(NonNull::new(inside).expect("it lies in an Arc"))
    }
}

/// An inline function answers EOPNOTSUPP for a slot that is null.
fn describe(
    device: DeviceHandle,
    raw: &rdma_verbs::Context,
    events: &Mirror,
) -> abi::ExtendedContext {
    let ops = abi::Ops {
        _compat_query_device: query::ibv_query_device as Opaque,
        _compat_query_port: query::ibv_query_port as Opaque,
        alloc_mw: window::alloc_mw as Opaque,
        bind_mw: window::bind_mw as Opaque,
        dealloc_mw: window::dealloc_mw as Opaque,
        poll_cq: if explains() {
            poll::poll_and_explain as Opaque
        } else {
            poll::poll_cq as Opaque
        },
        req_notify_cq: cq::req_notify_cq as Opaque,
        post_srq_recv: post::post_srq_recv as Opaque,
        post_send: post::post_send as Opaque,
        post_recv: post::post_recv as Opaque,
        ..Default::default()
    };
    abi::ExtendedContext {
        query_port: query::query_port as Opaque,
        query_device_ex: query::query_device_ex as Opaque,
        create_cq_ex: cq::create_cq_ex as Opaque,
        create_qp_ex: qp::create_qp_ex as Opaque,
        create_srq_ex: srq::create_srq_ex as Opaque,
        sz: size_of::<abi::ExtendedContext>(),
        context: abi::Context {
            device: Some(device),
            ops,
            // It takes no commands, but programs duplicate it before they ask to import a device.
            cmd_fd: events.fd(),
            async_fd: events.fd(),
            num_comp_vectors: raw.capabilities().completion_vectors.cast_signed(),
            abi_compat: usize::MAX,
            ..Default::default()
        },
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: DeviceHandle) -> Option<ContextHandle> {
    guard(|| Context::open(device)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: ContextHandle) -> c_int {
    zero_or_minus_one(|| {
        context.close();
        Ok(())
    })
}
