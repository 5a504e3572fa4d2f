//! The raw level, with a prebuilt scatter entry for each buffer.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{array, ptr};

use anyhow::Result;
use rdma_verbs::raw::{CompletionQueue, QueuePair, SendRequest, Sge};
use rdma_verbs::{Buffer, Context, QueueLimits};

use crate::side::{BATCH, DEVICE, MESSAGE_BYTES, Routines, Side, Steps, Tally};

pub struct Raw {
    qp: QueuePair,
    cq: CompletionQueue,
    sources: [[Sge; 1]; BATCH],
    sinks: [[Sge; 1]; BATCH],
    wanted: usize,
    tally: Tally,
    /// The sources, then the sinks. They outlive `qp`, and are touched only between rounds.
    buffers: Vec<Buffer>,
}

impl Raw {
    pub fn open() -> Result<Self> {
        let context = Context::open(DEVICE)?;
        let pd = context.alloc_pd()?;
        let cq = CompletionQueue::create(&context, 2 * BATCH as u32)?;
        let depth = BATCH as u32;
        let limits = QueueLimits { send_depth: depth, recv_depth: depth, ..QueueLimits::default() };
        let qp = QueuePair::create_rc(&pd, &cq, &cq, limits)?;
        qp.connect(&qp.endpoint()?)?;

        let mut pool = pd.buffer_pool(2 * BATCH, MESSAGE_BYTES)?;
        let mut buffers = Vec::new();
        while let Ok(mut buffer) = pool.take() {
            buffer.resize(MESSAGE_BYTES, 0)?;
            buffers.push(buffer);
        }
        let pieces = |first: usize| array::from_fn(|index| [buffers[first + index].sge()]);
        let (sources, sinks) = (pieces(0), pieces(BATCH));
        Ok(Self { qp, cq, sources, sinks, wanted: 0, tally: Tally::default(), buffers })
    }
}

impl Steps for Raw {
    #[inline(always)]
    fn post_recv(&mut self, id: usize) {
        // SAFETY: see `buffers`. Ids are below `BATCH`; the peer does not check them either.
        unsafe { self.qp.post_recv(id as u64, self.sinks.get_unchecked(id)) }.expect("post_recv");
    }

    #[inline(always)]
    fn post_send(&mut self, id: usize) {
        // SAFETY: as in `post_recv`.
        unsafe { self.qp.post_send(SendRequest::send(id as u64, self.sources.get_unchecked(id))) }
            .expect("post_send");
    }

    #[inline(always)]
    fn post_batch(&mut self) {
        // A program's batches vary in length, so the compiler must not know this one's.
        let sources = std::hint::black_box(&self.sources[..]);
        let requests = (0..).zip(sources).map(|(id, source)| SendRequest::send(id, source));
        // SAFETY: see `buffers`.
        unsafe { self.qp.send.post_batch(requests) }.expect("post_batch");
    }

    #[inline(always)]
    fn poll<const LIMITED: bool>(&mut self) {
        let mut left = self.wanted;
        for completion in self.cq.poll() {
            self.tally.add(completion.id(), completion.result().expect("completion").byte_len);
            left = left.wrapping_sub(1);
            if LIMITED && left == 0 {
                break;
            }
        }
    }
}

impl Side for Raw {
    fn routines(&mut self) -> (Routines, *mut c_void) {
        (Self::ROUTINES, ptr::from_mut(self).cast())
    }

    fn prepare(&mut self, stamp: u8, wanted: usize) {
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            buffer.fill(if index < BATCH { stamp } else { 0 });
        }
        (self.wanted, self.tally) = (wanted, Tally::default());
    }

    fn outcome(&mut self, stamp: u8) -> (Tally, usize) {
        let sinks = self.buffers[BATCH..].iter();
        (self.tally, sinks.filter(|sink| sink[..] == [stamp; MESSAGE_BYTES]).count())
    }
}
