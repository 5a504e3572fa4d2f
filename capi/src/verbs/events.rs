//! Asynchronous events.

use super::{Context, ContextHandle, Cq, Qp, Srq};
use crate::abi::{self, Opaque};
use crate::object::Handle;
use crate::wait::next_event;
use rdma_verbs::{Event, EventKind, Result, Subject};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

/// Passes over the events of objects that are being destroyed.
fn take_event(context: &Context) -> Result<Option<abi::AsyncEvent>> {
    fn opaque<T>(handle: Handle<T>) -> Opaque {
        handle.as_ptr().cast()
    }
    let objects = &context.objects;
    while let Some(Event { kind, subject, .. }) = context.raw.try_event()? {
        let element = match subject {
            Subject::CompletionQueue(_) => objects.report(subject).map(opaque::<Cq>),
            Subject::QueuePair(_) => objects.report(subject).map(opaque::<Qp>),
            Subject::SharedRecvQueue(_) => objects.report(subject).map(opaque::<Srq>),
            Subject::Port(port) => Some(port_element(port.into())),
            _ => Some(ptr::null()),
        };
        if let Some(element) = element {
            return Ok(Some(abi::AsyncEvent { element, event_type: kind.0 }));
        }
    }
    Ok(None)
}

/// The union of a pointer and an `int`, with the latter set.
fn port_element(port: c_int) -> Opaque {
    let mut bytes = [0; size_of::<usize>()];
    bytes[..size_of::<c_int>()].copy_from_slice(&port.to_ne_bytes());
    ptr::without_provenance(usize::from_ne_bytes(bytes))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: ContextHandle,
    event: &mut MaybeUninit<abi::AsyncEvent>,
) -> c_int {
    let fd = context.events.fd();
    let Ok(taken) = next_event(context.this.clone(), fd, take_event) else { return -1 };
    event.write(taken);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &abi::AsyncEvent) {
    let element = event.element;
    // SAFETY: the event's kind tells what it points to, and that waits for this acknowledgement.
    let unacknowledged = unsafe {
        match Subject::of(EventKind(event.event_type), 0) {
            Subject::CompletionQueue(_) => &(*element.cast::<Cq>()).unacknowledged,
            Subject::QueuePair(_) => &(*element.cast::<Qp>()).unacknowledged,
            Subject::SharedRecvQueue(_) => &(*element.cast::<Srq>()).unacknowledged,
            _ => return,
        }
    };
    unacknowledged.acknowledge(1);
}
