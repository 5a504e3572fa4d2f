//! Posting a round's requests, and taking their memory back. All of it inlines into the loops.

use super::end::{End, Lane};
use super::memory::{Layout, mark};
use super::options::{Operation, Options, WORD};
use anyhow::{Context, Result, ensure};
use rdma_verbs::kind::CarriedBy;
use rdma_verbs::{
    Completion, Inline, PostError, Postable, QueuePair, Region, RemoteRegion, Request, Segment,
    SendBatch,
};

// An enum cannot be a generic argument.
pub const SEND: u8 = Operation::Send as u8;
pub const WRITE: u8 = Operation::Write as u8;
pub const READ: u8 = Operation::Read as u8;
pub const ATOMIC: u8 = Operation::Atomic as u8;

const NO_HANDLE: &str = "a request's memory did not come back";

/// A queue pair, or a batch on one.
trait Queue {
    fn take<K: CarriedBy>(
        &mut self,
        request: Request<K, impl Postable>,
        tag: u64,
    ) -> Result<(), PostError>;
}

macro_rules! queues {
    ($($queue:ty),*) => {$(
        impl Queue for $queue {
            #[inline(always)]
            fn take<K: CarriedBy>(&mut self, request: Request<K, impl Postable>, tag: u64) -> Result<(), PostError> {
                self.post(request, tag).map_err(|rejected| rejected.error)
            }
        }
    )*};
}

queues!(QueuePair, SendBatch<'_>);

/// All that requests are made from, prepared before the clock starts.
pub struct Requests {
    pub size: usize,
    pub layout: Layout,
    /// The source or the sink.
    local: Region,
    /// A handle to `local` for each free slot of the send queues.
    spare: Vec<Region>,
    /// A handle for each receive that is not posted.
    sinks: Vec<Region>,
    /// The message in whole words if it goes inline, and otherwise nothing.
    inline: Vec<u8>,
    target: RemoteRegion,
    /// The part of `target` that the next request aims at.
    aim: RemoteRegion,
    segments: Vec<Segment>,
}

impl Requests {
    pub fn new(end: &End, options: &Options, size: usize, target: RemoteRegion) -> Result<Self> {
        let (memory, list) = (&end.memory, options.post_list as usize);
        let local = if options.pushes() { &memory.outbox } else { &memory.inbox }.clone();
        let segmented = list > 1 && matches!(options.operation, Operation::Write | Operation::Read);
        let is_inline = !segmented && (1..=end.depths.inline as usize).contains(&size);
        let handles = if is_inline { 0 } else { end.lanes.len() * end.depths.send as usize };
        let segment = Segment { local_offset: 0, remote_offset: 0, length: size as u32 };
        Ok(Self {
            size,
            layout: Layout::new(options, size),
            sinks: vec![memory.inbox.slice(..size)?; end.lanes.len() * end.depths.recv as usize],
            spare: vec![if segmented { local.clone() } else { local.slice(..size)? }; handles],
            local,
            inline: vec![1; if is_inline { size.next_multiple_of(WORD) } else { 0 }],
            target,
            aim: target.slice(..target.len().min(size as u64))?,
            segments: vec![segment; if segmented { list } else { 0 }],
        })
    }

    pub fn is_inline(&self) -> bool {
        !self.inline.is_empty()
    }

    /// Posts `count` requests with one doorbell. The lane has room for them.
    #[inline(always)]
    pub fn post<const OP: u8, const INLINE: bool>(
        &mut self,
        lane: &mut Lane,
        count: u32,
    ) -> Result<()> {
        let tag = tag(lane, 1);
        let (index, first) = (lane.index, lane.posted);
        if count == 1 {
            self.stage::<OP, INLINE>(&mut lane.qp, index, first, tag)?;
        } else {
            let mut batch = lane.qp.batch();
            for message in first..first + u64::from(count) {
                self.stage::<OP, INLINE>(&mut batch, index, message, tag)?;
            }
        }
        lane.count_posted(count);
        Ok(())
    }

    #[inline(always)]
    fn stage<const OP: u8, const INLINE: bool>(
        &mut self,
        queue: &mut impl Queue,
        lane: u32,
        message: u64,
        tag: u64,
    ) -> Result<()> {
        if let Some(start) = self.layout.place(lane, message) {
            self.move_to(start, lane, OP)?;
        }
        let posted = if INLINE {
            let bytes = Inline(&self.inline[..self.size]);
            match OP {
                SEND => queue.take(Request::send(bytes), tag),
                _ => queue.take(Request::write(bytes, self.aim), tag),
            }
        } else {
            let handle = self.spare.pop().context(NO_HANDLE)?;
            match OP {
                SEND => queue.take(Request::send(handle), tag),
                WRITE => queue.take(Request::write(handle, self.aim), tag),
                READ => queue.take(Request::read(handle, self.aim), tag),
                _ => queue.take(Request::fetch_add(handle, self.aim, 1), tag),
            }
        };
        Ok(posted?)
    }

    /// Posts `count` writes or reads as one operation. The lane has room for them.
    #[inline(always)]
    pub fn post_segments<const OP: u8>(&mut self, lane: &mut Lane, count: u32) -> Result<()> {
        let segments = &mut self.segments[..count as usize];
        for (segment, message) in segments.iter_mut().zip(lane.posted..) {
            let Some(start) = self.layout.place(lane.index, message) else { break };
            (segment.local_offset, segment.remote_offset) = (start, start as u64);
        }
        let (handle, tag) = (self.spare.pop().context(NO_HANDLE)?, tag(lane, count));
        let accepted = match OP {
            WRITE => lane.qp.send.post_write_segments(handle, self.target, segments, tag)?,
            _ => lane.qp.send.post_read_segments(handle, self.target, segments, tag)?,
        };
        ensure!(accepted == segments.len(), "the send queue filled up early");
        lane.count_posted(count);
        Ok(())
    }

    /// Points the next request at its own place.
    #[cold]
    fn move_to(&mut self, start: usize, lane: u32, operation: u8) -> Result<()> {
        if self.is_inline() {
            self.local.read(start, &mut self.inline)?;
        } else {
            self.spare.last_mut().context(NO_HANDLE)?.select(start..start + self.size)?;
        }
        if operation != SEND {
            // A lane's atomics all add to its first word.
            let word = self.layout.place(lane, 0).filter(|_| operation == ATOMIC);
            let start = word.unwrap_or(start) as u64;
            self.aim = self.target.slice(start..start + self.size as u64)?;
        }
        Ok(())
    }

    /// Gives the message of this number its [`mark`]. Spread messages have theirs already.
    #[inline(always)]
    pub fn mark<const INLINE: bool>(&mut self, message: u64) -> Result<()> {
        // A whole word, as the copy that follows would stall on a narrower store.
        let word = [mark(message); WORD];
        if INLINE {
            if let Some(last) = self.inline.last_chunk_mut() {
                *last = word;
            }
        } else if self.layout.slots.is_none() {
            self.local.store((self.size - 1) / WORD * WORD, u64::from_ne_bytes(word))?;
        }
        Ok(())
    }

    /// Takes in the completion of a request that succeeded, and gives its number of messages.
    #[inline(always)]
    pub fn retire<const INLINE: bool>(&mut self, lanes: &mut [Lane], done: Completion) -> u32 {
        let (index, count) = (done.tag() as u32, (done.tag() >> 32) as u32);
        lanes[index as usize].room += count;
        if !INLINE && let Some(handle) = done.into_region() {
            self.spare.push(handle);
        }
        count
    }

    /// Fills the receive queues for a round that ends before message `last`.
    pub fn offer_receives(&mut self, end: &mut End, last: u64) -> Result<()> {
        for lane in &mut end.lanes {
            for _ in 0..(last - lane.offered).min(end.depths.recv.into()) {
                let handle = self.sinks.pop().context(NO_HANDLE)?;
                self.offer(lane, handle, last)?;
            }
        }
        Ok(())
    }

    /// Posts a receive, if a message before `last` still lacks one.
    #[inline(always)]
    pub fn offer(&mut self, lane: &mut Lane, mut handle: Region, last: u64) -> Result<()> {
        if lane.offered == last {
            self.sinks.push(handle);
            return Ok(());
        }
        if let Some(start) = self.layout.place(lane.index, lane.offered) {
            handle.select(start..start + self.size)?;
        }
        lane.offered += 1;
        Ok(lane.qp.post_recv(handle, lane.index.into())?)
    }

    /// Takes the memory of a receive of `length` bytes.
    #[inline(always)]
    pub fn accept(&self, received: Completion, length: usize) -> Result<Region> {
        let size = self.size;
        ensure!(length == size, "the peer sent {length} bytes, but -s is {size}");
        received.into_region().context(NO_HANDLE)
    }
}

/// Names the lane, and how many of its slots the completion frees.
#[inline(always)]
fn tag(lane: &Lane, count: u32) -> u64 {
    u64::from(count) << 32 | u64::from(lane.index)
}

impl Lane {
    #[inline(always)]
    fn count_posted(&mut self, count: u32) {
        self.posted += u64::from(count);
        self.room -= count;
    }
}
