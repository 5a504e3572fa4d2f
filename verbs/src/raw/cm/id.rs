use super::carrier::{destination, explain_binding, explain_resolution, normalize};
use super::provider;
use super::{Addresses, Carrier, EventChannel, IdOption, Key, Parameters};
use crate::limits::{at_most, invalid};
use crate::lock;
use crate::{
    AddressVector, Device, Error, ErrorKind, GlobalRoute, QpAttributes, QpState, QueuePairHandle,
    Result, Transport,
};
use rdma_verbs_providers::process::Process;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

/// How often a wildcard draws a port that one provider has free and another has not.
const PORT_DRAWS: usize = 32;

type Part = (Carrier, Arc<dyn provider::Id>);

/// A listener, or one end of a connection.
///
/// Its address decides whether the kernel, `roce` or `shm0` serves it; a wildcard listener has all.
/// Dropping it refuses its request or ends its connection, and discards its unread events. On iWARP
/// that waits for the outcome of a connect that is under way.
#[doc(alias = "rdma_cm_id", alias = "rdma_destroy_id")]
pub struct Id {
    key: Key,
    owner: Process,
    device: OnceLock<(Device, u8)>,
    state: Mutex<State>,
}

struct State {
    channel: EventChannel,
    /// None until it has an address.
    parts: Vec<Part>,
    /// For the parts that are yet to be made.
    options: Vec<IdOption>,
    chosen: Option<Carrier>,
}

/// What can carry private data.
#[derive(Clone, Copy)]
pub(crate) enum Message {
    Connect,
    Accept,
    Reject,
}

/// `shm0` keeps RoCE's limits, so that a program which works there works on an adapter.
pub(crate) fn check_private_data(message: Message, device: &Device, bytes: &[u8]) -> Result<()> {
    let (verb, limit) = match message {
        Message::Connect => ("connect", 56),
        Message::Accept => ("accept", 196),
        Message::Reject => ("reject", 148),
    };
    // The kernel takes 255 for iWARP, but siw adds four bytes to a length that it keeps in eight bits.
    let limit = if device.transport() == Transport::IWARP { 251 } else { limit };
    let name = format!("the limit on {}", device.name());
    at_most(verb, ("the length of the private data", bytes.len()), (&name, limit))
}

impl Id {
    pub(super) fn new(channel: &EventChannel, part: Option<Part>) -> Self {
        let key = part.as_ref().map_or_else(Key::unused, |(_, part)| part.key());
        let parts = Vec::from_iter(part);
        let state = State { channel: channel.clone(), parts, options: Vec::new(), chosen: None };
        Self { key, owner: channel.owner(), device: OnceLock::new(), state: Mutex::new(state) }
    }

    /// What its events carry.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Sets an option.
    #[doc(alias = "rdma_set_option")]
    pub fn set_option(&self, option: IdOption) -> Result<()> {
        let mut state = self.lock("set_option")?;
        state.parts.iter().try_for_each(|(_, part)| part.set_option(option))?;
        state.options.push(option);
        Ok(())
    }

    /// Claims a local address. Port 0 asks for a free one.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        const VERB: &str = "bind";
        let (mut state, address) = (self.lock(VERB)?, normalize(VERB, address)?);
        if !state.parts.is_empty() {
            return Err(Error::new(ErrorKind::InvalidState, VERB, "the id has an address already"));
        }
        let carriers = match state.chosen.clone() {
            chosen if !address.ip().is_unspecified() => vec![Carrier::at(VERB, address, chosen)?],
            Some(chosen) => vec![chosen],
            None => {
                // Where the kernel's devices are wanted, a failure to listen on them must show.
                let has_kernel = Carrier::preferred()? == Carrier::Kernel
                    || state.channel.lane(VERB, &Carrier::Kernel).is_ok();
                let kernel = has_kernel.then_some(Carrier::Kernel).into_iter();
                kernel.chain(Carrier::roce_within(address.ip())?).chain([Carrier::Shm]).collect()
            }
        };
        let mut draws = if address.port() == 0 { PORT_DRAWS } else { 1 };
        state.parts = loop {
            draws -= 1;
            match self.bind_all(&state, &carriers, address) {
                Err(error) if draws > 0 && error.kind() == ErrorKind::AddressInUse => {}
                bound => break bound?,
            }
        };
        Ok(())
    }

    fn bind_all(
        &self,
        state: &State,
        carriers: &[Carrier],
        mut address: SocketAddr,
    ) -> Result<Vec<Part>> {
        let bind = |carrier: &Carrier| {
            let part = self.make_part("bind", state, carrier)?;
            part.1.bind(address).map_err(|error| explain_binding(error, address))?;
            address = part.1.addresses()?.local.unwrap_or(address);
            Ok(part)
        };
        carriers.iter().map(bind).collect()
    }

    /// Starts to take requests. An id without an address is bound to a free port first.
    ///
    /// The kernel keeps up to `backlog` unread requests, and as many as it can for 0.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        if self.lock("listen")?.parts.is_empty() {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let local = self.addresses()?.local;
        let listening =
            self.lock("listen")?.parts.iter().try_for_each(|(_, part)| part.listen(backlog));
        listening.map_err(|error| local.into_iter().fold(error, explain_binding))
    }

    /// Starts to find the device that reaches `peer`. It ends in `ADDR_RESOLVED` or `ADDR_ERROR`.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        const VERB: &str = "resolve_addr";
        let (mut state, peer) = (self.lock(VERB)?, destination(normalize(VERB, peer)?));
        let source = source.map(|source| normalize(VERB, source)).transpose()?;
        if let Some(source) = source.filter(|source| source.is_ipv4() != peer.is_ipv4()) {
            let (source, peer) = (source.ip(), peer.ip());
            let message = format_args!("{source} and {peer} are of different IP versions");
            return Err(invalid(VERB, message));
        }
        let specific = source.filter(|source| !source.ip().is_unspecified());
        specific.map(|source| Carrier::at(VERB, source, None)).transpose()?;
        let bound = if let [(only, _)] = &state.parts[..] { Some(only) } else { None };
        let ends = (specific.map(|source| source.ip()), peer);
        let carrier = Carrier::toward(VERB, ends, bound.or(state.chosen.as_ref()).cloned())?;
        let part = match state.parts.iter().find(|(own, _)| *own == carrier) {
            Some(part) => part.clone(),
            None => self.make_part(VERB, &state, &carrier)?,
        };
        part.1.resolve_addr(source, peer, timeout).map_err(|error| match source {
            Some(source) => explain_binding(error, source),
            None => explain_resolution(error, peer),
        })?;
        state.parts = vec![part];
        Ok(())
    }

    /// Starts to find the path. It ends in `ROUTE_RESOLVED` or `ROUTE_ERROR`.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        self.part("resolve_route")?.resolve_route(timeout)
    }

    /// Its addresses, as far as they are known.
    #[doc(alias = "rdma_get_local_addr", alias = "rdma_get_peer_addr")]
    #[doc(alias = "rdma_get_src_port", alias = "rdma_get_dst_port")]
    pub fn addresses(&self) -> Result<Addresses> {
        self.first_part("query_route")?.map_or(Ok(Addresses::default()), |part| part.addresses())
    }

    /// Its device and that device's port, once it has an address that is no wildcard.
    pub fn device(&self) -> Result<Option<(&Device, u8)>> {
        if self.device.get().is_none()
            && let Some(part) = self.first_part("query_route")?
            && let Some((device, port)) = part.device()?
        {
            self.device.get_or_init(|| (Device(device), port));
        }
        Ok(self.device.get().map(|(device, port)| (device, *port)))
    }

    /// The attributes that take its queue pair to INIT, RTR or RTS. The last two are known once the
    /// peer's request or response has come. On iWARP the driver makes those two steps: see
    /// [`adopt`](Self::adopt).
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn init_qp_attr(&self, state: QpState) -> Result<QpAttributes> {
        self.part("init_qp_attr")?.qp_attributes(state)
    }

    /// Sends a request. On siw it blocks for the TCP handshake, and fails at once if nobody listens.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, parameters: &Parameters) -> Result<()> {
        self.sender("connect", Message::Connect, &parameters.private_data)?.connect(parameters)
    }

    /// Accepts the request that this id came with. Its queue pair is in RTS by now, except on iWARP.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, parameters: &Parameters) -> Result<()> {
        self.sender("accept", Message::Accept, &parameters.private_data)?.accept(parameters)
    }

    /// Refuses the request that this id came with.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.sender("reject", Message::Reject, private_data)?.reject(private_data)
    }

    /// Answers `CONNECT_RESPONSE`, once its queue pair is in RTS.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        self.part("establish")?.establish()
    }

    /// On iWARP, where the driver takes a queue pair to RTS, lets `qp` post as one that is there.
    ///
    /// `terms` has its two read depths. A server that polls on another thread does this before it
    /// accepts, and a client on `ESTABLISHED`.
    pub fn adopt(&self, qp: &QueuePairHandle, terms: &Parameters) -> Result<()> {
        const VERB: &str = "adopt";
        let (peer, (device, port)) =
            self.addresses()?.peer.zip(self.device()?).ok_or_else(|| unresolved(VERB))?;
        if device.transport() != Transport::IWARP {
            let message = "only iWARP moves a queue pair by itself; use `init_qp_attr`";
            return Err(Error::new(ErrorKind::Unsupported, VERB, message));
        }
        let route = Some(GlobalRoute::new(0, peer.ip().into()));
        qp.note_connected(&QpAttributes {
            path: Some(AddressVector { port, route, ..AddressVector::default() }),
            initiator_depth: Some(terms.initiator_depth),
            responder_depth: Some(terms.responder_depth),
            ..QpAttributes::default()
        })
    }

    /// Ends the connection, or answers `DISCONNECTED`.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.part("disconnect")?.disconnect()
    }

    /// Moves it and its unread events to another channel.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&self, channel: &EventChannel) -> Result<()> {
        const VERB: &str = "migrate_id";
        let mut state = self.lock(VERB)?;
        for (carrier, part) in &state.parts {
            part.migrate(&*channel.lane(VERB, carrier)?)?;
        }
        state.channel = channel.clone();
        Ok(())
    }

    /// Has one provider serve it, whatever its address would choose.
    pub(crate) fn choose(&self, carrier: Option<Carrier>) -> Result<()> {
        self.lock("create_id").map(|mut state| state.chosen = carrier)
    }

    pub(crate) fn is_carried_by(&self, carrier: Carrier) -> bool {
        self.lock("query_route")
            .is_ok_and(|state| state.parts.iter().any(|(own, _)| *own == carrier))
    }

    fn lock(&self, verb: &'static str) -> Result<MutexGuard<'_, State>> {
        self.owner.check(verb)?;
        Ok(lock(&self.state))
    }

    fn make_part(&self, verb: &'static str, state: &State, carrier: &Carrier) -> Result<Part> {
        let part = state.channel.lane(verb, carrier)?.create_id(self.key)?;
        state.options.iter().try_for_each(|option| part.set_option(*option))?;
        Ok((carrier.clone(), part.into()))
    }

    fn first_part(&self, verb: &'static str) -> Result<Option<Arc<dyn provider::Id>>> {
        Ok(self.lock(verb)?.parts.first().map(|(_, part)| part.clone()))
    }

    fn part(&self, verb: &'static str) -> Result<Arc<dyn provider::Id>> {
        self.first_part(verb)?.ok_or_else(|| unresolved(verb))
    }

    fn sender(
        &self,
        verb: &'static str,
        message: Message,
        private_data: &[u8],
    ) -> Result<Arc<dyn provider::Id>> {
        let part = self.part(verb)?;
        let (device, _) = self.device()?.ok_or_else(|| unresolved(verb))?;
        check_private_data(message, device, private_data)?;
        Ok(part)
    }
}

fn unresolved(verb: &'static str) -> Error {
    Error::new(ErrorKind::InvalidState, verb, "the id has no peer yet; resolve an address first")
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.key).finish()
    }
}
