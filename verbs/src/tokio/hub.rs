//! Routes one completion queue's completions to the tasks that wait for them.
//!
//! Completions are polled only under the lock, and a task looks for what it wants and leaves its
//! waker under that same lock. So no wake-up falls between the two.

use crate::lock;
use crate::queues::QueueId;
use crate::{Completion, CompletionError, Error, QueuePairId, Result, Status};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::any::Any;
use std::collections::VecDeque;
use std::mem;
use std::sync::{Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Waker};
use tokio::sync::mpsc::UnboundedSender;

pub(super) struct Hub(Mutex<State>);

pub(super) struct State {
    pub(super) cq: crate::CompletionQueue,
    routes: Routes,
    /// The send queues that were handed over, whatever their services.
    pub(super) send_queues: FxHashMap<QueuePairId, Weak<dyn Any + Send + Sync>>,
    /// Set by each completion, whoever polled it.
    pub(super) was_busy: bool,
    /// A task has begun to wait since the last completion.
    pub(super) is_awaited: bool,
    /// Why no task will be woken again.
    fault: Option<Error>,
}

#[derive(Default)]
struct Routes {
    lanes: FxHashMap<QueueId, Lane>,
    /// For queues that were not handed over.
    strays: Lane,
    /// Until the program asks for those, it has no use for what a queue that it dropped leaves.
    wants_strays: bool,
    /// By the tag that each was posted with.
    operations: Slab<Progress>,
    abandoned: Option<UnboundedSender<Completion>>,
    later: Later,
}

/// What is done once the lock is free, as it runs other code.
#[derive(Default)]
struct Later {
    wake: Vec<Waker>,
    drop: Vec<Completion>,
}

/// One work queue. Its tasks take turns, so one waker of each kind is enough.
#[derive(Default)]
struct Lane {
    has_operations: bool,
    inbox: VecDeque<Completion>,
    wants_message: Option<Waker>,
    wants_room: Option<Waker>,
    /// Once the queue has been dropped: how many completions are still to come.
    remaining: Option<usize>,
}

enum Progress {
    Posted(Option<Waker>),
    Done(Completion),
    Abandoned,
}

/// Does what was left for later as it unlocks. Being a guard, it lets results be built in place.
struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(state) = self.0.take_if(|state| !state.routes.later.is_empty()) {
            Later::finish(state);
        }
    }
}

impl Later {
    #[inline]
    fn is_empty(&self) -> bool {
        self.wake.is_empty() && self.drop.is_empty()
    }

    fn finish(mut state: MutexGuard<'_, State>) {
        let later = &mut state.routes.later;
        // One waker is the common case, and leaving the list spares it an allocation.
        let last = later.wake.pop();
        let rest = (!later.is_empty()).then(|| mem::take(later));
        drop(state);
        rest.into_iter().flat_map(|rest| rest.wake).chain(last).for_each(Waker::wake);
    }
}

impl Hub {
    pub(super) fn new(cq: crate::CompletionQueue) -> Self {
        Self(Mutex::new(State {
            cq,
            routes: Routes::default(),
            send_queues: FxHashMap::default(),
            was_busy: false,
            is_awaited: false,
            fault: None,
        }))
    }

    #[inline(always)]
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut locked = Locked(Some(lock(&self.0)));
        action(locked.0.as_mut().expect("it was just locked"))
    }

    /// Gives what `look` finds, now or after a poll of the queue. Otherwise it leaves the waker in
    /// `place`.
    #[inline(always)]
    fn poll_for<R>(
        &self,
        cx: &Context<'_>,
        mut look: impl FnMut(&mut Routes) -> Option<R>,
        place: impl Fn(&mut Routes) -> &mut Option<Waker>,
    ) -> Poll<Result<R>> {
        self.with(|state| {
            for has_polled in [false, true] {
                if let Some(found) = look(&mut state.routes) {
                    return Poll::Ready(Ok(found));
                }
                // This task needs no waking for what it finds by itself.
                *place(&mut state.routes) = None;
                if has_polled || !state.dispatch() {
                    break;
                }
            }
            if let Some(fault) = &state.fault {
                return Poll::Ready(Err(fault.clone()));
            }
            *place(&mut state.routes) = Some(cx.waker().clone());
            state.is_awaited = true;
            Poll::Pending
        })
    }

    /// The next completion of a receive queue or, for `None`, of the queues that were not handed over.
    pub(super) fn poll_message(
        &self,
        cx: &Context<'_>,
        queue: Option<QueueId>,
    ) -> Poll<Result<Completion>> {
        self.poll_for(
            cx,
            |routes| {
                routes.wants_strays |= queue.is_none();
                routes.lane(queue).inbox.pop_front()
            },
            |routes| &mut routes.lane(queue).wants_message,
        )
    }

    pub(super) fn poll_room(
        &self,
        cx: &Context<'_>,
        queue: QueueId,
        mut has_room: impl FnMut() -> bool,
    ) -> Poll<Result<()>> {
        if has_room() {
            return Poll::Ready(Ok(()));
        }
        let look = |_: &mut Routes| has_room().then_some(());
        self.poll_for(cx, look, |routes| &mut routes.lane(Some(queue)).wants_room)
    }

    /// The completion of an operation. Its key is spent if this gives one.
    pub(super) fn poll_operation(&self, cx: &Context<'_>, key: usize) -> Poll<Result<Completion>> {
        self.poll_for(
            cx,
            |routes| routes.take_done(key),
            |routes| match &mut routes.operations[key] {
                Progress::Posted(waker) => waker,
                _ => unreachable!("a future waits only for an operation that is under way"),
            },
        )
    }
}

impl State {
    /// Routes the completions that are there, and says whether there were any.
    pub(super) fn dispatch(&mut self) -> bool {
        let mut any = false;
        for completion in self.cq.poll() {
            self.routes.route(completion);
            any = true;
        }
        self.was_busy |= any;
        self.is_awaited &= !any;
        any
    }

    pub(super) fn open_lane(&mut self, queue: QueueId, has_operations: bool) {
        let mut lane = Lane { has_operations, ..Lane::default() };
        let strays = &mut self.routes.strays.inbox;
        if !has_operations && !strays.is_empty() {
            (lane.inbox, *strays) = strays.drain(..).partition(|stray| stray.queue == queue);
        }
        self.routes.lanes.insert(queue, lane);
    }

    pub(super) fn wake_lane(&mut self, queue: QueueId) {
        let waiting = self.routes.lane(Some(queue)).wants_message.take();
        self.routes.later.wake.extend(waiting);
    }

    pub(super) fn close_lane(&mut self, queue: QueueId, outstanding: usize) {
        let lane = self.routes.lane(Some(queue));
        lane.remaining = Some(outstanding);
        mem::take(&mut lane.inbox).into_iter().for_each(|unread| self.routes.abandon(unread));
        if outstanding == 0 {
            self.routes.lanes.remove(&queue);
        }
    }

    /// A key for an operation that is about to be posted.
    #[inline]
    pub(super) fn begin_operation(&mut self) -> usize {
        self.routes.operations.insert(Progress::Posted(None))
    }

    pub(super) fn forget_refused(&mut self, key: usize) {
        self.routes.operations.remove(key);
    }

    pub(super) fn abandon_operation(&mut self, key: usize) {
        match self.routes.take_done(key) {
            Some(completion) => self.routes.abandon(completion),
            None => self.routes.operations[key] = Progress::Abandoned,
        }
    }

    pub(super) fn send_abandoned_to(&mut self, sender: UnboundedSender<Completion>) {
        self.routes.abandoned = Some(sender);
    }

    /// Ends every wait, now and from now on, with `fault`.
    pub(super) fn fail(&mut self, fault: Error) {
        self.fault.get_or_insert(fault);
        let Routes { lanes, strays, operations, later, .. } = &mut self.routes;
        lanes.values_mut().chain([strays]).for_each(|lane| lane.wake(later));
        for (_, progress) in operations {
            if let Progress::Posted(waker) = progress {
                later.wake.extend(waker.take());
            }
        }
    }
}

impl Lane {
    fn wake(&mut self, later: &mut Later) {
        later.wake.extend(self.wants_message.take());
        later.wake.extend(self.wants_room.take());
    }
}

impl Routes {
    fn lane(&mut self, queue: Option<QueueId>) -> &mut Lane {
        match queue {
            Some(queue) => self.lanes.get_mut(&queue).expect("a lane outlives its queue"),
            None => &mut self.strays,
        }
    }

    #[inline(always)]
    fn route(&mut self, completion: Completion) {
        let queue = completion.queue;
        let is_cancelled = || {
            // siw flushes as it closes a queue pair, which then has no link to report.
            let is_of_closed = |error: CompletionError| {
                error.status() == Status::CANCELLED || error.link().is_none()
            };
            completion.result().is_err_and(is_of_closed)
        };
        let lane = match self.lanes.get_mut(&queue) {
            Some(lane) => lane,
            None if !self.wants_strays && is_cancelled() => return self.abandon(completion),
            None => &mut self.strays,
        };
        lane.wake(&mut self.later);
        if !lane.has_operations && lane.remaining.is_none() {
            return lane.inbox.push_back(completion);
        }
        let has_operations = lane.has_operations;
        lane.remaining = lane.remaining.map(|remaining| remaining - 1);
        if lane.remaining == Some(0) {
            self.lanes.remove(&queue);
        }
        if has_operations { self.finish(completion) } else { self.abandon(completion) }
    }

    #[inline(always)]
    fn finish(&mut self, completion: Completion) {
        let key = completion.tag() as usize;
        match &mut self.operations[key] {
            Progress::Posted(waker) => {
                self.later.wake.extend(waker.take());
                self.operations[key] = Progress::Done(completion);
            }
            _ => {
                self.operations.remove(key);
                self.abandon(completion);
            }
        }
    }

    #[inline(always)]
    fn take_done(&mut self, key: usize) -> Option<Completion> {
        if !matches!(self.operations[key], Progress::Done(_)) {
            return None;
        }
        let Progress::Done(completion) = self.operations.remove(key) else { return None };
        Some(completion)
    }

    fn abandon(&mut self, completion: Completion) {
        let unwanted = match &self.abandoned {
            Some(sender) => sender.send(completion).err().map(|refused| refused.0),
            None => Some(completion),
        };
        self.later.drop.extend(unwanted);
    }
}
