//! Posting. No method here allocates, locks or makes an indirect call on its usual path.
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
}
