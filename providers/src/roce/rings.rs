//! The posting ends. The queues themselves are the engine's.
#![allow(unsafe_code)]

use super::driver::Driver;
use crate::contract::{LocalKey, QueueLimits, RecvRing, SendFlags, SendHeader, SendRing, Sge};
use crate::queues::{AnyRecvRing, AnySendRing, gather};
use std::sync::Arc;

pub(super) struct SendQueue {
    driver: Arc<Driver>,
    number: u32,
    /// The request that is being staged: its list, which no caller's code is run for under the lock.
    pieces: Vec<Sge>,
    inline: Box<[u8]>,
}

impl SendQueue {
    pub(super) fn boxed(driver: Arc<Driver>, number: u32, limits: QueueLimits) -> AnySendRing {
        let pieces = Vec::with_capacity(limits.send_pieces as usize);
        let inline = vec![0; limits.inline_bytes as usize].into();
        AnySendRing::Boxed(Box::new(Self { driver, number, pieces, inline }))
    }
}

impl SendRing for SendQueue {
    fn has_room(&mut self) -> bool {
        self.has_room_for(1)
    }

    fn has_room_for(&mut self, count: usize) -> bool {
        self.driver.lock().engine.has_room(self.number, count)
    }

    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>) {
        self.pieces.clear();
        if header.flags.contains(SendFlags::INLINE) {
            // SAFETY: inline pieces are readable, and keep to the inline limit.
            unsafe { gather(pieces, self.inline.as_mut_ptr()) };
            self.pieces.push(Sge::new(self.inline.as_ptr(), length, LocalKey::default()));
        } else {
            pieces.for_each(|piece| self.pieces.push(piece));
        }
        // SAFETY: the caller's contract is passed on, and inline data is one piece now.
        unsafe { self.driver.lock().engine.stage(self.number, header, length, &self.pieces) };
    }

    fn submit(&mut self) -> Result<(), i32> {
        self.driver.submit(self.number);
        Ok(())
    }
}

pub(super) struct RecvQueue {
    driver: Arc<Driver>,
    id: u32,
    /// Its queue pair, unless it is shared.
    owner: Option<u32>,
    pieces: Vec<Sge>,
}

impl RecvQueue {
    pub(super) fn boxed(
        driver: Arc<Driver>,
        id: u32,
        owner: Option<u32>,
        pieces: u32,
    ) -> AnyRecvRing {
        let pieces = Vec::with_capacity(pieces as usize);
        AnyRecvRing::Boxed(Box::new(Self { driver, id, owner, pieces }))
    }
}

impl RecvRing for RecvQueue {
    fn has_room(&mut self) -> bool {
        self.driver.lock().engine.receives(self.id).has_room()
    }

    unsafe fn stage(&mut self, id: u64, length: u32, pieces: impl Iterator<Item = Sge>) {
        self.pieces.clear();
        pieces.for_each(|piece| self.pieces.push(piece));
        self.driver.lock().engine.stage_receive(self.id, id, length, &self.pieces);
    }

    fn submit(&mut self) -> Result<(), i32> {
        self.driver.lock().engine.submit_receives(self.id, self.owner);
        Ok(())
    }
}
