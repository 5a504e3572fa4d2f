use super::send::post_shorthands;
use crate::memory::Postable;
use crate::{QueuePairHandle, RecvQueue, Rejected, Request, SendBatch, SendQueue, Sink};
use std::ops::Deref;

/// One end of a reliable connection: a send queue and a receive queue.
///
/// It derefs to its [handle](QueuePairHandle), which connects, modifies and queries it. When it
/// closes, every request that is still outstanding completes as
/// [cancelled](crate::Status::CANCELLED).
///
/// ```no_run
/// # fn run(qp: rdma_verbs::QueuePair, mut pool: rdma_verbs::BufferPool) -> rdma_verbs::Result<()> {
/// let rdma_verbs::QueuePair { mut send, mut recv } = qp;
/// std::thread::spawn(move || recv.replenish(&mut pool, 0));
/// send.post_send(rdma_verbs::Inline(b"ready"), 1)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct QueuePair {
    /// The send queue. Move it out to post from another thread.
    pub send: SendQueue,
    /// The receive queue.
    pub recv: RecvQueue,
}

impl QueuePair {
    /// Posts memory for the peer's next message. The completion carries `tag`.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
        self.recv.post_recv(sink, tag)
    }

    /// Posts a request. Its memory comes back in a completion that carries `tag`, or in the refusal.
    #[inline(always)]
    pub fn post<K, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        self.send.post(request, tag)
    }

    post_shorthands!();

    /// Starts posting several requests with one doorbell. Each still has its own completion.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_> {
        self.send.batch()
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> QueuePairHandle {
        self.send.handle().clone()
    }
}

impl Deref for QueuePair {
    type Target = QueuePairHandle;

    fn deref(&self) -> &QueuePairHandle {
        self.send.handle()
    }
}
