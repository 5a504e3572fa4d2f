//! The loops of `lat`, which has one lane.
//!
//! The answer to a message is posted first. All else happens while that answer is on its way.

use super::memory::mark;
use super::options::WORD;
use super::post::{SEND, WRITE};
use super::round::Round;
use crate::link::Role;
use anyhow::Result;
use rdma_verbs::{Opcode, Region};

impl Round<'_> {
    #[inline(never)]
    pub fn bounce_sends<const INLINE: bool>(&mut self) -> Result<()> {
        let last = self.first + self.count;
        if self.role == Role::Client {
            self.requests.post::<SEND, INLINE>(&mut self.end.lanes[0], 1)?;
            self.stopwatch.lap();
        }
        for message in self.first..last {
            let handle = self.await_send::<INLINE>()?;
            let lane = &mut self.end.lanes[0];
            if lane.posted < last {
                self.requests.post::<SEND, INLINE>(lane, 1)?;
            }
            self.stopwatch.lap();
            self.requests.offer(lane, handle, last)?;
            self.spinner.progress(message + 1);
        }
        self.reap_until::<INLINE>(self.end.depths.send)
    }

    #[inline(never)]
    pub fn bounce_writes<const INLINE: bool>(&mut self) -> Result<()> {
        let last = self.first + self.count;
        if self.role == Role::Client {
            self.post_marked::<INLINE>()?;
            self.stopwatch.lap();
        }
        for message in self.first..last {
            self.reap_until::<INLINE>(1)?;
            self.await_write::<INLINE>(message)?;
            if self.end.lanes[0].posted < last {
                self.post_marked::<INLINE>()?;
            }
            self.stopwatch.lap();
            self.spinner.progress(message + 1);
        }
        self.reap_until::<INLINE>(self.end.depths.send)
    }

    #[inline(never)]
    pub fn fetch_in_turn<const OP: u8>(&mut self) -> Result<()> {
        self.stopwatch.lap();
        for message in self.first..self.first + self.count {
            self.requests.post::<OP, false>(&mut self.end.lanes[0], 1)?;
            self.reap_until::<false>(self.end.depths.send)?;
            self.stopwatch.lap();
            self.spinner.progress(message + 1);
        }
        Ok(())
    }

    /// Waits for the peer's message, and for room to answer it.
    #[inline(always)]
    fn await_send<const INLINE: bool>(&mut self) -> Result<Region> {
        let handle = 'received: loop {
            for completion in self.end.cq.poll() {
                let length = completion.result()?;
                if completion.opcode() == Opcode::RECV {
                    break 'received self.requests.accept(completion, length)?;
                }
                self.requests.retire::<INLINE>(&mut self.end.lanes, completion);
            }
            self.spinner.idle()?;
        };
        // The peer sends nothing more until it is answered.
        self.reap_until::<INLINE>(1)?;
        Ok(handle)
    }

    #[inline(always)]
    fn post_marked<const INLINE: bool>(&mut self) -> Result<()> {
        let lane = &mut self.end.lanes[0];
        self.requests.mark::<INLINE>(lane.posted)?;
        self.requests.post::<WRITE, INLINE>(lane, 1)
    }

    /// Watches the last byte of the peer's message.
    #[inline(always)]
    fn await_write<const INLINE: bool>(&mut self, message: u64) -> Result<()> {
        let at = self.requests.layout.place(0, message).unwrap_or(0) + self.requests.size - 1;
        let (word, shift) = (at / WORD * WORD, at % WORD * 8);
        while (self.end.memory.inbox.load(word)?.to_le() >> shift) as u8 != mark(message) {
            if self.end.lanes[0].room < self.end.depths.send {
                self.reap::<INLINE>()?;
            }
            self.spinner.idle()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn reap_until<const INLINE: bool>(&mut self, room: u32) -> Result<()> {
        while self.end.lanes[0].room < room {
            if !self.reap::<INLINE>()? {
                self.spinner.idle()?;
            }
        }
        Ok(())
    }

    /// Takes the completions of requests, and says whether there were any. It is called only
    /// while no message of the peer's is due.
    #[inline(always)]
    fn reap<const INLINE: bool>(&mut self) -> Result<bool> {
        let mut any = false;
        for completion in self.end.cq.poll() {
            completion.result()?;
            self.requests.retire::<INLINE>(&mut self.end.lanes, completion);
            any = true;
        }
        Ok(any)
    }
}
