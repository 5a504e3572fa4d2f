//! Event channels, and the steps that an id takes by itself when an event comes.

use super::{Id, connect};
use crate::abi;
use crate::boundary::{explain, guard, or_null, set_errno, zero_or_minus_one};
use crate::object::{Handle, Public, field};
use crate::wait::next_event;
use rdma_verbs::Result;
use rdma_verbs::raw::cm::{self, EventChannel, EventKind};
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::{Arc, Weak};

/// The raw descriptor is an epoll, whose `O_NONBLOCK` is the program's to set.
#[repr(C)]
pub struct Channel {
    public: Public<abi::EventChannel>,
    pub(super) raw: EventChannel,
    this: Weak<Self>,
}

impl Channel {
    fn new() -> Result<Arc<Self>> {
        let raw = EventChannel::new()?;
        let public = Public::new(abi::EventChannel { fd: raw.as_fd().as_raw_fd() });
        Ok(Arc::new_cyclic(|this| Self { public, raw, this: this.clone() }))
    }

    /// The program's channel, or else a new one and its owner, which the id keeps.
    pub(super) fn or_own(given: Option<Handle<Self>>) -> Result<(Handle<Self>, Option<Arc<Self>>)> {
        if let Some(given) = given {
            return Ok((given, None));
        }
        let own = Self::new()?;
        Ok((own.handle(), Some(own)))
    }

    fn handle(&self) -> Handle<Self> {
        // SAFETY: it is used while the program, or the id that owns it, keeps the channel.
        unsafe { Handle::to(&self.this.upgrade().expect("it is in use")) }
    }

    /// Passes over the events of ids that are being destroyed.
    fn take_event(&self) -> Result<Option<*mut Event>> {
        while let Some(event) = self.raw.try_event()? {
            if let Some(owner) = Id::report(event.key) {
                match self.process(owner, event) {
                    Some(event) => return Ok(Some(Box::into_raw(event))),
                    None => owner.unacknowledged.acknowledge(1),
                }
            }
        }
        Ok(None)
    }

    fn process(&self, owner: Handle<Id>, event: cm::Event) -> Option<Box<Event>> {
        let cm::Event { mut kind, mut status, parameters, request, .. } = event;
        let mut public = abi::CmEvent { id: Some(owner), ..Default::default() };
        if let Some(request) = request {
            (public.id, public.listen_id) =
                (Some(self.admit(owner, request, &parameters)?), Some(owner));
        }
        let step = match kind {
            EventKind::ADDR_RESOLVED => owner.refresh().map_err(|e| (e, EventKind::ADDR_ERROR)),
            EventKind::ROUTE_RESOLVED => owner.refresh().map_err(|e| (e, EventKind::ROUTE_ERROR)),
            EventKind::CONNECT_RESPONSE if field!(owner, qp).is_some() => {
                kind = EventKind::ESTABLISHED;
                connect::confirm(&owner).map_err(|e| (e, EventKind::CONNECT_ERROR))
            }
            EventKind::REJECTED => owner.fail_qp().map_err(|e| (e, kind)),
            _ => Ok(()),
        };
        if let Err((error, failed)) = step {
            explain(&error);
            (kind, status) = (failed, -error.errno());
        }
        let bytes = &parameters.private_data;
        (public.event, public.status) = (kind.0, status);
        public.param.conn = abi::ConnParam {
            private_data: if bytes.is_empty() { ptr::null() } else { bytes.as_ptr() },
            private_data_len: bytes.len() as u8,
            responder_resources: parameters.responder_depth,
            initiator_depth: parameters.initiator_depth,
            flow_control: parameters.flow_control.into(),
            retry_count: parameters.retries,
            rnr_retry_count: parameters.rnr_retries,
            srq: parameters.shared_receives.into(),
            qp_num: parameters.qp_number,
        };
        Some(Box::new(Event { public, owner, _private_data: parameters.private_data }))
    }

    /// Makes the id of a request, or refuses the request.
    fn admit(
        &self,
        listener: Handle<Id>,
        raw: cm::Id,
        terms: &cm::Parameters,
    ) -> Option<Handle<Id>> {
        let id = Id::adopt(raw, self.handle(), field!(listener, context));
        id.state.lock().request = Some(terms.clone());
        let moved = if listener.is_synchronous() { id.migrate(None) } else { Ok(()) };
        if let Err(error) = moved.and_then(|()| id.refresh()) {
            explain(error);
            Id::destroy(id);
            return None;
        }
        Some(id)
    }
}

#[repr(C)]
pub struct Event {
    pub(super) public: abi::CmEvent,
    /// The id that waits for the acknowledgement. For a request, that is the listener.
    owner: Handle<Id>,
    _private_data: Vec<u8>,
}

impl Event {
    /// Passes the wait for the acknowledgement to another id.
    pub(super) fn hand_to(&mut self, id: Handle<Id>) {
        id.unacknowledged.add();
        std::mem::replace(&mut self.owner, id).unacknowledged.acknowledge(1);
    }
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_event_channel")]
extern "C" fn create_event_channel() -> *mut Channel {
    or_null(|| Ok(Arc::into_raw(Channel::new()?).cast_mut()))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_destroy_event_channel")]
extern "C" fn destroy_event_channel(channel: Handle<Channel>) {
    zero_or_minus_one(|| {
        // SAFETY: this is the reference that `create_event_channel` left to C.
        drop(unsafe { Arc::from_raw(channel.as_ptr()) });
        Ok(())
    });
}

fn wait(channel: Handle<Channel>) -> Result<*mut Event, c_int> {
    let fd = field!(channel, fd);
    next_event(channel.this.clone(), fd, Channel::take_event)
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_get_cm_event")]
extern "C-unwind" fn get_cm_event(
    channel: Handle<Channel>,
    event: &mut MaybeUninit<*mut Event>,
) -> c_int {
    let Ok(taken) = wait(channel) else { return -1 };
    event.write(taken);
    0
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_ack_cm_event")]
extern "C" fn ack_cm_event(event: Option<Box<Event>>) -> c_int {
    let Some(event) = event else {
        set_errno(libc::EINVAL);
        return -1;
    };
    let owner = event.owner;
    drop(event);
    owner.unacknowledged.acknowledge(1);
    0
}

/// Acknowledges the event that an id without a channel keeps from its last call.
pub(super) fn release_event(id: Handle<Id>) {
    let event = field!(id, event);
    if !event.is_null() {
        field!(id, event = ptr::null_mut());
        // SAFETY: it came from `take_event`, and the id owned it.
        ack_cm_event(Some(unsafe { Box::from_raw(event) }));
    }
}

/// Starts something. An id without a channel then waits for its next event, and keeps that.
pub(super) fn complete(id: Handle<Id>, start: impl Copy + FnOnce() -> Result<()>) -> c_int {
    // Another thread may destroy an id with a channel as soon as the event has come.
    let own_channel = field!(id, channel).filter(|_| id.is_synchronous());
    if guard(start).is_err() {
        return -1;
    }
    let Some(channel) = own_channel else { return 0 };
    release_event(id);
    let Ok(event) = wait(channel) else { return -1 };
    field!(id, event = event);
    // SAFETY: the id owns it now.
    let abi::CmEvent { event: kind, status, .. } = unsafe { (*event).public };
    if status == 0 {
        return 0;
    }
    set_errno(if kind == EventKind::REJECTED.0 {
        libc::ECONNREFUSED
    } else {
        status.saturating_abs()
    });
    -1
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_event_str")]
extern "C" fn event_str(kind: u32) -> *const c_char {
    macro_rules! names {
        ($($name:ident)*) => { [$(concat!("RDMA_CM_EVENT_", stringify!($name), "\0")),*] };
    }
    const NAMES: [&str; 16] = names! {
        ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST CONNECT_RESPONSE
        CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL MULTICAST_JOIN
        MULTICAST_ERROR ADDR_CHANGE TIMEWAIT_EXIT
    };
    const UNKNOWN: &CStr = c"UNKNOWN EVENT";
    NAMES.get(kind as usize).map_or(UNKNOWN.as_ptr(), |name| name.as_ptr().cast())
}
