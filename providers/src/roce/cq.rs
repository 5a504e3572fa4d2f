//! Completion queues and their channels.

use super::context::Home;
use super::driver::Driver;
use super::protocol::CqPlan;
use crate::completions::{CompletionRing, Outlet, Source};
use crate::contract::{self, CqRequest, Error, EventKind, NewCompletionQueue, Result, downcast};
use crate::process::Process;
use crate::soft::{Events, Object, Subject, Ticket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A queue of events, of which only the subjects count.
pub(super) struct Channel {
    events: Arc<Events>,
    process: Process,
}

impl Channel {
    pub(super) fn new(home: &Home) -> Result<Self> {
        const VERB: &str = "create_comp_channel";
        let process = home.enter(VERB)?.process;
        Ok(Self {
            events: Arc::new(Events::new().map_err(|cause| Error::os(VERB, cause))?),
            process,
        })
    }
}

impl contract::CompletionChannel for Channel {
    fn take_event(&self) -> Result<Option<u64>> {
        self.process.check("get_cq_event")?;
        Ok(self.events.take().map(|event| event.element))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// The polling end. The engine completes each request once, and touches no memory of it afterwards.
pub(crate) struct Poller {
    driver: Arc<Driver>,
    id: u32,
    is_filled: Arc<AtomicBool>,
}

impl Poller {
    /// Only a poll that would find nothing turns to the socket. So a program first deals with what
    /// it has, and its replies and new requests leave together.
    #[inline(never)]
    pub(crate) fn gather(&mut self, out: &mut impl Outlet, is_empty: bool) {
        let state = if self.is_filled.load(Ordering::Relaxed) {
            Some(self.driver.lock())
        } else {
            is_empty.then(|| self.driver.poll(&self.is_filled)).flatten()
        };
        if let Some(mut state) = state {
            let cq = state.engine.cq(self.id);
            out.fill(|| cq.pop());
        }
    }
}

pub(super) struct CompletionQueue {
    home: Arc<Home>,
    pub(super) id: u32,
    subject: Subject,
    channel: Option<Arc<Events>>,
    _ticket: Ticket,
}

impl CompletionQueue {
    pub(super) fn create(home: &Arc<Home>, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        const VERB: &str = "create_cq";
        let (port, capacity) = (home.enter(VERB)?, request.capacity);
        let _ticket = port.quota.take(VERB, Object::CompletionQueue)?;
        let channel =
            request.channel.map(|channel| downcast::<Channel>(VERB, channel)).transpose()?;
        let channel = channel.map(|channel| channel.events.clone());
        let is_filled = Arc::new(AtomicBool::new(false));
        let identity = Arc::as_ptr(&is_filled).addr();
        let (subject, bell) =
            (Subject::CompletionQueue { token: request.token, identity }, channel.clone());
        let id = port.driver.lock().engine.create_cq(CqPlan {
            capacity,
            is_filled: is_filled.clone(),
            wake: Box::new(move || {
                bell.iter().for_each(|bell| bell.raise(EventKind::default(), subject))
            }),
            notify: home.notifier(subject),
        });
        let id = id.map_err(|cause| Error::os(VERB, cause))?;
        let control = Box::new(Self { home: home.clone(), id, subject, channel, _ticket });
        let source = Source::Roce(Poller { driver: port.driver.clone(), id, is_filled });
        let ring =
            CompletionRing::filled_by(source, capacity).map_err(|cause| Error::os(VERB, cause))?;
        Ok(NewCompletionQueue { control, ring, capacity })
    }
}

impl contract::CompletionQueue for CompletionQueue {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        let driver = &self.home.enter("req_notify_cq")?.driver;
        driver.act(|state| {
            state.engine.cq(self.id).arm(solicited_only);
            driver.stop_polling(state);
        });
        Ok(())
    }

    fn resize(&self, ring: &mut CompletionRing, capacity: u32) -> Result<u32> {
        let port = self.home.enter("resize_cq")?;
        let room = port.driver.lock().engine.cq(self.id).make_room(capacity);
        room.map_err(|cause| Error::os("resize_cq", cause))?;
        ring.resize_private(capacity)?;
        port.driver.lock().engine.cq(self.id).resize(capacity);
        Ok(capacity)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let Ok(port) = self.home.enter("destroy_cq") {
            port.driver.lock().engine.destroy_cq(self.id);
            self.channel
                .iter()
                .chain([&self.home.events])
                .for_each(|events| events.forget(self.subject));
        }
    }
}
