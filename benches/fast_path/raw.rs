//! The raw level, with a prebuilt scatter entry for each buffer.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{array, ptr};

use anyhow::Result;
use rdma_verbs::raw::{
    CompletionQueue, HEADER_LEN, QpOptions, QueuePair, SendOperation, SendRequest, Sge,
    SharedRecvQueue,
};
use rdma_verbs::{Buffer, ConnectOptions, Destination, QpType, QueueLimits};
use rdma_verbs_tests::connect_to_itself;

use crate::path::shape;
use crate::side::{BATCH, MESSAGE_BYTES, Routines, Side, Steps, Tally};

pub struct Raw<const SHAPE: u8> {
    qp: QueuePair,
    /// There if the shape has one, as is `destination`.
    srq: Option<SharedRecvQueue>,
    destination: Option<Destination>,
    cq: CompletionQueue,
    sources: [[Sge; 1]; BATCH],
    sinks: [[Sge; 1]; BATCH],
    wanted: usize,
    tally: Tally,
    /// The sources, then the sinks. They outlive `qp`, and are touched only between rounds.
    buffers: Vec<Buffer>,
}

impl<const SHAPE: u8> Raw<SHAPE> {
    /// What a receive takes before the message.
    const HEADER: usize = if SHAPE == shape::DATAGRAM { HEADER_LEN } else { 0 };

    pub fn open(path: &crate::path::Path) -> Result<Self> {
        let context = path.open()?;
        let pd = context.alloc_pd()?;
        let cq = CompletionQueue::create(&context, 2 * BATCH as u32)?;
        let depth = BATCH as u32;
        let limits = QueueLimits { send_depth: depth, recv_depth: depth, ..QueueLimits::default() };
        let srq =
            (SHAPE == shape::SHARED).then(|| SharedRecvQueue::create(&pd, depth, 1)).transpose()?;
        let qp_type = if SHAPE == shape::DATAGRAM { QpType::UD } else { QpType::RC };
        let mut options = QpOptions::new(qp_type, limits);
        options.srq = srq.as_ref().map(SharedRecvQueue::handle);
        let qp = QueuePair::create(&pd, &cq, &cq, &options)?;
        qp.init(&ConnectOptions::default())?;
        let destination = if SHAPE == shape::DATAGRAM {
            Some(qp.destination(&qp.endpoint()?)?)
        } else {
            connect_to_itself(&qp).map(|()| None)?
        };

        let mut pool = pd.buffer_pool(2 * BATCH, Self::HEADER + MESSAGE_BYTES)?;
        let mut buffers = Vec::new();
        while let Ok(mut buffer) = pool.take() {
            buffer
                .resize(MESSAGE_BYTES + if buffers.len() < BATCH { 0 } else { Self::HEADER }, 0)?;
            buffers.push(buffer);
        }
        let pieces = |first: usize| array::from_fn(|index| [buffers[first + index].sge()]);
        let (sources, sinks, tally) = (pieces(0), pieces(BATCH), Tally::default());
        Ok(Self { qp, srq, destination, cq, sources, sinks, wanted: 0, tally, buffers })
    }

    #[inline(always)]
    fn operation(&self) -> SendOperation {
        if SHAPE != shape::DATAGRAM {
            return SendOperation::Send { imm: None };
        }
        // SAFETY: this shape has one.
        let to = unsafe { self.destination.as_ref().unwrap_unchecked() }.target();
        SendOperation::SendTo { to, imm: None }
    }
}

impl<const SHAPE: u8> Steps for Raw<SHAPE> {
    #[inline(always)]
    fn post_recv(&mut self, id: usize) {
        // SAFETY: see `buffers` and `srq`. Ids are below `BATCH`; the peer does not check them either.
        let posted = unsafe {
            let sink = self.sinks.get_unchecked(id);
            match SHAPE {
                shape::SHARED => self.srq.as_mut().unwrap_unchecked().post(id as u64, sink),
                _ => self.qp.post_recv(id as u64, sink),
            }
        };
        posted.expect("post_recv");
    }

    #[inline(always)]
    fn post_send(&mut self, id: usize) {
        let operation = self.operation();
        // SAFETY: as in `post_recv`.
        unsafe {
            self.qp.post_send(SendRequest::new(
                id as u64,
                operation,
                self.sources.get_unchecked(id),
            ))
        }
        .expect("post_send");
    }

    #[inline(always)]
    fn post_batch(&mut self) {
        // A program's batches vary in length, so the compiler must not know this one's.
        let (sources, operation) = (std::hint::black_box(&self.sources[..]), self.operation());
        let requests =
            (0..).zip(sources).map(|(id, source)| SendRequest::new(id, operation, source));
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

impl<const SHAPE: u8> Side for Raw<SHAPE> {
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
        let delivered = sinks.filter(|sink| sink[Self::HEADER..] == [stamp; MESSAGE_BYTES]).count();
        (self.tally.less_headers(Self::HEADER), delivered)
    }
}
