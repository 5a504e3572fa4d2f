//! Completions, from when they happen until a poll takes them.

use super::Notify;
use crate::contract::{EventKind, Status, WorkCompletion};
use crate::heap;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// What a new completion queue is to be.
pub struct CqPlan {
    /// The most completions that wait in it.
    pub capacity: u32,
    /// Kept set while any does, so that a poller can tell without asking the engine.
    pub is_filled: Arc<AtomicBool>,
    /// Called at the completion that it was armed for.
    pub wake: Box<dyn Fn() + Send>,
    /// Hears of an overrun.
    pub notify: Notify,
}

pub(crate) struct Completions {
    plan: CqPlan,
    queue: VecDeque<WorkCompletion>,
    /// If it is armed, whether for solicited completions only.
    armed: Option<bool>,
    has_overrun: bool,
}

impl Completions {
    pub(super) fn new(plan: CqPlan) -> io::Result<Self> {
        let queue = heap::with_capacity(plan.capacity as usize)?.into();
        Ok(Self { plan, queue, armed: None, has_overrun: false })
    }

    #[inline]
    pub(super) fn push(&mut self, completion: WorkCompletion, is_solicited: bool) {
        if self.queue.len() >= self.plan.capacity as usize {
            if !std::mem::replace(&mut self.has_overrun, true) {
                (self.plan.notify)(EventKind::CQ_ERR);
            }
            return;
        }
        self.queue.push_back(completion);
        self.plan.is_filled.store(true, Ordering::Relaxed);
        let is_urgent = is_solicited || completion.status != Status::SUCCESS;
        if self.armed.take_if(|solicited_only| is_urgent || !*solicited_only).is_some() {
            (self.plan.wake)();
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<WorkCompletion> {
        if self.queue.len() == 1 {
            self.plan.is_filled.store(false, Ordering::Relaxed);
            self.has_overrun = false;
        }
        self.queue.pop_front()
    }

    pub(crate) fn arm(&mut self, solicited_only: bool) {
        self.armed = Some(solicited_only && self.armed != Some(false));
    }

    /// Goes before [`resize`](Self::resize), which then cannot fail.
    pub(crate) fn make_room(&mut self, capacity: u32) -> io::Result<()> {
        heap::make_room_in_queue(&mut self.queue, capacity as usize)
    }

    /// What is queued stays, even if it is more.
    pub(crate) fn resize(&mut self, capacity: u32) {
        self.plan.capacity = capacity;
    }
}
