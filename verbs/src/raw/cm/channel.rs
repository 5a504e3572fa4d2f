use super::provider;
use super::{Carrier, Event, Id};
use crate::lock;
use crate::wait::Deadline;
use crate::{Error, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rdma_verbs_providers::process::Process;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

const VERB: &str = "get_cm_event";

type Lane = (Carrier, Arc<dyn provider::Channel>);

/// The events of some ids, on any devices. Clones share it, and its ids keep it open.
///
/// Its descriptor is readable while an event waits. On `shm0` it is also readable when only the
/// sockets need attention, and then [`try_event`](Self::try_event) finds nothing.
#[derive(Clone)]
#[doc(alias = "rdma_event_channel", alias = "rdma_destroy_event_channel")]
pub struct EventChannel(Arc<Inner>);

struct Inner {
    epoll: Epoll,
    /// Each is opened when an id first needs it.
    lanes: Mutex<Vec<Lane>>,
    owner: Process,
}

impl EventChannel {
    /// Makes a channel. It needs no device.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn new() -> Result<Self> {
        Process::prepare("create_event_channel")?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|errno| Error::os("create_event_channel", errno))?;
        Ok(Self(Arc::new(Inner { epoll, lanes: Mutex::default(), owner: Process::current() })))
    }

    /// Makes an id for reliable connections, in the TCP port space.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self) -> Id {
        Id::new(self, None)
    }

    /// Takes the next event, if one waits.
    ///
    /// After a failure, the ids on kernel devices have no more events.
    pub fn try_event(&self) -> Result<Option<Event>> {
        let mut lanes = self.lanes(VERB)?;
        for _ in 0..lanes.len() {
            // In turns, so that a busy one starves no other.
            lanes.rotate_left(1);
            let (carrier, lane) = lanes[0].clone();
            let taken = lane.take_event().inspect_err(|_| {
                lanes.remove(0);
                let _ = self.0.epoll.delete(lane.as_fd());
            });
            if let Some(provider::Event { key, kind, status, parameters, request }) = taken? {
                let request = request.map(|part| Id::new(self, Some((carrier, part.into()))));
                return Ok(Some(Event { key, kind, status, parameters, request }));
            }
        }
        Ok(None)
    }

    /// Waits for the next event. `None` means that the time ran out.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
        self.owner().check(VERB)?;
        Deadline::after(timeout.into()).until_taken(VERB, self.as_fd(), || self.try_event())
    }

    pub(super) fn owner(&self) -> Process {
        self.0.owner
    }

    pub(super) fn lane(
        &self,
        verb: &'static str,
        carrier: &Carrier,
    ) -> Result<Arc<dyn provider::Channel>> {
        let mut lanes = self.lanes(verb)?;
        if let Some((_, lane)) = lanes.iter().find(|(open, _)| open == carrier) {
            return Ok(lane.clone());
        }
        // Or each `roce` address that the process has ever had would keep its descriptors.
        let is_spare = |(_, lane): &mut Lane| Arc::strong_count(lane) == 1 && lane.is_spare();
        for (_, spare) in lanes.extract_if(.., is_spare) {
            let _ = self.0.epoll.delete(spare.as_fd());
        }
        let lane = carrier.open(verb)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
        self.0.epoll.add(lane.as_fd(), readable).map_err(|errno| Error::os(verb, errno))?;
        lanes.push((carrier.clone(), lane.clone()));
        Ok(lane)
    }

    fn lanes(&self, verb: &'static str) -> Result<MutexGuard<'_, Vec<Lane>>> {
        self.owner().check(verb)?;
        Ok(lock(&self.0.lanes))
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.0.as_fd()
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventChannel").field(&self.as_fd()).finish()
    }
}
