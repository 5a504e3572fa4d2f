//! Posting. No method here allocates, locks or makes an indirect call on its usual path, but for
//! the call into libibverbs.
#![allow(unsafe_code)]

use super::{SendFlags, SendOperation, Sge};

/// A send request without its pieces.
#[derive(Clone, Copy, Debug)]
pub struct SendHeader {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub operation: SendOperation,
    /// How to do it.
    pub flags: SendFlags,
}

/// The posting end of a send queue.
pub trait SendRing {
    /// Whether one more request fits.
    fn has_room(&mut self) -> bool;

    /// Whether `count` more requests fit. A ring that cannot tell says yes.
    fn has_room_for(&mut self, _count: usize) -> bool {
        true
    }

    /// Whether a request that is posted in the error state may never complete, even if the queue
    /// pair is moved there again. Such a device has [`ERROR_IS_FINAL`](super::Features::ERROR_IS_FINAL).
    #[inline(always)]
    fn strands_work(&self) -> bool {
        false
    }

    /// Writes a request. The device may start on it, but completes it only after [`submit`](Self::submit).
    ///
    /// # Safety
    ///
    /// - The queue has room: `has_room` said so, or fewer requests than its depth are staged or
    ///   have a completion yet to be polled.
    /// - `length` is the sum of the pieces. They keep to the queue's piece limit or, if inline, to
    ///   its inline limit, and then they are readable during this call.
    /// - The device may use the pieces until the request completes or the queue pair is destroyed.
    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>);

    /// Hands every staged request to the device, with one doorbell.
    ///
    /// After an error, which is an errno, the requests still belong to the device.
    fn submit(&mut self) -> Result<(), i32>;

    /// Stages and submits one request in a single step, if this ring has a cheaper way for that.
    ///
    /// # Safety
    ///
    /// As for [`stage`](Self::stage), but for the room, whose lack is a refusal with `ENOMEM`.
    #[inline(always)]
    unsafe fn post_alone(
        &mut self,
        _header: SendHeader,
        _pieces: &[Sge],
    ) -> Option<Result<(), i32>> {
        None
    }

    /// After a failed post: forgets the requests that the device did not take after all, which are
    /// the last ones, and counts them. Only a library beneath the ring refuses any.
    #[inline(always)]
    fn withdraw_refused(&mut self) -> usize {
        0
    }

    /// After a failed submit: makes those requests complete instead. They are flushed with their queue
    /// pair or, on a shared queue, go with the next submit.
    ///
    /// # Safety
    ///
    /// The last post was a [`submit`](Self::submit).
    #[inline(always)]
    unsafe fn flush_refused(&mut self) {}
}

/// The posting end of a receive queue.
pub trait RecvRing {
    /// Whether one more receive fits.
    fn has_room(&mut self) -> bool;

    /// As [`SendRing::strands_work`].
    #[inline(always)]
    fn strands_work(&self) -> bool {
        false
    }

    /// Writes a receive, which the device does not see before [`submit`](Self::submit).
    ///
    /// # Safety
    ///
    /// As for [`SendRing::stage`].
    unsafe fn stage(&mut self, id: u64, length: u32, pieces: impl Iterator<Item = Sge>);

    /// Hands every staged receive to the device. Errors are as for [`SendRing::submit`].
    fn submit(&mut self) -> Result<(), i32>;

    /// As [`SendRing::post_alone`].
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(always)]
    unsafe fn post_alone(&mut self, _id: u64, _pieces: &[Sge]) -> Option<Result<(), i32>> {
        None
    }

    /// As [`SendRing::withdraw_refused`].
    #[inline(always)]
    fn withdraw_refused(&mut self) -> usize {
        0
    }

    /// As [`SendRing::flush_refused`].
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(always)]
    unsafe fn flush_refused(&mut self) {}
}
