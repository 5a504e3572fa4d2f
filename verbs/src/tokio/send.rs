use super::CompletionQueue;
use super::turns::Turns;
use crate::kind::{self, CarriedBy};
use crate::lock;
use crate::queues::QueueId;
use crate::service::{Rc, Service};
use crate::{
    Completion, Destination, Error, ErrorKind, Features, PostError, Postable, QueuePairHandle,
    QueuePairId, Region, Rejected, RemoteRegion, Request, Result, Segment, Shared, Sink, Source,
};
use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::task::coop::consume_budget;

/// A send queue that tasks share. They get its room in turn. It derefs to its queue pair's handle.
#[derive(Clone)]
pub struct SendQueue<T: Service = Rc>(Arc<Inner<T>>);

struct Inner<T: Service> {
    /// It may be locked under the hub's lock, and never the other way round.
    queue: Mutex<crate::SendQueue<T>>,
    turns: Turns,
    id: QueueId,
    handle: QueuePairHandle,
    cq: CompletionQueue,
}

impl<T: Service> SendQueue<T> {
    pub(super) fn new(cq: CompletionQueue, queue: crate::SendQueue<T>) -> Self {
        let (id, handle) = (queue.queue_id(), queue.handle().clone());
        let inner =
            Arc::new(Inner { queue: Mutex::new(queue), turns: Turns::default(), id, handle, cq });
        inner.cq.hub().with(|state| {
            state.open_lane(id, true);
            state.send_queues.insert(inner.handle.id(), Arc::<Inner<T>>::downgrade(&inner));
        });
        Self(inner)
    }

    pub(super) fn find(cq: &CompletionQueue, id: QueuePairId) -> Option<Self> {
        let found = cq.hub().with(|state| state.send_queues.get(&id).cloned());
        found?.upgrade()?.downcast().ok().map(Self)
    }

    /// Posts a request as soon as the queue has room. Its completion is awaited apart, so that one
    /// task can have many in flight.
    pub async fn post<K: CarriedBy<T>, M: Postable>(
        &self,
        request: Request<K, M>,
    ) -> Result<Operation, Rejected<M::Returned, Error>> {
        match self.room_for(1).await {
            Ok(room) => room.fill(|queue, key| queue.post(request, key)).map_err(Rejected::widen),
            Err(error) => Err(Rejected { error, memory: request.into_memory().hand_back() }),
        }
    }

    /// Posts a request and awaits it. A refusal or a failure is an error, and drops the memory.
    pub async fn run<K: CarriedBy<T>, M: Postable>(
        &self,
        request: Request<K, M>,
    ) -> Result<Completion> {
        let operation = self.post(request).await.map_err(Error::from)?;
        let completion = operation.await?;
        completion.result()?;
        Ok(completion)
    }

    /// [Runs](Self::run) a send.
    pub async fn send(&self, source: impl Source) -> Result<Completion>
    where
        kind::Send: CarriedBy<T>,
    {
        self.run(Request::send(source)).await
    }

    /// [Runs](Self::run) a datagram.
    pub async fn send_to<'d>(&self, source: impl Source, to: &'d Destination) -> Result<Completion>
    where
        kind::Datagram<'d>: CarriedBy<T>,
    {
        self.run(Request::send(source).to(to)).await
    }

    /// [Runs](Self::run) a write.
    pub async fn write(&self, source: impl Source, to: RemoteRegion) -> Result<Completion>
    where
        kind::Write: CarriedBy<T>,
    {
        self.run(Request::write(source, to)).await
    }

    /// The queue, once `slots` are free.
    #[inline]
    async fn room_for(&self, slots: usize) -> Result<Room<'_, T>> {
        consume_budget().await;
        if self.0.turns.nobody_waits()
            && let Some(room) = self.try_room(slots)
        {
            return Ok(room);
        }
        let _turn = self.0.turns.take().await;
        loop {
            let has_room = || Self::has_room(&mut lock(&self.0.queue), slots);
            poll_fn(|cx| self.0.cq.hub().poll_room(cx, self.0.id, has_room)).await?;
            if let Some(room) = self.try_room(slots) {
                return Ok(room);
            }
        }
    }

    #[inline]
    fn try_room(&self, slots: usize) -> Option<Room<'_, T>> {
        let cq = &self.0.cq;
        let key = cq.hub().with(|state| state.begin_operation());
        let mut queue = lock(&self.0.queue);
        if Self::has_room(&mut queue, slots) {
            return Some(Room { queue, key, cq });
        }
        drop(queue);
        cq.hub().with(|state| state.forget_refused(key));
        None
    }

    /// If so many slots can never be free, the post that follows says why.
    #[inline]
    fn has_room(queue: &mut crate::SendQueue<T>, slots: usize) -> bool {
        queue.has_room(slots) || slots > queue.handle().limits().send_depth as usize
    }
}

/// A locked queue, and the key for the operation that must now be posted to it.
struct Room<'a, T: Service> {
    queue: MutexGuard<'a, crate::SendQueue<T>>,
    key: usize,
    cq: &'a CompletionQueue,
}

impl<T: Service> Room<'_, T> {
    #[inline]
    fn fill<E>(
        self,
        post: impl FnOnce(&mut crate::SendQueue<T>, u64) -> Result<(), E>,
    ) -> Result<Operation, E> {
        let Self { mut queue, key, cq } = self;
        let outcome = post(&mut queue, key as u64);
        drop(queue);
        outcome.inspect_err(|_| cq.hub().with(|state| state.forget_refused(key)))?;
        Ok(Operation { key: Some(key), cq: cq.clone() })
    }
}

impl SendQueue<Rc> {
    /// [Runs](Self::run) a read.
    pub async fn read(&self, sink: impl Sink, from: RemoteRegion) -> Result<Completion> {
        self.run(Request::read(sink, from)).await
    }

    /// [Probes](Request::probe) the peer. If it does not answer in time, the queue pair is aborted.
    ///
    /// The probe waits behind earlier requests. The runtime needs its timer enabled.
    pub async fn probe(&self, timeout: Duration) -> Result<()> {
        let Ok(outcome) = tokio::time::timeout(timeout, self.run(Request::probe())).await else {
            self.abort()?;
            let message = format_args!("the peer did not answer within {timeout:?}");
            return Err(Error::new(ErrorKind::TimedOut, "probe", message));
        };
        outcome.map(drop)
    }

    /// [Writes segments](crate::SendQueue::post_write_segments), however many there are, and then
    /// sends the [`notice`](crate::SendQueue::post_write_segments_and_notify) if there is one.
    ///
    /// Dropping it stops the segments that have not been posted, and the notice.
    pub async fn write_segments<S: Shared + Clone>(
        &self,
        source: &S,
        to: RemoteRegion,
        segments: &[Segment],
        notice: Option<&[u8]>,
    ) -> Result<()> {
        let is_confirmed = self.pd().context().has(Features::ORDERED_COMPLETIONS);
        self.run_segments(segments, notice, is_confirmed, |queue, part, notice, key| {
            let source = source.clone();
            match notice {
                Some(notice) => queue.post_write_segments_and_notify(source, to, part, notice, key),
                None => queue.post_write_segments(source, to, part, key),
            }
            .map_err(|rejected| rejected.error)
        })
        .await
    }

    /// [Reads segments](crate::SendQueue::post_read_segments), however many there are.
    pub async fn read_segments(
        &self,
        sink: &Region,
        from: RemoteRegion,
        segments: &[Segment],
    ) -> Result<()> {
        self.run_segments(segments, None, true, |queue, part, _, key| {
            queue
                .post_read_segments(sink.clone(), from, part, key)
                .map_err(|rejected| rejected.error)
        })
        .await
    }

    /// Each part takes half of the queue, so that the device has the next while one completes.
    /// `is_confirmed` says whether a part that completes is known to have landed.
    async fn run_segments(
        &self,
        segments: &[Segment],
        notice: Option<&[u8]>,
        is_confirmed: bool,
        post: impl Fn(&mut crate::SendQueue, &[Segment], Option<&[u8]>, u64) -> Result<usize, PostError>,
    ) -> Result<()> {
        if segments.is_empty() {
            return Err(PostError::NoSegments.into());
        }
        let part_length = (self.limits().send_depth as usize / 2).max(1);
        let mut parts = segments.chunks(part_length);
        let (mut in_flight, mut done) = (VecDeque::new(), 0);
        let mut refusal = Ok(());
        loop {
            if in_flight.len() < 2
                && refusal.is_ok()
                && let Some(part) = parts.next()
            {
                let notice = notice.filter(|_| parts.len() == 0);
                let room = self.room_for(part.len() + usize::from(notice.is_some())).await?;
                let posted = room.fill(|queue, key| post(queue, part, notice, key).map(drop));
                // An earlier part's failure says more than the refusal that it causes.
                refusal = posted.map(|operation| in_flight.push_back((operation, part.len())));
                continue;
            }
            let Some((operation, count)) = in_flight.pop_front() else { break };
            operation
                .await?
                .result()
                .map_err(|error| error.after(if is_confirmed { done } else { 0 }))?;
            done += count;
        }
        refusal.map_err(|error| {
            Error::from(error).context(format_args!("it stopped after {done} segments were posted"))
        })
    }
}

impl<T: Service> Drop for Inner<T> {
    fn drop(&mut self) {
        let queue = self.queue.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.cq.hub().with(|state| {
            state.send_queues.remove(&self.handle.id());
            state.close_lane(self.id, queue.outstanding());
        });
    }
}

impl<T: Service> Deref for SendQueue<T> {
    type Target = QueuePairHandle;

    fn deref(&self) -> &QueuePairHandle {
        &self.0.handle
    }
}

impl<T: Service> fmt::Debug for SendQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendQueue").field(&self.0.handle).finish()
    }
}

/// A posted request, as a future of its completion. Await it by `&mut` to keep it through a timeout.
///
/// The completion may be a failure, and its tag means nothing. The error is for a runtime that has
/// shut down. Dropping this [abandons](CompletionQueue::abandoned) the completion.
#[derive(Debug)]
pub struct Operation {
    key: Option<usize>,
    cq: CompletionQueue,
}

impl Future for Operation {
    type Output = Result<Completion>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(key) = self.key else {
            let message = "the operation has given its completion already";
            return Poll::Ready(Err(Error::new(ErrorKind::InvalidState, "completion", message)));
        };
        let completion = ready!(self.cq.hub().poll_operation(cx, key))?;
        self.key = None;
        Poll::Ready(Ok(completion))
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.cq.hub().with(|state| state.abandon_operation(key));
        }
    }
}
