//! The safe level, with the two ways in which a program gets its buffers back.

use std::ffi::c_void;
use std::hint::black_box;
use std::{array, ptr};

use anyhow::Result;
use rdma_verbs::{Buffer, BufferPool, Completion, CompletionQueue, ProtectionDomain};

use crate::queues::Queues;
use crate::side::{BATCH, MESSAGE_BYTES, Routines, Side, Steps, Tally};

/// Where buffers are while they are not posted.
pub trait Stock: Sized {
    fn new(pd: &ProtectionDomain) -> Result<Self>;
    /// A message, of the bytes that were last put in it.
    fn source(&mut self, id: usize) -> Buffer;
    fn sink(&mut self, id: usize) -> Buffer;
    fn take_back(&mut self, completion: Completion);
    /// Lends every source and every sink. It panics if one has not come back.
    fn inspect<T>(&mut self, look: impl FnOnce(&mut [Buffer], &mut [Buffer]) -> T) -> T;
}

/// Each buffer has a place, which its tag names: the counterpart of the peer's prebuilt requests.
pub struct Kept([Option<Buffer>; 2 * BATCH]);

impl Stock for Kept {
    fn new(pd: &ProtectionDomain) -> Result<Self> {
        let mut pool = pd.buffer_pool(2 * BATCH, MESSAGE_BYTES)?;
        Ok(Self(array::from_fn(|_| Some(message(&mut pool)))))
    }

    #[inline(always)]
    fn source(&mut self, id: usize) -> Buffer {
        self.0[id % BATCH].take().expect("the source is back")
    }

    #[inline(always)]
    fn sink(&mut self, id: usize) -> Buffer {
        self.0[BATCH + id % BATCH].take().expect("the sink is back")
    }

    #[inline(always)]
    fn take_back(&mut self, completion: Completion) {
        let place = completion.tag() as usize % (2 * BATCH);
        self.0[place] = completion.into_buffer();
    }

    fn inspect<T>(&mut self, look: impl FnOnce(&mut [Buffer], &mut [Buffer]) -> T) -> T {
        let mut buffers = self.0.each_mut().map(|place| place.take().expect("the buffer is back"));
        let (sources, sinks) = buffers.split_at_mut(BATCH);
        let seen = look(sources, sinks);
        self.0 = buffers.map(Some);
        seen
    }
}

/// Each post takes a buffer from a pool, and each completion drops it there. The peer has no
/// allocator to match this.
pub struct Pooled {
    sources: BufferPool,
    sinks: BufferPool,
}

impl Stock for Pooled {
    fn new(pd: &ProtectionDomain) -> Result<Self> {
        let pool = || pd.buffer_pool(BATCH, MESSAGE_BYTES);
        Ok(Self { sources: pool()?, sinks: pool()? })
    }

    #[inline(always)]
    fn source(&mut self, _: usize) -> Buffer {
        message(&mut self.sources)
    }

    #[inline(always)]
    fn sink(&mut self, _: usize) -> Buffer {
        self.sinks.take().expect("take")
    }

    #[inline(always)]
    fn take_back(&mut self, _: Completion) {}

    fn inspect<T>(&mut self, look: impl FnOnce(&mut [Buffer], &mut [Buffer]) -> T) -> T {
        let all = |pool: &mut BufferPool| [(); BATCH].map(|()| message(pool));
        look(&mut all(&mut self.sources), &mut all(&mut self.sinks))
    }
}

#[inline(always)]
fn message(pool: &mut BufferPool) -> Buffer {
    let mut buffer = pool.take().expect("take");
    buffer.set_len(MESSAGE_BYTES).expect("set_len");
    buffer
}

pub struct Safe<Q, S> {
    queues: Q,
    cq: CompletionQueue,
    stock: S,
    wanted: usize,
    tally: Tally,
}

impl<Q: Queues, S: Stock> Safe<Q, S> {
    pub fn open(path: &crate::path::Path) -> Result<Self> {
        let context = path.open()?;
        let pd = context.alloc_pd()?;
        let cq = context.create_cq(2 * BATCH as u32)?;
        let queues = Q::new(&pd, &cq)?;
        Ok(Self { queues, cq, stock: S::new(&pd)?, wanted: 0, tally: Tally::default() })
    }
}

impl<Q: Queues, S: Stock> Steps for Safe<Q, S> {
    #[inline(always)]
    fn post_recv(&mut self, id: usize) {
        self.queues.post_recv(self.stock.sink(id), (BATCH + id) as u64);
    }

    #[inline(always)]
    fn post_send(&mut self, id: usize) {
        self.queues.post_send(self.stock.source(id), id as u64);
    }

    #[inline(always)]
    fn post_batch(&mut self) {
        // A program's batches vary in length, so the compiler must not know this one's.
        self.queues.post_batch(
            black_box(BATCH),
            #[inline(always)]
            |id| self.stock.source(id),
        );
    }

    #[inline(always)]
    fn poll<const LIMITED: bool>(&mut self) {
        let mut left = self.wanted;
        for completion in self.cq.poll() {
            self.tally.add(completion.tag(), completion.result().expect("completion") as u32);
            self.stock.take_back(completion);
            left = left.wrapping_sub(1);
            if LIMITED && left == 0 {
                break;
            }
        }
    }
}

impl<Q: Queues, S: Stock> Side for Safe<Q, S> {
    fn routines(&mut self) -> (Routines, *mut c_void) {
        (Self::ROUTINES, ptr::from_mut(self).cast())
    }

    fn prepare(&mut self, stamp: u8, wanted: usize) {
        self.stock.inspect(|sources, sinks| {
            sources.iter_mut().for_each(|source| source.fill(stamp));
            sinks.iter_mut().for_each(|sink| sink.fill(0));
        });
        (self.wanted, self.tally) = (wanted, Tally::default());
    }

    fn outcome(&mut self, stamp: u8) -> (Tally, usize) {
        let stamped = |sink: &&Buffer| sink[..] == [stamp; MESSAGE_BYTES];
        let delivered = self.stock.inspect(|_, sinks| sinks.iter().filter(stamped).count());
        // A receive's tag is its id plus `BATCH`.
        (
            Tally { ids: self.tally.ids.wrapping_sub((delivered * BATCH) as u64), ..self.tally },
            delivered,
        )
    }
}
