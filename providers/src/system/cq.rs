//! Completion queues and their channels.

use super::Driver;
use super::object::{Object, Session, context_word, function, stop_blocking};
use crate::completions::{CompletionRing, Source, WITH_INVALIDATE};
use crate::contract::{self, CqRequest, Error, Native, NewCompletionQueue, Result, downcast};
use rdma_verbs_sys::libibverbs as abi;
use rdma_verbs_sys::uverbs::Wc;
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{mem, ptr};

type Poll = unsafe extern "C" fn(*mut abi::Cq, c_int, *mut Wc) -> c_int;
type Arm = unsafe extern "C" fn(*mut abi::Cq, c_int) -> c_int;

/// A plug-in may fail one poll for each bad entry.
const POLL_TRIES: usize = 16;

const _: () = assert!(size_of::<Wc>() == size_of::<abi::Wc>());

pub(super) struct CompletionChannel(Object<abi::Channel>);

impl CompletionChannel {
    pub(super) fn new(session: &Arc<Session>) -> Result<Self> {
        const VERB: &str = "create_comp_channel";
        // SAFETY: the two functions are a pair.
        let channel = Self(unsafe {
            let destroy = session.library.ibv_destroy_comp_channel;
            Object::new(
                session,
                VERB,
                |ibv| (ibv.ibv_create_comp_channel)(session.context),
                destroy,
            )
        }?);
        stop_blocking(VERB, channel.as_fd()).map(|()| channel)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel lives, and closes the descriptor only with itself.
        unsafe { BorrowedFd::borrow_raw((*self.0.pointer).fd) }
    }
}

impl contract::CompletionChannel for CompletionChannel {
    fn take_event(&self) -> Result<Option<u64>> {
        let (session, mut cq, mut token) = (&self.0.session, ptr::null_mut(), ptr::null());
        // SAFETY: the channel lives. A queue's destruction waits for the acknowledgement.
        unsafe {
            if !session.take("get_cq_event", |ibv| {
                (ibv.ibv_get_cq_event)(self.0.pointer, &raw mut cq, &raw mut token)
            })? {
                return Ok(None);
            }
            (session.library.ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(token.addr() as u64))
    }
}

pub(super) struct CompletionQueue {
    pub(super) object: Object<abi::Cq>,
    arm: Arm,
}

impl CompletionQueue {
    pub(super) fn create(
        session: &Arc<Session>,
        request: &CqRequest<'_>,
    ) -> Result<NewCompletionQueue> {
        const VERB: &str = "create_cq";
        let channel = request.channel.map(|channel| downcast::<CompletionChannel>(VERB, channel));
        let channel = channel.transpose()?.map_or(ptr::null_mut(), |channel| channel.0.pointer);
        let token = context_word(VERB, request.token)?;
        let (capacity, vector) = (request.capacity.cast_signed(), request.vector.cast_signed());
        // SAFETY: the two functions are a pair, and those are the types of the slots.
        let (object, arm, poll) = unsafe {
            let create = |ibv: &super::Library| {
                (ibv.ibv_create_cq)(session.context, capacity, token, channel, vector)
            };
            (
                Object::new(session, VERB, create, session.library.ibv_destroy_cq)?,
                function(VERB, session.table().req_notify_cq)?,
                function::<Poll>(VERB, session.table().poll_cq)?,
            )
        };
        let poll = if session.driver == Driver::Adapter { poll_adapter } else { poll };
        let source = Source::System(Poller { cq: object.pointer, poll, failure: None });
        let control = Self { object, arm };
        let capacity = control.capacity(request.capacity);
        Ok(NewCompletionQueue {
            ring: CompletionRing::filled_by(source, ring_for(capacity))
                .map_err(|cause| Error::os(VERB, cause))?,
            control: Box::new(control),
            capacity,
        })
    }

    fn capacity(&self, asked: u32) -> u32 {
        // SAFETY: the queue lives, and only a resize by the ring's owner changes the field.
        unsafe { (*self.object.pointer).cqe }.max(asked)
    }
}

/// A ring moves its entries down when it gets to its end. With room to spare, that is rare.
fn ring_for(capacity: u32) -> u32 {
    capacity.saturating_mul(2)
}

impl contract::CompletionQueue for CompletionQueue {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        // siw takes no receive for solicited.
        let solicited_only = solicited_only && self.object.session.driver != Driver::Siw;
        // SAFETY: the queue lives.
        let arm = |_: &_| unsafe { (self.arm)(self.object.pointer, solicited_only.into()) };
        self.object.session.call("req_notify_cq", arm)
    }

    fn resize(&self, ring: &mut CompletionRing, capacity: u32) -> Result<u32> {
        ring.check_fits(capacity)?;
        // SAFETY: the queue lives.
        self.object.session.call("resize_cq", |ibv| unsafe {
            (ibv.ibv_resize_cq)(self.object.pointer, capacity.cast_signed())
        })?;
        let capacity = self.capacity(capacity);
        if ring_for(capacity) > ring.private_capacity() {
            ring.resize_private(ring_for(capacity))?;
        }
        Ok(capacity)
    }

    fn native(&self) -> Native {
        NonNull::new(self.object.pointer.cast())
    }
}

/// Polls straight into a completion ring.
#[derive(Clone, Copy)]
pub(crate) struct Poller {
    cq: *mut abi::Cq,
    poll: Poll,
    /// What the first poll that failed returned.
    pub(crate) failure: Option<c_int>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Poller {}
// SAFETY: as above.
unsafe impl Sync for Poller {}

impl Poller {
    /// The number of completions that it has written, or a negative number after a failure.
    ///
    /// # Safety
    ///
    /// The queue lives, and `entries` has that much room.
    #[inline(always)]
    pub(crate) unsafe fn poll(self, entries: *mut Wc, room: usize) -> c_int {
        // SAFETY: the caller's contract is passed on.
        unsafe { (self.poll)(self.cq, room as c_int, entries) }
    }

    /// Polls until that succeeds. A queue that keeps failing is never polled again.
    ///
    /// # Safety
    ///
    /// As for [`poll`](Self::poll).
    pub(crate) unsafe fn poll_or_give_up(&mut self, entries: *mut Wc, room: usize) -> usize {
        // SAFETY: the caller's contract is passed on.
        let count = (0..POLL_TRIES).find_map(|_| self.note(unsafe { self.poll(entries, room) }));
        count.unwrap_or_else(|| {
            self.poll = poll_nothing;
            0
        })
    }

    /// The count of a poll that succeeded. A failure is remembered.
    pub(crate) fn note(&mut self, count: c_int) -> Option<usize> {
        count.try_into().inspect_err(|_| _ = self.failure.get_or_insert(count)).ok()
    }
}

extern "C" fn poll_nothing(_: *mut abi::Cq, _: c_int, _: *mut Wc) -> c_int {
    0
}

/// The ring has the kernel's flags, which rxe's plug-in passes on. An adapter's has libibverbs'.
unsafe extern "C" fn poll_adapter(cq: *mut abi::Cq, room: c_int, entries: *mut Wc) -> c_int {
    // SAFETY: the slot was checked when the queue was made, and the call writes that many entries.
    unsafe {
        let slot = (*(*cq).context.cast::<abi::Context>()).ops.poll_cq;
        let count = mem::transmute::<abi::Opaque, Poll>(slot)(cq, room, entries);
        for index in 0..count {
            let flags = &mut (*entries.add(index as usize)).wc_flags;
            let invalidated = if *flags & abi::IBV_WC_WITH_INV == 0 { 0 } else { WITH_INVALIDATE };
            *flags = *flags & !WITH_INVALIDATE | invalidated;
        }
        count
    }
}
