//! The safe level. Each post takes its buffer from a pool, and each completion returns it there.

use std::ffi::c_void;
use std::hint::black_box;
use std::{iter, ptr};

use anyhow::Result;
use rdma_verbs::{Buffer, BufferPool, Completion, CompletionQueue, Context, QueuePair};

use crate::side::{BATCH, DEVICE, MESSAGE_BYTES, Routines, Side, Steps, Tally};

pub struct Safe {
    qp: QueuePair,
    cq: CompletionQueue,
    sources: BufferPool,
    sinks: BufferPool,
    wanted: usize,
    tally: Tally,
}

impl Safe {
    pub fn open() -> Result<Self> {
        let context = Context::open(DEVICE)?;
        let pd = context.alloc_pd()?;
        let cq = context.create_cq(2 * BATCH as u32)?;
        let qp = pd.rc_queue_pair(&cq).depth(BATCH as u32).build()?;
        qp.connect(&qp.endpoint()?)?;
        let pool = || pd.buffer_pool(BATCH, MESSAGE_BYTES);
        Ok(Self { qp, cq, sources: pool()?, sinks: pool()?, wanted: 0, tally: Tally::default() })
    }
}

/// A buffer that shows the bytes that were last put in it.
#[inline(always)]
fn message(pool: &mut BufferPool) -> Buffer {
    let mut buffer = pool.take().expect("take");
    buffer.set_len(MESSAGE_BYTES).expect("set_len");
    buffer
}

/// Every buffer of `pool`. It panics if one has not come back.
fn all(pool: &mut BufferPool) -> Vec<Buffer> {
    iter::repeat_with(|| message(pool)).take(BATCH).collect()
}

impl Steps for Safe {
    #[inline(always)]
    fn post_recv(&mut self, id: usize) {
        let sink = self.sinks.take().expect("take");
        self.qp.post_recv(sink, id as u64).expect("post_recv");
    }

    #[inline(always)]
    fn post_send(&mut self, id: usize) {
        self.qp.post_send(message(&mut self.sources), id as u64).expect("post_send");
    }

    #[inline(always)]
    fn post_batch(&mut self) {
        let mut batch = self.qp.batch();
        // A program's batches vary in length, so the compiler must not know this one's.
        for id in 0..black_box(BATCH as u64) {
            batch.post_send(message(&mut self.sources), id).expect("post_send");
        }
        batch.submit();
    }

    #[inline(always)]
    fn poll(&mut self) {
        consume(self.cq.poll(), &mut self.tally);
    }

    #[inline(always)]
    fn poll_wanted(&mut self) {
        consume(self.cq.poll().take(self.wanted), &mut self.tally);
    }
}

#[inline(always)]
fn consume(completions: impl Iterator<Item = Completion>, tally: &mut Tally) {
    for completion in completions {
        tally.add(completion.tag(), completion.result().expect("completion") as u32);
    }
}

impl Side for Safe {
    fn routines(&mut self) -> (Routines, *mut c_void) {
        (Self::ROUTINES, ptr::from_mut(self).cast())
    }

    fn prepare(&mut self, stamp: u8, wanted: usize) {
        all(&mut self.sources).iter_mut().for_each(|source| source.fill(stamp));
        all(&mut self.sinks).iter_mut().for_each(|sink| sink.fill(0));
        (self.wanted, self.tally) = (wanted, Tally::default());
    }

    fn outcome(&mut self, stamp: u8) -> (Tally, usize) {
        let sinks = all(&mut self.sinks).into_iter();
        (self.tally, sinks.filter(|sink| sink[..] == [stamp; MESSAGE_BYTES]).count())
    }
}
