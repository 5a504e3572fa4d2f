#![allow(unsafe_code)]

use super::producer::{Producer, write_pieces};
use crate::contract::{RecvRing, Sge};
use crate::ring::Ring;
use rdma_verbs_sys::rxe::{self as abi, RecvWqe};

/// rxe's receive queue. The kernel looks at it when a packet arrives, so it has no doorbell.
pub struct RecvQueue {
    producer: Producer,
}

impl RecvQueue {
    pub(super) fn new(ring: Ring) -> Self {
        Self { producer: Producer::new(ring) }
    }

    pub(super) fn depth(&self) -> u32 {
        self.producer.ring.capacity()
    }

    pub(super) fn max_pieces(&self) -> u32 {
        self.producer.ring.room_after::<RecvWqe>() / size_of::<abi::Sge>() as u32
    }
}

impl RecvRing for RecvQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.producer.has_room()
    }

    #[inline(always)]
    unsafe fn stage(&mut self, id: u64, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the queue has room, so the slot is ours, and the piece limit is what it holds.
        self.producer.claim(|wqe: *mut RecvWqe| unsafe {
            (*wqe).wr_id = id;
            write_pieces(&raw mut (*wqe).dma, length, pieces);
        });
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.producer.publish();
        Ok(())
    }
}
