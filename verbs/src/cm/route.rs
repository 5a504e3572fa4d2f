//! The client's side.

use super::connection::timed_out;
use super::error::of_status;
use super::handshake::Applicant;
use super::link::{End, Link, Owner};
use super::options::{choose_device, device_of, look_up};
use super::service::{Service, spawn};
use super::watch::{Blocking, Waiter, block_on};
use super::{ConnectError, Connection, Refusal, ResolveOptions};
use crate::raw::cm::{EventKind, IdOption, Message, Parameters, explain_resolution, reason};
use crate::{Context, Device, QueuePairHandle, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, future};

/// A queue pair that was reset can ask again before the peer has seen its last connection end.
const STALE_RETRIES: u32 = 40;
const STALE_PAUSE: Duration = Duration::from_millis(50);

/// Finds the device that reaches a listener. Nothing is sent to the listener yet.
///
/// Of several addresses it takes the first that resolves. A loopback address resolves to `shm0`,
/// unless a `roce` device on loopback has been asked for.
#[doc(alias = "rdma_resolve_addr", alias = "rdma_resolve_route", alias = "rdma_getaddrinfo")]
pub fn resolve(address: impl ToSocketAddrs) -> Result<Route> {
    resolve_with(address, &ResolveOptions::default())
}

/// Resolves in a chosen way.
pub fn resolve_with(address: impl ToSocketAddrs, options: &ResolveOptions) -> Result<Route> {
    block_on(Route::find::<Blocking>(look_up("resolve_addr", address)?, options))
}

/// The way to a listener, for one connection.
pub struct Route {
    link: Owner,
    context: Context,
    local: SocketAddr,
    peer: SocketAddr,
    options: ResolveOptions,
    /// The name's further addresses.
    others: Vec<SocketAddr>,
}

/// How one request ended.
enum Outcome {
    Connected(Connection),
    Stale(ConnectError),
    Failed(ConnectError),
}

impl Route {
    /// The device that reaches the listener.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// That device, opened. All routes and requests on it share one context while anything holds it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The listener's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// Connects `qp`, and sends the listener up to 56 bytes (251 on iWARP). Post receives first.
    ///
    /// Where nobody listens, it tries the name's further addresses on the same device. That refusal
    /// leaves `qp` as it was, and so does a bad argument. After any other failure `qp` flushes.
    #[doc(alias = "rdma_connect")]
    pub fn connect(
        self,
        qp: &QueuePairHandle,
        private_data: &[u8],
    ) -> Result<Connection, ConnectError> {
        block_on(self.connect_by::<Blocking>(qp, private_data))
    }

    /// `addresses` has at least one.
    pub(crate) async fn find<W: Waiter>(
        mut addresses: Vec<SocketAddr>,
        options: &ResolveOptions,
    ) -> Result<Self> {
        let mut first_error = None;
        while !addresses.is_empty() {
            match Self::find_one::<W>(addresses.remove(0), options).await {
                Ok(route) => return Ok(Self { others: addresses, ..route }),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.expect("there is an address"))
    }

    async fn find_one<W: Waiter>(peer: SocketAddr, options: &ResolveOptions) -> Result<Self> {
        const VERB: &str = "resolve_addr";
        let service = Service::get(VERB)?;
        let link = Link::follow(&service, service.create_id());
        let id = link.0.id()?;
        choose_device(&id, options.device.as_deref())?;
        id.resolve_addr(options.source, peer, options.timeout)?;
        let unresolved = |error| explain_resolution(error, peer);
        step::<W>(&link.0, VERB, EventKind::ADDR_RESOLVED, options).await.map_err(unresolved)?;
        let device = device_of(VERB, &id, options.device.as_deref())?;
        id.resolve_route(options.timeout).map_err(unresolved)?;
        let routed = step::<W>(&link.0, "resolve_route", EventKind::ROUTE_RESOLVED, options);
        routed.await.map_err(unresolved)?;
        let addresses = id.addresses()?;
        let (local, peer) = (addresses.local.unwrap_or(peer), addresses.peer.unwrap_or(peer));
        let (context, options) = (service.context(device)?, options.clone());
        Ok(Self { link, context, local, peer, options, others: Vec::new() })
    }

    pub(crate) async fn connect_by<W: Waiter>(
        mut self,
        qp: &QueuePairHandle,
        private_data: &[u8],
    ) -> Result<Connection, ConnectError> {
        self.link.0.service.owner.check("connect")?;
        let applicant =
            Applicant::new(("connect", Message::Connect), self.device(), qp, private_data)?;
        let mut options = self.options.clone();
        options.device = Some(self.device().name().into());
        let mut stale_retries = STALE_RETRIES;
        loop {
            let (peer, mut others) = (self.peer, std::mem::take(&mut self.others));
            let error = match self.request::<W>(applicant.clone()).await {
                Outcome::Connected(connection) => return Ok(connection),
                Outcome::Stale(error) if stale_retries > 0 => {
                    stale_retries -= 1;
                    W::within(STALE_PAUSE, future::pending::<()>()).await;
                    others.insert(0, peer);
                    error
                }
                Outcome::Failed(error) if error.refusal() == Some(&Refusal::NoListener) => error,
                Outcome::Stale(error) | Outcome::Failed(error) => {
                    qp.fail_disconnected(|| true);
                    return Err(error);
                }
            };
            if others.is_empty() {
                return Err(error);
            }
            self = Self::find::<W>(others, &options).await.map_err(|_| error)?;
        }
    }

    async fn request<W: Waiter>(self, applicant: Applicant) -> Outcome {
        let Self { link, context, local, peer, options, .. } = self;
        let link = link.give_to(&applicant.qp);
        let (attempt, mut doubt) = (link.attempt(), FailOnDrop(Some(applicant.qp.clone())));
        if let Err(error) = send_request(&link, &applicant) {
            link.end(End::Local(error));
        }
        let answer = link.state.until(|state| match (&state.response, &state.end) {
            _ if state.is_dialing => None,
            (Some(response), _) => Some(Ok(response.clone())),
            (None, end) => end.clone().map(Err),
        });
        let answer = W::within(options.timeout, answer).await.unwrap_or_else(|| {
            let what = format!("{peer} has not answered");
            Err(End::Local(timed_out("connect", &what, Some(options.timeout))))
        });
        doubt.0 = None;
        let response = match answer {
            Ok(response) => response,
            Err(end) => return failure(end, peer, context.device().name()),
        };
        applicant.attach(&link);
        let private_data = response.private_data.as_slice().into();
        let connection = Connection { link: link.clone(), local, peer, private_data };
        if let Err(error) = W::offload(move || confirm(&link, applicant, response)).await {
            return Outcome::Failed(error.into());
        }
        attempt.succeed();
        Outcome::Connected(connection)
    }
}

/// A request that is dropped unanswered may still be accepted, so its queue pair is spent.
struct FailOnDrop(Option<QueuePairHandle>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|qp| qp.fail_disconnected(|| true));
    }
}

/// Waits for one step of resolving.
async fn step<W: Waiter>(
    link: &Link,
    verb: &'static str,
    wanted: EventKind,
    options: &ResolveOptions,
) -> Result<()> {
    let outcome = link.state.until(|state| match &state.end {
        Some(End::Event(EventKind::ADDR_ERROR | EventKind::ROUTE_ERROR, status, _)) => {
            Some(Err(of_status(verb, *status)))
        }
        Some(end) => Some(Err(end.clone().into_error())),
        None => (state.resolved == Some(wanted)).then_some(Ok(())),
    });
    let outcome = W::within(options.timeout, outcome).await;
    outcome.unwrap_or_else(|| Err(timed_out(verb, "no answer", Some(options.timeout))))
}

fn send_request(link: &Arc<Link>, applicant: &Applicant) -> Result<()> {
    let id = link.id()?;
    if !applicant.is_iwarp() {
        return id.connect(&applicant.parameters);
    }
    if applicant.options.traffic_class != 0 {
        id.set_option(IdOption::TypeOfService(applicant.options.traffic_class))?;
    }
    drop(id);
    link.state.with(|state| state.is_dialing = true);
    let (dialed, applicant) = (link.clone(), applicant.clone());
    spawn("connect", "rdma-verbs-dial", move || dial(&dialed, applicant))
        .inspect_err(|_| link.state.with(|state| state.is_dialing = false))
}

/// On iWARP nothing cuts a connect short: the call, and the closing of its id and its queue pair, all
/// wait for TCP and for the peer. So a thread holds all three, and the caller can give up on time.
fn dial(link: &Link, applicant: Applicant) {
    if let Err(error) = link.id().and_then(|id| id.connect(&applicant.parameters)) {
        link.end(End::Local(error));
    }
    let abandoned = block_on(link.state.until(|state| match (&state.response, &state.end) {
        (Some(_), _) => Some(None),
        (None, Some(_)) => Some(state.take_id()),
        (None, None) => None,
    }));
    drop((abandoned, applicant));
    link.state.update(|state| state.is_dialing = false);
}

fn confirm(link: &Link, applicant: Applicant, mut response: Parameters) -> Result<()> {
    if applicant.is_iwarp() {
        // siw reports the two depths the other way round from its requests, so trust neither alone.
        response.initiator_depth = response.initiator_depth.min(response.responder_depth);
        return applicant.join(link, &response, |_, _| Ok(()));
    }
    applicant.join(link, &response, |id, _| {
        id.establish().map(|()| link.state.update(|state| state.is_established = true))
    })
}

fn failure(end: End, peer: SocketAddr, device: &str) -> Outcome {
    match end {
        End::Event(kind, status, private_data) => {
            let error = ConnectError::of_event((kind, status, private_data), peer, device);
            let is_stale = (kind, status) == (EventKind::REJECTED, reason::STALE_CONNECTION);
            if is_stale { Outcome::Stale(error) } else { Outcome::Failed(error) }
        }
        End::Local(error) if error.errno() == libc::ECONNREFUSED => {
            Outcome::Failed(ConnectError::no_listener(peer, device))
        }
        End::Local(error) => Outcome::Failed(error.into()),
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.device().name();
        f.debug_struct("Route").field("peer", &self.peer).field("device", &device).finish()
    }
}
