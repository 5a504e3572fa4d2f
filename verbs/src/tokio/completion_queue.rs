use super::hub::Hub;
use super::linger::Linger;
use super::{QueuePair, RecvQueue, SendQueue};
use crate::limits::invalid;
use crate::service::Service;
use crate::{Completion, CompletionQueueHandle, Error, ErrorKind, QueuePairId, Result};
use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, mpsc};
use tokio::task::AbortHandle;

const VERB: &str = "completion_queue";

/// A completion queue that tasks share. It derefs to the [handle](CompletionQueueHandle) that queue
/// pairs are built on.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Inner>);

struct Inner {
    hub: Arc<Hub>,
    handle: CompletionQueueHandle,
    turn: Mutex<()>,
    driver: AbortHandle,
}

impl CompletionQueue {
    /// Takes over `cq`, with a task on the current runtime that ends with its last user.
    pub fn new(cq: crate::CompletionQueue) -> Result<Self> {
        let [channel, alarm] = cq.descriptors()?.map(|fd| super::watch(VERB, fd));
        let (descriptors, handle) = ([channel?, alarm?], cq.handle());
        let hub = Arc::new(Hub::new(cq));
        let driver = Driver { hub: Arc::downgrade(&hub), descriptors };
        let driver = tokio::spawn(driver.run()).abort_handle();
        Ok(Self(Arc::new(Inner { hub, handle, turn: Mutex::default(), driver })))
    }

    /// Takes over a queue pair that completes here. It may have receives posted, but nothing else.
    pub fn queue_pair<T: Service>(&self, qp: crate::QueuePair<T>) -> Result<QueuePair<T>> {
        Ok(QueuePair { send: self.send_queue(qp.send)?, recv: self.recv_queue(qp.recv)? })
    }

    /// Takes over a send queue that completes here, and has nothing posted.
    pub fn send_queue<T: Service>(&self, queue: crate::SendQueue<T>) -> Result<SendQueue<T>> {
        self.check_owns(queue.completes_on(self))?;
        if queue.outstanding() > 0 {
            let message = "the send queue has requests outstanding; take their completions first";
            return Err(Error::new(ErrorKind::InvalidState, VERB, message));
        }
        Ok(SendQueue::new(self.clone(), queue))
    }

    /// Takes over a receive queue that completes here.
    pub fn recv_queue<T: Service>(&self, queue: crate::RecvQueue<T>) -> Result<RecvQueue<T>> {
        self.check_owns(queue.completes_on(self) || queue.handle().has_shared_recv_queue())?;
        Ok(RecvQueue::of_queue_pair(self.clone(), queue))
    }

    /// Takes over a shared receive queue that completes here. Keep its
    /// [handle](crate::SharedRecvQueue::handle) to build queue pairs with.
    pub fn shared_recv_queue<T: Service>(
        &self,
        queue: crate::SharedRecvQueue<T>,
    ) -> Result<RecvQueue<T>> {
        self.check_owns(queue.completes_on(self))?;
        Ok(RecvQueue::shared(self.clone(), queue))
    }

    /// The send queue of a reliable connection that was taken over and is still held, by the id that
    /// a shared receive's completion gives.
    pub fn find_send_queue(&self, id: QueuePairId) -> Option<SendQueue> {
        SendQueue::find(self, id)
    }

    /// The next completion of the queues that were not taken over, for programs that post by tag.
    ///
    /// They wait here with their memory. Until the first call, cancelled ones are [abandoned](Self::abandoned).
    pub async fn next(&self) -> Result<Completion> {
        let _turn = self.0.turn.lock().await;
        poll_fn(|cx| self.hub().poll_message(cx, None)).await
    }

    /// From now on, the completions that nobody is left to take: those of dropped futures, and of
    /// dropped receive queues. It replaces an earlier receiver.
    ///
    /// Without a receiver they are dropped, which returns their buffers to the pool.
    pub fn abandoned(&self) -> mpsc::UnboundedReceiver<Completion> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.hub().with(|state| state.send_abandoned_to(sender));
        receiver
    }

    /// See [`CompletionQueue::resize`](crate::CompletionQueue::resize).
    pub fn resize(&self, capacity: u32) -> Result<()> {
        self.hub().with(|state| state.cq.resize(capacity))
    }

    #[inline]
    pub(super) fn hub(&self) -> &Hub {
        &self.0.hub
    }

    fn check_owns(&self, completes_here: bool) -> Result<()> {
        if completes_here {
            Ok(())
        } else {
            Err(invalid(VERB, "the queue completes on another completion queue"))
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// Polls whenever the device has news, so that buffers come back even if no task waits for them.
struct Driver {
    hub: Weak<Hub>,
    descriptors: [AsyncFd<OwnedFd>; 2],
}

impl Driver {
    async fn run(self) {
        if let Err(fault) = self.serve().await {
            self.fail(fault);
        }
    }

    async fn serve(&self) -> Result<()> {
        let mut linger = Linger::default();
        loop {
            let step = |hub: Arc<Hub>| hub.with(|state| linger.may_sleep(state));
            let Some(may_sleep) = self.hub.upgrade().map(step).transpose()? else { return Ok(()) };
            if may_sleep {
                let rung = poll_fn(|cx| self.poll_rung(cx)).await?;
                self.hub.upgrade().inspect(|hub| hub.with(|state| state.cq.note_rung(rung)));
            } else {
                linger.end_turn().await;
            }
        }
    }

    fn poll_rung(&self, cx: &mut Context<'_>) -> Poll<Result<[bool; 2]>> {
        let mut rung = [false; 2];
        for (fd, is_rung) in self.descriptors.iter().zip(&mut rung) {
            if let Poll::Ready(ready) = fd.poll_read_ready(cx) {
                ready.map_err(|cause| Error::os(VERB, cause))?.clear_ready();
                *is_rung = true;
            }
        }
        if rung == [false; 2] { Poll::Pending } else { Poll::Ready(Ok(rung)) }
    }

    fn fail(&self, fault: Error) {
        self.hub.upgrade().inspect(|hub| hub.with(|state| state.fail(fault)));
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let message = "the runtime that the completion queue was made on has shut down";
        self.fail(Error::new(ErrorKind::InvalidState, VERB, message));
    }
}

impl Deref for CompletionQueue {
    type Target = CompletionQueueHandle;

    fn deref(&self) -> &CompletionQueueHandle {
        &self.0.handle
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.handle.fmt(f)
    }
}
