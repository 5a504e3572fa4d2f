//! A send queue: what goes out next, and what has to go again.
//!
//! Sequence numbers here have 64 bits, and never wrap. A packet carries the low 24.
#![allow(unsafe_code)]

use super::engine::Resources;
use super::memory::Local;
use super::queue_pair::Terms;
use super::requests::{Class, Request};
use super::window::Window;
use super::{NEVER, Nanos};
use crate::contract::{
    QueueLimits, SendFlags, SendHeader, SendOperation, Sge, Status, WorkCompletion,
};
use crate::soft::{HeldWork, Plan, Violation, Work};
use std::collections::VecDeque;

/// A stream asks for an acknowledgement once in this many packets.
const ACK_INTERVAL: u64 = 16;
/// What an unreliable queue sends before the port's other work gets a turn.
const TURN_BYTES: u32 = 112 << 10;

/// A packet, and the request that it belongs to.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    /// The request's place in the queue.
    index: usize,
    /// The request's first packet.
    first: u64,
    pub(super) psn: u64,
}

/// The wait for an answer.
#[derive(Default)]
pub(super) struct Wait {
    /// When the last progress or the last retry was, while packets are in flight.
    pub(super) since: Option<Nanos>,
    /// When the peer may have a receive again.
    pub(super) paused_until: Option<Nanos>,
    pub(super) probes: u32,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    /// It has gone back, so further signs of the same loss mean nothing.
    pub(super) has_rewound: bool,
}

pub(super) struct Requester {
    queue: HeldWork,
    depth: usize,
    /// How many of the queue may start. The others are staged.
    submitted: usize,
    /// In SQD, how many may still start.
    pub(super) draining: Option<usize>,
    pub(super) local: Local,
    /// The first packet of the oldest request.
    pub(super) head: u64,
    /// The oldest packet that has had no answer.
    pub(super) acked: u64,
    /// What goes out next.
    pub(super) next: Cursor,
    /// The first packet that has never gone out.
    pub(super) sent: u64,
    /// Where each fetch in flight ends.
    pub(super) fetches: VecDeque<u64>,
    pub(super) window: Window,
    pub(super) wait: Wait,
}

#[inline]
fn request(queue: &HeldWork, index: usize) -> Option<Request<'_>> {
    queue.get(index).map(|(held, pieces)| Request { work: &held.work, pieces })
}

impl Requester {
    pub(super) fn new(limits: QueueLimits, domain: u32, buffer: usize) -> std::io::Result<Self> {
        Ok(Self {
            queue: HeldWork::new(limits)?,
            depth: limits.send_depth as usize,
            submitted: 0,
            draining: None,
            local: Local::new(domain),
            head: 0,
            acked: 0,
            next: Cursor::default(),
            sent: 0,
            fetches: VecDeque::new(),
            window: Window::new(buffer),
            wait: Wait::default(),
        })
    }

    /// Drops every request, and begins again at this sequence number.
    pub(super) fn restart(&mut self, psn: u32, buffer: usize) {
        self.queue.clear();
        (self.submitted, self.draining) = (0, None);
        [self.head, self.acked, self.sent] = [psn.into(); 3];
        (self.window, self.wait) = (Window::new(buffer), Wait::default());
        self.rewind();
    }

    pub(super) fn has_room(&self, count: usize) -> bool {
        count <= self.depth - self.queue.len()
    }

    /// # Safety
    ///
    /// As for [`HeldWork::push`], and `length` is the sum of the pieces.
    #[inline]
    pub(super) unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: &[Sge]) {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.queue.push(Work { header, length, sequence: 0 }, pieces, Plan::default()) };
    }

    pub(super) fn submit(&mut self) {
        self.submitted = self.queue.len();
    }

    pub(super) fn start_drain(&mut self) {
        self.draining = Some(self.submitted);
    }

    /// The requests that could start and have not.
    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.draining.unwrap_or(self.submitted).saturating_sub(self.next.index)
    }

    /// The oldest request, and the way to its memory.
    #[inline]
    pub(super) fn oldest(&mut self) -> Option<(Request<'_>, &mut Local)> {
        Some((request(&self.queue, 0)?, &mut self.local))
    }

    /// Goes back to the oldest packet that has had no answer.
    pub(super) fn rewind(&mut self) {
        self.next = Cursor { index: 0, first: self.head, psn: self.acked };
        self.fetches.clear();
    }

    /// Ends the oldest request.
    #[inline]
    pub(super) fn complete(&mut self, status: Status, terms: &Terms, resources: &mut Resources) {
        let Some(Request { work, .. }) = request(&self.queue, 0) else { return };
        if status != Status::SUCCESS || work.has(SendFlags::SIGNALED) {
            let completion = WorkCompletion {
                id: work.header.id,
                status,
                opcode: work.opcode(),
                byte_len: work.length,
                qp_number: terms.number,
                ..WorkCompletion::default()
            };
            resources.cq(terms.send_cq).push(completion, false);
        }
        self.queue.pop();
        self.submitted -= 1;
        self.draining = self.draining.map(|left| left.saturating_sub(1));
        self.next.index = self.next.index.saturating_sub(1);
        self.head = self.acked;
    }

    /// Ends every submitted request: the oldest with `status`, and the others as flushed.
    pub(super) fn flush(&mut self, mut status: Status, terms: &Terms, resources: &mut Resources) {
        while self.submitted > 0 {
            self.complete(std::mem::replace(&mut status, Status::FLUSHED), terms, resources);
        }
        (self.wait, self.draining) = (Wait::default(), None);
    }

    /// Sends what may go now, and says whether more may. An error is the oldest request's.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<bool, Status> {
        let mut turn = 0;
        while self.unsent() > 0 && self.wait.paused_until.is_none() {
            if turn >= TURN_BYTES {
                return Ok(true);
            }
            match self.step(terms, resources) {
                Ok(Some(_)) if terms.is_reliable() => {}
                Ok(Some(payload)) => turn += payload.max(256),
                // A request fails only in its turn. Until then each answer leads here again.
                Err(status) if self.next.index == 0 => return Err(status),
                Ok(None) | Err(_) => break,
            }
        }
        Ok(false)
    }

    /// Sends the next packet if it may go, and gives about the length of its payload.
    #[inline]
    fn step(&mut self, terms: &Terms, resources: &mut Resources) -> Result<Option<u32>, Status> {
        let Cursor { index, first, psn } = self.next;
        let Some(current) = request(&self.queue, index) else { return Ok(None) };
        let (class, packet) = (current.class(), psn - first);
        if class == Class::Local {
            return self.run_local(terms, resources);
        }
        let payload = current.work.length.min(terms.mtu());
        let is_fenced = packet == 0 && current.work.has(SendFlags::FENCE);
        let end = first + current.part(terms, packet).1;
        if psn != self.acked && !self.window.admits(end - 1 - self.acked, payload)
            || is_fenced && !self.fetches.is_empty()
            || class == Class::Fetch && self.fetches.len() >= terms.initiator_depth.max(1).into()
        {
            return Ok(None);
        }
        let is_last = end == first + current.packets(terms);
        let goes_on = || {
            let follows =
                |next: Request<'_>| next.class() == Class::Push && !next.work.has(SendFlags::FENCE);
            self.window.admits(end - self.acked, payload)
                && (!is_last
                    || self.unsent() > 1 && request(&self.queue, index + 1).is_some_and(follows))
        };
        let wants_ack = terms.is_reliable()
            && (class == Class::Fetch || end.is_multiple_of(ACK_INTERVAL) || !goes_on());
        current.emit(
            packet,
            terms.header(psn as u32, wants_ack),
            (terms, &mut self.local),
            resources,
        )?;

        self.next = match is_last {
            true => Cursor { index: index + 1, first: end, psn: end },
            false => Cursor { index, first, psn: end },
        };
        if terms.is_reliable() {
            if class == Class::Fetch {
                self.fetches.push_back(end);
            }
            if wants_ack && psn >= self.sent {
                self.window.time(psn, resources.now);
            }
            self.wait.since.get_or_insert(resources.now);
            self.sent = self.sent.max(end);
        } else {
            (self.acked, self.sent) = (end, end);
            if is_last {
                self.complete(Status::SUCCESS, terms, resources);
            }
        }
        Ok(Some(payload))
    }

    /// Binds or invalidates a window, once all before it have ended.
    fn run_local(
        &mut self,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<Option<u32>, Status> {
        let (0, Some(oldest)) = (self.next.index, request(&self.queue, 0)) else { return Ok(None) };
        let keys = &mut resources.keys;
        match oldest.work.header.operation {
            SendOperation::Bind(binding) if !keys.bind(terms.domain, terms.number, &binding) => {
                return Err(Violation::Binding.at_requester());
            }
            SendOperation::Invalidate { key } if !keys.invalidate(terms.domain, key) => {
                return Err(Violation::Invalidation.at_requester());
            }
            _ => self.complete(Status::SUCCESS, terms, resources),
        }
        Ok(Some(0))
    }

    /// When [`Self::expire`] has something to do.
    #[inline]
    pub(super) fn deadline(&self, terms: &Terms) -> Nanos {
        let silence = || terms.ack_timeout.min(self.window.probe_delay(self.wait.probes));
        let timer = || self.wait.since.map_or(NEVER, |since| since.saturating_add(silence()));
        self.wait.paused_until.unwrap_or_else(timer)
    }

    /// Acts on a deadline that has passed.
    pub(super) fn expire(
        &mut self,
        terms: &Terms,
        resources: &mut Resources,
    ) -> Result<(), Status> {
        let (None, Some(since)) = (self.wait.paused_until.take(), self.wait.since) else {
            return Ok(());
        };
        let silence = resources.now - since;
        if silence < terms.ack_timeout {
            while self.window.probe_delay(self.wait.probes) <= silence {
                self.wait.probes += 1;
            }
            return self.probe(terms, resources);
        } else if self.wait.retries >= terms.retries {
            return Err(Status::RETRY_EXCEEDED);
        }
        self.wait.retries += 1;
        self.wait.since = Some(resources.now);
        self.window.collapse(self.acked, self.sent);
        self.rewind();
        Ok(())
    }

    /// Repeats the oldest and the newest packet in flight. The first fills the gap that a responder
    /// may be silent about, and the second then draws an answer that shows any other.
    fn probe(&mut self, terms: &Terms, resources: &mut Resources) -> Result<(), Status> {
        let (mut first, end) = (self.head, self.next.psn);
        for index in 0.. {
            let Some(current) = request(&self.queue, index).filter(|_| first < end) else { break };
            let after = first + current.packets(terms);
            let oldest = (index == 0).then_some(self.acked);
            let newest = (end <= after).then(|| first + current.part(terms, end - 1 - first).0);
            for psn in oldest.into_iter().chain(newest.filter(|psn| *psn > self.acked)) {
                let header = terms.header(psn as u32, true);
                match current.emit(psn - first, header, (terms, &mut self.local), resources) {
                    Err(status) if index == 0 => return Err(status),
                    _ => {}
                }
            }
            first = after;
        }
        Ok(())
    }
}
