use super::turns::Turns;
use super::{BufferPool, CompletionQueue};
use crate::lock;
use crate::queues::QueueId;
use crate::service::{Rc, Service};
use crate::{Completion, Error, PostError, Rejected, Result, Sink};
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, ready};
use tokio::task::coop::consume_budget;

/// A receive queue that tasks share: a queue pair's own, or a shared one.
///
/// It keeps the completions of its receives, in order, until [`next`](Self::next) takes them.
#[derive(Clone)]
pub struct RecvQueue<T: Service = Rc>(Arc<Inner<T>>);

struct Inner<T: Service> {
    queue: Mutex<Queue<T>>,
    id: QueueId,
    supply: OnceLock<BufferPool>,
    poster_turns: Turns,
    taker_turn: tokio::sync::Mutex<()>,
    cq: CompletionQueue,
}

enum Queue<T> {
    Own(crate::RecvQueue<T>),
    Shared(crate::SharedRecvQueue<T>),
}

macro_rules! either {
    ($any:expr, $queue:ident => $body:expr) => {
        match $any {
            Queue::Own($queue) => $body,
            Queue::Shared($queue) => $body,
        }
    };
}

impl<T: Service> RecvQueue<T> {
    pub(super) fn of_queue_pair(cq: CompletionQueue, queue: crate::RecvQueue<T>) -> Self {
        Self::new(cq, Queue::Own(queue))
    }

    pub(super) fn shared(cq: CompletionQueue, queue: crate::SharedRecvQueue<T>) -> Self {
        Self::new(cq, Queue::Shared(queue))
    }

    fn new(cq: CompletionQueue, queue: Queue<T>) -> Self {
        let id = either!(&queue, queue => queue.queue_id());
        cq.hub().with(|state| state.open_lane(id, false));
        let (supply, poster_turns, taker_turn) = Default::default();
        Self(Arc::new(Inner { queue: Mutex::new(queue), id, supply, poster_turns, taker_turn, cq }))
    }

    /// Fills the queue from `pool`, and keeps it full whenever [`next`](Self::next) runs or waits.
    /// A queue has one such pool for life. Give it more buffers than the queue is deep if others use it too.
    pub fn supply(&self, pool: &BufferPool) -> Result<()> {
        if self.0.supply.set(pool.clone()).is_err() {
            return Err(crate::limits::invalid("supply", "the queue has a pool already"));
        }
        // A task that waits already must now wait for the pool too.
        self.0.cq.hub().with(|state| state.wake_lane(self.0.id));
        Ok(self.refill()?)
    }

    /// Posts memory for a message, as soon as the queue has room. The completion carries `tag`.
    pub async fn post_recv<S: Sink>(
        &self,
        mut sink: S,
        tag: u64,
    ) -> Result<(), Rejected<S, Error>> {
        consume_budget().await;
        let turns = &self.0.poster_turns;
        let mut turn = if turns.nobody_waits() { None } else { Some(turns.take().await) };
        loop {
            sink = match self.post_now(sink, tag) {
                Err(Rejected { error: PostError::QueueFull { depth: 1.. }, memory }) => memory,
                outcome => return outcome.map_err(Rejected::widen),
            };
            if turn.is_none() {
                turn = Some(turns.take().await);
            }
            let has_room =
                |cx: &mut Context<'_>| self.0.cq.hub().poll_room(cx, self.0.id, || self.has_room());
            if let Err(error) = poll_fn(has_room).await {
                return Err(Rejected { error, memory: sink });
            }
        }
    }

    /// The oldest completion, which may be a failure. The error is for a queue that can have no more.
    pub async fn next(&self) -> Result<Completion> {
        let _turn = self.0.taker_turn.lock().await;
        let mut returned = pin!(None);
        let outcome = poll_fn(|cx| {
            loop {
                // Looked at first, so that the last completions are taken before the error.
                let dead_end = self.refill().err().or_else(|| self.dead_end());
                let is_over = dead_end.filter(|_| self.outstanding() == 0);
                if let Poll::Ready(outcome) = self.0.cq.hub().poll_message(cx, Some(self.0.id)) {
                    return Poll::Ready(outcome);
                }
                if let Some(error) = is_over {
                    return Poll::Ready(Err(error.into()));
                }
                if dead_end.is_none() && self.watch_for_failure(cx) {
                    continue;
                }
                let Some(pool) =
                    self.0.supply.get().filter(|_| dead_end.is_none() && self.has_room())
                else {
                    // Other tasks would wait behind a turn at the pool that nobody polls.
                    returned.set(None);
                    return Poll::Pending;
                };
                if returned.is_none() {
                    returned.set(Some(pool.take()));
                }
                let buffer =
                    ready!(returned.as_mut().as_pin_mut().expect("it was just set").poll(cx));
                returned.set(None);
                // A refusal shows at the next refill.
                let _ = self.post_now(buffer, 0);
            }
        })
        .await;
        returned.set(None);
        // The peer may answer this message before the next call.
        let _ = self.refill();
        outcome
    }

    fn refill(&self) -> Result<(), PostError> {
        let Some(pool) = self.0.supply.get() else { return Ok(()) };
        let mut queue = self.queue();
        while either!(&mut *queue, queue => queue.has_room())
            && let Some(buffer) = pool.try_take()
        {
            either!(&mut *queue, queue => queue.post_recv(buffer, 0))
                .map_err(|rejected| rejected.error)?;
        }
        Ok(())
    }

    /// Why it takes no receive, however long it waits.
    fn dead_end(&self) -> Option<PostError> {
        either!(&*self.queue(), queue => queue.refusal())
    }

    /// Has the task woken if the queue pair fails, and says whether it has just done so.
    fn watch_for_failure(&self, cx: &Context<'_>) -> bool {
        let Queue::Own(queue) = &*self.queue() else { return false };
        queue.handle().failures().watch(cx.waker());
        queue.refusal().is_some()
    }

    fn outstanding(&self) -> usize {
        either!(&*self.queue(), queue => queue.outstanding())
    }

    fn post_now<S: Sink>(&self, sink: S, tag: u64) -> Result<(), Rejected<S>> {
        either!(&mut *self.queue(), queue => queue.post_recv(sink, tag))
    }

    fn has_room(&self) -> bool {
        either!(&mut *self.queue(), queue => queue.has_room())
    }

    fn queue(&self) -> MutexGuard<'_, Queue<T>> {
        lock(&self.0.queue)
    }
}

impl<T: Service> Drop for Inner<T> {
    fn drop(&mut self) {
        let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
        let outstanding = || either!(&*queue, queue => queue.outstanding());
        self.cq.hub().with(|state| state.close_lane(self.id, outstanding()));
    }
}

impl<T: Service> fmt::Debug for RecvQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        either!(&*self.queue(), queue => queue.fmt(f))
    }
}
