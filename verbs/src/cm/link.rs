//! One id's life, from resolving or accepting until its connection has ended.

use super::error::closure;
use super::service::{Recipient, Service, spawn};
use super::watch::{Signal, Watch};
use crate::control::WeakHandle;
use crate::raw::cm::{Carrier, Event, EventKind, Id, Key, Parameters};
use crate::{Error, ErrorKind, QueuePairHandle, Result};
use std::sync::Arc;

pub(super) struct Link {
    pub(super) service: Arc<Service>,
    pub(super) state: Watch<State>,
    key: Key,
}

#[derive(Default)]
pub(super) struct State {
    /// It goes as soon as the peer needs nothing more from it.
    id: Option<Arc<Id>>,
    /// The queue pair to fail when the link ends.
    pub(super) qp: Option<WeakHandle>,
    /// The last step of resolving that has succeeded.
    pub(super) resolved: Option<EventKind>,
    /// What the peer sent when it accepted.
    pub(super) response: Option<Parameters>,
    pub(super) is_established: bool,
    /// A disconnect is a message that may be lost, so the id repeats it until the peer answers.
    pub(super) repeats_disconnect: bool,
    /// A thread is connecting on iWARP, where dropping the id would wait for the outcome.
    pub(super) is_dialing: bool,
    pub(super) end: Option<End>,
    /// The link has ended, and its queue pair has failed.
    pub(super) is_closed: bool,
}

#[derive(Clone)]
pub(super) enum End {
    Event(EventKind, i32, Vec<u8>),
    Local(Error),
}

impl End {
    pub(super) fn by_this_side() -> Self {
        Self::Local(Error::new(ErrorKind::Disconnected, "connection", "this side has disconnected"))
    }

    pub(super) fn into_error(self) -> Error {
        match self {
            Self::Event(kind, status, _) => closure(kind, status),
            Self::Local(error) => error,
        }
    }
}

impl Signal for State {
    fn is_raised(&self) -> bool {
        self.is_closed
    }
}

impl State {
    /// For the thread that dials.
    pub(super) fn take_id(&mut self) -> Option<Arc<Id>> {
        self.id.take()
    }
}

impl Link {
    /// Starts to follow an id's events. The link lasts until it ends, at the latest with its owner.
    pub(super) fn follow(service: &Arc<Service>, id: Id) -> Owner {
        let link =
            Arc::new(Self { service: service.clone(), state: Watch::default(), key: id.key() });
        link.state.with(|state| state.id = Some(Arc::new(id)));
        service.enrol(link.key, link.clone());
        Owner(link)
    }

    pub(super) fn attempt(self: &Arc<Self>) -> Attempt {
        Attempt(Some(self.clone()))
    }

    /// The id, unless the link has ended.
    pub(super) fn id(&self) -> Result<Arc<Id>> {
        self.state.with(|state| match &state.end {
            Some(end) => Err(end.clone().into_error()),
            None => Ok(state.id.clone().expect("only an end takes the id")),
        })
    }

    /// Fails the queue pair, and then tells the peer. The first cause is the one that is kept.
    pub(super) fn end(&self, end: End) {
        let is_local = matches!(end, End::Local(_));
        let (is_first, qp) = self.state.with(|state| {
            let is_first = state.end.is_none();
            state.end.get_or_insert(end);
            (is_first, state.qp.clone())
        });
        let has_seen_qp = qp.is_some();
        // The queue pair may have been reset meanwhile, and belong to another connection.
        if let Some(qp) = qp.and_then(|qp| qp.upgrade()) {
            qp.fail_disconnected(|| self.state.with(|state| state.qp.is_some()));
            // Closing may wait for a peer, which the service's thread must not do.
            if let Some(last) = qp.into_last() {
                // Without a thread it closes here.
                let _ = spawn("destroy_qp", "rdma-verbs-close", move || drop(last));
            }
        }
        if is_first || !is_local {
            self.release_id(is_local);
        }
        self.state.update(|state| {
            // One that was attached meanwhile has yet to be failed, by its own handshake.
            state.qp.take_if(|_| has_seen_qp);
            state.is_closed = true;
        });
    }

    /// iWARP also reports a disconnect when the local queue pair fails, as it does in closing.
    fn explain_disconnect(&self) -> End {
        let qp = self.state.with(|state| state.qp.clone().filter(|_| !state.repeats_disconnect));
        match qp.map(|qp| qp.is_held()) {
            None => End::Event(EventKind::DISCONNECTED, 0, Vec::new()),
            Some(false) => End::by_this_side(),
            Some(true) => {
                let message = "the peer has disconnected or ended, or a queue pair has failed";
                End::Local(Error::new(ErrorKind::Disconnected, "connection", message))
            }
        }
    }

    /// Dropping the id says all that the peer needs to hear, but only once.
    fn release_id(&self, is_local: bool) {
        let lingering = self.state.with(|state| {
            state
                .id
                .clone()
                .filter(|_| is_local && state.is_established && state.repeats_disconnect)
        });
        if lingering.is_none_or(|id| id.disconnect().is_err()) {
            self.service.withdraw(self.key);
            drop(self.state.with(|state| {
                let is_pending = state.is_dialing && state.response.is_none();
                state.id.take_if(|_| !is_pending)
            }));
        }
    }
}

impl Recipient for Link {
    fn deliver(&self, Event { kind, status, parameters, .. }: Event) {
        match kind {
            EventKind::ADDR_RESOLVED | EventKind::ROUTE_RESOLVED => {
                self.state.update(|state| state.resolved = Some(kind));
            }
            EventKind::CONNECT_RESPONSE | EventKind::ESTABLISHED => self.state.update(|state| {
                if state.end.is_none() {
                    state.is_established |= kind == EventKind::ESTABLISHED;
                    state.response.get_or_insert(parameters);
                }
            }),
            EventKind::ADDR_CHANGE | EventKind::TIMEWAIT_EXIT => {}
            EventKind::DISCONNECTED => self.end(self.explain_disconnect()),
            _ => self.end(End::Event(kind, status, parameters.private_data)),
        }
    }

    fn lose_kernel(&self, cause: &Error) {
        let id = self.state.with(|state| state.id.clone());
        if id.is_some_and(|id| id.is_carried_by(Carrier::Kernel)) {
            self.end(End::Local(cause.clone()));
            self.release_id(false);
        }
    }
}

/// Ends a link when it is dropped, and leaves the queue pair alone. A route is one, and then its
/// queue pair.
pub(super) struct Owner(pub(super) Arc<Link>);

impl Owner {
    /// Hands the link to a queue pair.
    pub(super) fn give_to(self, qp: &QueuePairHandle) -> Arc<Link> {
        let link = self.0.clone();
        qp.hold_connection(Box::new(self));
        link
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.0.service.owner.is_current() {
            self.0.state.with(|state| state.qp = None);
            self.0.end(End::by_this_side());
        }
    }
}

/// Ends a link and fails its queue pair, unless the handshake runs to its end.
pub(super) struct Attempt(Option<Arc<Link>>);

impl Attempt {
    pub(super) fn succeed(mut self) {
        self.0 = None;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(link) = self.0.take().filter(|link| link.service.owner.is_current()) {
            link.end(End::by_this_side());
        }
    }
}
