#![allow(unsafe_code)]

use super::producer::{Producer, Stamp, write_pieces};
use crate::contract::{RecvRing, Sge};
use rdma_verbs_sys::siw::{Rqe, flags};

/// siw's receive queue, shared or not. The driver looks at it when a message arrives.
pub struct RecvQueue {
    producer: Producer<Rqe>,
}

impl RecvQueue {
    pub(super) fn new(producer: Producer<Rqe>) -> Self {
        Self { producer }
    }
}

impl RecvRing for RecvQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.producer.has_room()
    }

    #[inline(always)]
    fn strands_work(&self) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn stage(&mut self, id: u64, _length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the queue has room, so the entry is ours, and the piece limit is what it holds.
        self.producer.claim(
            #[inline(always)]
            |entry| unsafe {
                (*entry).id = id;
                Stamp::new(flags::VALID, write_pieces((&raw mut (*entry).sge).cast(), pieces), 0)
            },
        );
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        self.producer.publish();
        Ok(())
    }
}
