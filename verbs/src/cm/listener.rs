//! The server's side.

use super::connection::timed_out;
use super::error::closure;
use super::handshake::Applicant;
use super::link::Link;
use super::options::{choose_device, device_of, look_up};
use super::service::{Recipient, Service};
use super::watch::{Blocking, Signal, Waiter, Watch, block_on, block_within};
use super::{Connection, ListenOptions};
use crate::limits::not_zero;
use crate::raw::cm::{Addresses, Carrier, Event, EventKind, Id, Message, Parameters};
use crate::{Context, Device, Error, ErrorKind, QueuePairHandle, Result};
use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

const VERB: &str = "get_request";
/// How often to draw a port that is free for RDMA, and that iWARP then finds taken by TCP.
const PORT_DRAWS: usize = 8;

/// Takes requests for connections. Dropping it rejects those that wait, and ends no connection.
///
/// Its descriptor is readable while a request waits.
#[doc(alias = "rdma_listen")]
pub struct Listener {
    id: Id,
    local: SocketAddr,
    device: Option<String>,
    queue: Arc<Queue>,
    service: Arc<Service>,
}

struct Queue {
    waiting: Watch<Waiting>,
    backlog: usize,
    is_on_kernel: bool,
}

#[derive(Default)]
struct Waiting {
    requests: VecDeque<(Id, Parameters)>,
    failure: Option<Error>,
}

impl Waiting {
    fn take(&mut self) -> Option<Result<(Id, Parameters)>> {
        self.failure.clone().map(Err).or_else(|| self.requests.pop_front().map(Ok))
    }
}

impl Signal for Waiting {
    fn is_raised(&self) -> bool {
        !self.requests.is_empty() || self.failure.is_some()
    }
}

impl Recipient for Queue {
    fn deliver(&self, Event { kind, status, parameters, request, .. }: Event) {
        let _rejected = self.waiting.update(|waiting| match request {
            Some(id) if waiting.requests.len() < self.backlog => {
                waiting.requests.push_back((id, parameters));
                None
            }
            None if kind == EventKind::DEVICE_REMOVAL => {
                waiting.failure = Some(closure(kind, status));
                None
            }
            surplus => surplus,
        });
    }

    fn lose_kernel(&self, cause: &Error) {
        if self.is_on_kernel {
            self.waiting.update(|waiting| waiting.failure = Some(cause.clone()));
        }
    }
}

impl Listener {
    /// Listens on the first of the addresses that can be bound. Port 0 asks for a free one.
    ///
    /// A wildcard listens on every device, and a loopback address on `shm0`. A `roce` device that
    /// has been asked for serves its own address.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &ListenOptions::default())
    }

    /// Listens in a chosen way.
    pub fn bind_with(address: impl ToSocketAddrs, options: &ListenOptions) -> Result<Self> {
        not_zero("listen", "backlog", options.backlog as usize)?;
        let mut first_error = None;
        for address in look_up("bind", address)? {
            let mut draws = if address.port() == 0 { PORT_DRAWS } else { 1 };
            let error = loop {
                draws -= 1;
                match Self::bind_one(address, options) {
                    Ok(listener) => return Ok(listener),
                    Err(error) if draws > 0 && error.kind() == ErrorKind::AddressInUse => {}
                    Err(error) => break error,
                }
            };
            first_error.get_or_insert(error);
        }
        Err(first_error.expect("there is an address"))
    }

    fn bind_one(address: SocketAddr, options: &ListenOptions) -> Result<Self> {
        let (service, device) = (Service::get("bind")?, options.device.clone());
        let id = service.create_id();
        choose_device(&id, device.as_deref())?;
        id.bind(address)?;
        let local = id.addresses()?.local.unwrap_or(address);
        if !local.ip().is_unspecified() {
            device_of("bind", &id, device.as_deref())?;
        }
        let queue = Arc::new(Queue {
            waiting: Watch::default(),
            backlog: options.backlog as usize,
            is_on_kernel: id.is_carried_by(Carrier::Kernel),
        });
        queue.waiting.descriptor("bind")?;
        service.enrol(id.key(), queue.clone());
        let listener = Self { id, local, device, queue, service };
        listener.id.listen(options.backlog)?;
        Ok(listener)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Waits for the next request.
    #[doc(alias = "rdma_get_request")]
    pub fn next(&self, timeout: impl Into<Option<Duration>>) -> Result<Request> {
        let timeout = timeout.into();
        block_within(timeout, self.until_request())
            .unwrap_or_else(|| Err(timed_out(VERB, "no request has come", timeout)))
    }

    /// Takes the next request, if one waits.
    pub fn try_next(&self) -> Result<Option<Request>> {
        block_within(Some(Duration::ZERO), self.until_request()).transpose()
    }

    /// A request leaves the queue only in the poll that returns it.
    pub(crate) async fn until_request(&self) -> Result<Request> {
        self.service.owner.check(VERB)?;
        loop {
            let (id, parameters) = self.queue.waiting.until(Waiting::take).await?;
            // One on another device, or on one that has gone, is dropped and so rejected.
            if let Some(device) =
                Error::unless_exhausted(device_of(VERB, &id, self.device.as_deref()))?
                && let Some(Addresses { local: Some(local), peer: Some(peer) }) =
                    Error::unless_exhausted(id.addresses())?
            {
                let (context, service) = (self.service.context(device)?, self.service.clone());
                return Ok(Request { id, parameters, local, peer, context, service });
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.waiting.descriptor(VERB).expect("binding has made it")
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.service.owner.is_current() {
            self.service.withdraw(self.id.key());
        }
    }
}

/// A client that waits for an answer. Dropping it rejects the client.
pub struct Request {
    id: Id,
    parameters: Parameters,
    local: SocketAddr,
    peer: SocketAddr,
    context: Context,
    service: Arc<Service>,
}

impl Request {
    /// The address that the client asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The device that the request came in on.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// That device, opened. All routes and requests on it share one context while anything holds it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What the client sent. InfiniBand and RoCE pad it with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.parameters.private_data
    }

    /// Connects `qp` to the client, and sends it up to 196 bytes (251 on iWARP).
    ///
    /// Post receives first, and let the client send first: iWARP needs both. This does not wait for
    /// the client to confirm. If the client has gone, the connection is closed already and `qp` flushes.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, qp: &QueuePairHandle, private_data: &[u8]) -> Result<Connection> {
        block_on(self.accept_by::<Blocking>(qp, private_data))
    }

    /// Turns the client away, and sends it up to 148 bytes (251 on iWARP).
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.service.owner.check("reject")?;
        match self.id.reject(private_data) {
            Err(error) if error.kind() == ErrorKind::LimitExceeded => Err(error),
            // A client that has gone needs no answer.
            _ => Ok(()),
        }
    }

    pub(crate) async fn accept_by<W: Waiter>(
        self,
        qp: &QueuePairHandle,
        private_data: &[u8],
    ) -> Result<Connection> {
        self.service.owner.check("accept")?;
        let applicant =
            Applicant::new(("accept", Message::Accept), self.device(), qp, private_data)?;
        let Self { id, parameters, local, peer, service, .. } = self;
        let link = Link::follow(&service, id).give_to(qp);
        applicant.attach(&link);
        let attempt = link.attempt();
        let private_data = parameters.private_data.as_slice().into();
        let connection = Connection { link: link.clone(), local, peer, private_data };
        match W::offload(move || applicant.join(&link, &parameters, Id::accept)).await {
            // The device cannot reach the client, which is one more way of its having gone.
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable) => {}
            joined => joined?,
        }
        attempt.succeed();
        Ok(connection)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.device().name();
        f.debug_struct("Request").field("peer", &self.peer).field("device", &device).finish()
    }
}
