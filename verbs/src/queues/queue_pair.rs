use super::send::post_shorthands;
use super::service::{Rc, Service};
use crate::limits::invalid;
use crate::memory::Postable;
use crate::{
    Error, ErrorKind, Features, QueuePairHandle, RecvQueue, Rejected, Request, Result, SendBatch,
    SendQueue, Sink, kind,
};
use std::ops::Deref;

/// A send queue and a receive queue of one [service](crate::service): by default, one end of a
/// reliable connection.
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
pub struct QueuePair<T: Service = Rc> {
    /// The send queue. Move it out to post from another thread.
    pub send: SendQueue<T>,
    /// The receive queue.
    pub recv: RecvQueue<T>,
}

impl<T: Service> QueuePair<T> {
    /// Posts memory for the peer's next message. The completion carries `tag`.
    #[inline(always)]
    pub fn post_recv<S: Sink>(&mut self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
        self.recv.post_recv(sink, tag)
    }

    /// Posts a request. Its memory comes back in a completion that carries `tag`, or in the refusal.
    #[inline(always)]
    pub fn post<K: kind::CarriedBy<T>, M: Postable>(
        &mut self,
        request: Request<K, M>,
        tag: u64,
    ) -> Result<(), Rejected<M::Returned>> {
        self.send.post(request, tag)
    }

    post_shorthands!();

    /// Starts posting several requests with one doorbell. Each still has its own completion.
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_, T> {
        self.send.batch()
    }

    /// Makes it as it was when it was built, so that it can connect again, with a new endpoint.
    ///
    /// Nothing may be outstanding: [`abort`](QueuePairHandle::abort) it, and poll until its work is back.
    pub fn reset(&mut self) -> Result<()> {
        self.pd().context().require("reset", Features::RESET)?;
        if self.send.handle().id() != self.recv.handle().id() {
            return Err(invalid("reset", "the two queues belong to different queue pairs"));
        }
        match self.send.outstanding() + self.recv.outstanding() {
            0 => self.start_over(),
            count => {
                let message = format_args!(
                    "{count} requests are outstanding; abort the queue pair, and poll until they are back"
                );
                Err(Error::new(ErrorKind::InvalidState, "reset", message))
            }
        }
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> QueuePairHandle {
        self.send.handle().clone()
    }
}

impl<T: Service> Deref for QueuePair<T> {
    type Target = QueuePairHandle;

    fn deref(&self) -> &QueuePairHandle {
        self.send.handle()
    }
}
