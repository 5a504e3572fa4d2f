//! The safe level's queues of each shape.

use anyhow::Result;
use rdma_verbs::service::Ud;
use rdma_verbs::{
    Buffer, CompletionQueue, Destination, ProtectionDomain, QueuePair, SharedRecvQueue,
};
use rdma_verbs_tests::connect_to_itself;

use crate::side::BATCH;

const DEPTH: u32 = BATCH as u32;

/// Queues that receive what they send. A refusal ends the run.
pub trait Queues: Sized {
    fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Result<Self>;
    fn post_recv(&mut self, sink: Buffer, tag: u64);
    fn post_send(&mut self, source: Buffer, tag: u64);
    /// Sends `count` buffers with tags from 0, and one doorbell.
    fn post_batch(&mut self, count: usize, source: impl FnMut(usize) -> Buffer);
}

/// The posts of [`Queues`]: to the field `qp` by `$send`, and to the field `$receiver`.
macro_rules! posts {
    ($receiver:ident, $send:ident $(, $destination:ident)?) => {
        #[inline(always)]
        fn post_recv(&mut self, sink: Buffer, tag: u64) {
            self.$receiver.post_recv(sink, tag).expect("post_recv");
        }

        #[inline(always)]
        fn post_send(&mut self, source: Buffer, tag: u64) {
            self.qp.$send(source, $(&self.$destination,)? tag).expect("post_send");
        }

        #[inline(always)]
        fn post_batch(&mut self, count: usize, mut source: impl FnMut(usize) -> Buffer) {
            let mut batch = self.qp.batch();
            for id in 0..count {
                batch.$send(source(id), $(&self.$destination,)? id as u64).expect("post_send");
            }
            batch.submit();
        }
    };
}

pub struct Plain {
    qp: QueuePair,
}

impl Queues for Plain {
    fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Result<Self> {
        let qp = pd.rc_queue_pair(cq).depth(DEPTH).build()?;
        connect_to_itself(&qp)?;
        Ok(Self { qp })
    }

    posts!(qp, post_send);
}

pub struct Shared {
    qp: QueuePair,
    srq: SharedRecvQueue,
}

impl Queues for Shared {
    fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Result<Self> {
        let srq = pd.shared_recv_queue(cq, DEPTH)?;
        let qp = pd.rc_queue_pair(cq).shared_recv_queue(&srq).send_depth(DEPTH).build()?;
        connect_to_itself(&qp)?;
        Ok(Self { qp, srq })
    }

    posts!(srq, post_send);
}

pub struct Datagram {
    qp: QueuePair<Ud>,
    destination: Destination,
}

impl Queues for Datagram {
    fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Result<Self> {
        let qp = pd.ud_queue_pair(cq).depth(DEPTH).build()?;
        Ok(Self { destination: qp.destination(&qp.endpoint()?)?, qp })
    }

    posts!(qp, post_send_to, destination);
}
