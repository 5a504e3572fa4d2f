//! Reaching memory that is not in the peer's arena: by the kernel's copy between processes or,
//! where that is forbidden and for atomics, through the peer's agent.
#![allow(unsafe_code)]

use super::copy::{Action, at, copy};
use super::layout::BOUNCE_BYTES;
use super::link::Link;
use super::peer::{Peer, SILENCE, Stop};
use crate::contract::Sge;
use crate::soft::Stretch;
use std::io;
use std::sync::atomic::Ordering;

/// The request that is in the peer's mailbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Errand {
    None,
    /// The agent has not been told yet.
    Written,
    Sent,
    /// Its request has been given up. Nothing else goes to the peer until it is answered.
    Abandoned,
}

impl Peer {
    /// Goes on with a stretch from `moved`.
    ///
    /// # Safety
    ///
    /// As for [`Peer::transfer`], and the range has been admitted.
    #[inline(never)]
    pub(super) unsafe fn transfer_foreign(
        &mut self,
        action: Action,
        stretch: Stretch,
    ) -> Result<(), Stop> {
        while let Some(left @ 1..) = (stretch.offset + stretch.far.length).checked_sub(self.moved) {
            let done = u64::from(stretch.far.length - left);
            let (local, far) = (
                at(stretch.local + done),
                Sge { address: stretch.far.address + done, length: left, ..stretch.far },
            );
            let by_kernel = self.errand == Errand::None
                && !action.is_atomic()
                && !self.link.copy_forbidden.load(Ordering::Relaxed);
            // SAFETY: the caller vouches for both ranges.
            self.moved += unsafe {
                if by_kernel {
                    self.link.copy_by_kernel(action, local, self.owners_address(far.address), left)
                } else {
                    self.delegate(action, local, far)
                }
            }?;
        }
        Ok(())
    }

    /// Whether the agent carried out the errand. Nothing else may happen to the request before it answers.
    pub(super) fn await_errand(&mut self) -> Result<bool, Stop> {
        let number = self.visitor.qp_number;
        match self.errand {
            Errand::Written if self.link.knock(number) => self.errand = Errand::Sent,
            // The first knock may not have been sent.
            Errand::Abandoned => _ = self.link.knock(number),
            _ => {}
        }
        self.block.mailbox.outcome().ok_or(Stop::Delegated)
    }

    unsafe fn delegate(&mut self, action: Action, local: *mut u8, far: Sge) -> Result<u32, Stop> {
        let far = Sge { length: far.length.min(BOUNCE_BYTES), ..far };
        if self.errand == Errand::None {
            if action.is_outgoing() {
                // SAFETY: the length is within both ranges, and the bounce buffer is ours.
                unsafe { copy(local, self.block.bounce(), far.length as usize) };
            }
            self.block.mailbox.ask(self.door, action, far);
            (self.errand, self.errand_bytes) = (Errand::Written, far.length);
        }
        let done = self.await_errand()?;
        self.errand = Errand::None;
        if !done {
            return Err(Stop::Broke(action.violation()));
        }
        if !action.is_outgoing() {
            // SAFETY: as above; the answer has handed the bounce buffer back.
            unsafe { copy(self.block.bounce(), local, far.length as usize) };
        }
        Ok(self.errand_bytes)
    }
}

impl Link {
    /// Returns the bytes moved, which are none if the kernel forbids it.
    ///
    /// # Safety
    ///
    /// The local range is the device's.
    pub(super) unsafe fn copy_by_kernel(
        &self,
        action: Action,
        local: *mut u8,
        far: u64,
        length: u32,
    ) -> Result<u32, Stop> {
        let range =
            |start: *mut u8, length| libc::iovec { iov_base: start.cast(), iov_len: length };
        let length = length as usize;
        // The kernel takes ranges in order, so the end of a write lands last.
        let body = if action == Action::Write { length.saturating_sub(8) } else { 0 };
        let start = at(far);
        let remote = [range(start, body), range(start.wrapping_add(body), length - body)];
        let call =
            if action.is_outgoing() { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the caller vouches for the local range, and the kernel checks the other.
        let copied = self.pid.map(|pid| unsafe {
            call(pid.as_raw_pid(), &range(local, length), 1, remote.as_ptr(), 2, 0)
        });
        match (copied, io::Error::last_os_error().raw_os_error()) {
            (Some(copied @ 1..), _) => Ok(copied as u32),
            (Some(_), Some(libc::ESRCH)) => Err(SILENCE),
            (Some(_), Some(libc::EFAULT)) => Err(Stop::Broke(action.violation())),
            _ => {
                self.copy_forbidden.store(true, Ordering::Relaxed);
                Ok(0)
            }
        }
    }
}
