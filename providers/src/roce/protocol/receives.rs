//! Posted receives: those of one queue pair, or a shared queue.

use super::Notify;
use crate::contract::{EventKind, Sge};
use crate::heap::make_room_in_queue;
use std::collections::VecDeque;
use std::io;

/// A receive without its pieces.
#[derive(Clone, Copy)]
pub(super) struct Receive {
    pub(super) id: u64,
    pub(super) length: u32,
    pieces: u32,
}

pub(crate) struct Receives {
    pub(super) domain: u32,
    pub(super) max_pieces: u32,
    depth: u32,
    queue: VecDeque<Receive>,
    pieces: VecDeque<Sge>,
    /// How many of the queue may be taken. The others are staged.
    submitted: usize,
    /// It is 0 again after its event.
    pub(crate) limit: u32,
    /// Only a shared queue has events.
    notify: Option<Notify>,
}

impl Receives {
    pub(super) fn new(
        domain: u32,
        depth: u32,
        max_pieces: u32,
        notify: Option<Notify>,
    ) -> io::Result<Self> {
        let (queue, pieces) = Default::default();
        let mut receives =
            Self { domain, max_pieces, depth, queue, pieces, submitted: 0, limit: 0, notify };
        receives.resize(depth).map(|()| receives)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.notify.is_some()
    }

    pub(crate) fn posted(&self) -> u32 {
        self.queue.len() as u32
    }

    pub(crate) fn has_room(&self) -> bool {
        self.posted() < self.depth
    }

    /// `depth` is no less than what is posted.
    pub(crate) fn resize(&mut self, depth: u32) -> io::Result<()> {
        make_room_in_queue(&mut self.queue, depth as usize)?;
        make_room_in_queue(&mut self.pieces, (depth * self.max_pieces) as usize)?;
        self.depth = depth;
        Ok(())
    }

    #[inline]
    pub(crate) fn stage(&mut self, id: u64, length: u32, pieces: &[Sge]) {
        pieces.iter().for_each(|piece| self.pieces.push_back(*piece));
        self.queue.push_back(Receive { id, length, pieces: pieces.len() as u32 });
    }

    pub(super) fn submit(&mut self) {
        self.submitted = self.queue.len();
    }

    /// The oldest, whose pieces replace those of `list`.
    #[inline]
    pub(super) fn take(&mut self, list: &mut Vec<Sge>) -> Option<Receive> {
        self.submitted = self.submitted.checked_sub(1)?;
        let receive = self.queue.pop_front()?;
        list.clear();
        for _ in 0..receive.pieces {
            list.push(self.pieces.pop_front()?);
        }
        if self.submitted < self.limit as usize {
            self.limit = 0;
            self.notify.iter().for_each(|notify| notify(EventKind::SRQ_LIMIT_REACHED));
        }
        Some(receive)
    }

    /// Undoes [`Self::take`].
    pub(super) fn put_back(&mut self, receive: Receive, list: &[Sge]) {
        list.iter().rev().for_each(|piece| self.pieces.push_front(*piece));
        self.queue.push_front(receive);
        self.submitted += 1;
    }

    pub(super) fn clear(&mut self) {
        self.queue.clear();
        self.pieces.clear();
        self.submitted = 0;
    }
}
