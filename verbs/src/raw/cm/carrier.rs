//! Which connection manager serves an address, and why none does.

use super::provider;
use crate::device::DEVICE_VARIABLE;
use crate::diagnosis::{Quoted, blame_interfaces};
use crate::limits::invalid;
use crate::{Device, Error, ErrorKind, Provider, Result};
use nix::ifaddrs::getifaddrs;
use rdma_verbs_providers::contract::Device as _;
use rdma_verbs_providers::machine::how_to_add_device;
use rdma_verbs_providers::roce;
use std::any::Any;
use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

/// A provider of connection management.
#[derive(Clone, PartialEq)]
pub(crate) enum Carrier {
    Kernel,
    Roce(Arc<roce::Device>),
    Shm,
}

impl Carrier {
    pub(crate) fn of(device: &Device) -> Self {
        match (device.0.clone() as Arc<dyn Any + Send + Sync>).downcast() {
            Ok(device) => Self::Roce(device),
            Err(_) if device.provider() == Some(Provider::Shm) => Self::Shm,
            Err(_) => Self::Kernel,
        }
    }

    pub(super) fn open(&self, verb: &'static str) -> Result<Arc<dyn provider::Channel>> {
        match self {
            Self::Kernel => provider::ucma::open(verb),
            Self::Roce(device) => provider::roce::open(verb, device.clone()),
            Self::Shm => provider::shm::open(verb),
        }
    }

    /// The `roce` devices that the environment asks for, and that a wildcard covers.
    pub(super) fn roce_within(wildcard: IpAddr) -> Result<impl Iterator<Item = Self>> {
        let is_covered =
            move |own: &Arc<roce::Device>| wildcard.is_ipv6() || own.address().is_ipv4();
        Ok(asked_for()?.into_iter().filter(is_covered).map(Self::Roce))
    }

    /// That of the default device: `shm0` if the environment names it, or if there is no other.
    pub(super) fn preferred() -> Result<Self> {
        let candidates = Device::default_candidates()?;
        if candidates.iter().all(|device| Self::of(device) == Self::Kernel) {
            return Ok(Self::Kernel);
        }
        Ok(Self::of(&Device::first_active(candidates)))
    }

    /// The one for a local address that is no wildcard.
    pub(super) fn at(
        verb: &'static str,
        address: SocketAddr,
        chosen: Option<Self>,
    ) -> Result<Self> {
        let local = address.ip();
        if !local.is_loopback() && interface_with(verb, local)?.is_none() {
            let error = Error::os(verb, nix::errno::Errno::EADDRNOTAVAIL);
            let explanation = format_args!("{local} is not an address of this machine");
            return Err(error.explain(ErrorKind::InvalidArgument, explanation));
        }
        Self::toward(verb, (Some(local), address), chosen)
    }

    /// The one that reaches `peer`, from `source` if that is given.
    pub(super) fn toward(
        verb: &'static str,
        (source, peer): (Option<IpAddr>, SocketAddr),
        chosen: Option<Self>,
    ) -> Result<Self> {
        let candidates = match &chosen {
            Some(Self::Roce(device)) => vec![device.clone()],
            Some(_) => Vec::new(),
            None => asked_for()?,
        };
        match (roce_toward(verb, candidates, source, peer)?, chosen) {
            (Some(device), _) => Ok(Self::Roce(device)),
            (None, Some(Self::Roce(device))) => {
                let (name, own) = (&device.info().name, device.address());
                let message = match source.filter(|source| *source != own) {
                    Some(source) => format!("{name} has the address {own}, not {source}"),
                    None => format!("{name} has the address {own}, with no route to {}", peer.ip()),
                };
                Err(Error::new(ErrorKind::Unreachable, verb, message))
            }
            (None, chosen) => Self::other_toward(verb, peer.ip(), chosen),
        }
    }

    /// Loopback is left to `shm0`. The kernel cannot connect to it on rxe or siw, and takes a
    /// listener there for a wildcard that other machines can reach.
    fn other_toward(verb: &'static str, peer: IpAddr, chosen: Option<Self>) -> Result<Self> {
        if peer.is_loopback() {
            let message = format_args!(
                "only shm0 serves {peer}; for another device, use the address of its network interface"
            );
            return if chosen == Some(Self::Kernel) {
                Err(invalid(verb, message))
            } else {
                Ok(Self::Shm)
            };
        }
        if chosen.clone().map_or_else(Self::preferred, Ok)? == Self::Kernel {
            return Ok(Self::Kernel);
        }
        if interface_with(verb, peer)?.is_some() {
            return Ok(Self::Shm);
        }
        if chosen == Some(Self::Shm) {
            let message = format_args!("{peer} is on another machine, which shm0 does not reach");
            return Err(Error::new(ErrorKind::Unreachable, verb, message));
        }
        if Device::list()?.iter().any(|device| Self::of(device) == Self::Kernel) {
            return Ok(Self::Kernel);
        }
        let interface = interface_toward(verb, (peer, 1).into());
        let message = format_args!(
            "{peer} is on another machine, and this one has no RDMA device toward it; set {}={} for RoCE in user space or, {}",
            roce::VARIABLE,
            Quoted(interface.as_deref().unwrap_or("INTERFACE")),
            how_to_add_device(interface.as_deref())
        );
        Err(Error::new(ErrorKind::NoDevice, verb, message))
    }
}

/// The `roce` devices that the environment asks for, the default one first. No other may be opened.
fn asked_for() -> Result<Vec<Arc<roce::Device>>> {
    let mut devices: Vec<_> = roce::listed()?.into_iter().map(Arc::new).collect();
    if env::var(DEVICE_VARIABLE).is_ok_and(|name| roce::named(&name).is_some())
        && let Carrier::Roce(named) = Carrier::preferred()?
    {
        devices.retain(|device| device.address() != named.address());
        devices.insert(0, named);
    }
    Ok(devices)
}

/// The device that has `source`. Without one, that with the route's source address, or else with
/// another address of that interface, since each process needs an address of its own.
fn roce_toward(
    verb: &'static str,
    mut devices: Vec<Arc<roce::Device>>,
    source: Option<IpAddr>,
    peer: SocketAddr,
) -> Result<Option<Arc<roce::Device>>> {
    devices.retain(|device| {
        let own = device.address();
        source.is_none_or(|source| source == own)
            && (own.is_ipv4(), own.is_loopback()) == (peer.is_ipv4(), peer.ip().is_loopback())
    });
    if devices.is_empty() || source.is_some() {
        return Ok(devices.pop());
    }
    let Some(routed) = source_toward(verb, peer)? else { return Ok(None) };
    let Some(interface) = interface_with(verb, routed)? else { return Ok(None) };
    // An IPv4 address may carry a label, as in `eth0:1`.
    devices.retain(|device| device.interface(1).as_deref() == interface.split(':').next());
    Ok(devices.into_iter().min_by_key(|device| device.address() != routed))
}

/// The form that providers take: IPv4 as such, and a link-local address with its interface.
pub(super) fn normalize(verb: &'static str, address: SocketAddr) -> Result<SocketAddr> {
    match (address, address.ip().to_canonical()) {
        (SocketAddr::V6(v6), IpAddr::V6(ip))
            if ip.is_unicast_link_local() && v6.scope_id() == 0 =>
        {
            Err(invalid(
                verb,
                format_args!("{ip} is link-local, so name its interface: {ip}%INTERFACE"),
            ))
        }
        (_, ip @ IpAddr::V4(_)) => Ok((ip, address.port()).into()),
        _ => Ok(address),
    }
}

/// As in TCP, a wildcard destination means this machine.
pub(super) fn destination(mut peer: SocketAddr) -> SocketAddr {
    match peer.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => peer.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => peer.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    peer
}

fn interface_with(verb: &'static str, wanted: IpAddr) -> Result<Option<String>> {
    let all = Error::unless_exhausted(getifaddrs().map_err(|errno| Error::os(verb, errno)))?;
    let owner = all.into_iter().flatten().find(|interface| {
        interface.address.is_some_and(|own| {
            own.as_sockaddr_in().is_some_and(|own| own.ip() == wanted)
                || own.as_sockaddr_in6().is_some_and(|own| own.ip() == wanted)
        })
    });
    Ok(owner.map(|interface| interface.interface_name))
}

/// For a message, if it can be found.
fn interface_toward(verb: &'static str, peer: SocketAddr) -> Option<String> {
    interface_with(verb, source_toward(verb, peer).ok()??).ok()?
}

/// Connecting a datagram socket looks the route up, and sends nothing.
fn source_toward(verb: &'static str, peer: SocketAddr) -> Result<Option<IpAddr>> {
    let any = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { IpAddr::from([0u8; 16]) };
    let look_up = || {
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(peer)?;
        socket.local_addr().map(|source| source.ip())
    };
    Error::unless_exhausted(look_up().map_err(|cause| Error::os(verb, cause)))
}

fn no_device(error: Error, what: String, interface: Option<String>) -> Error {
    let place = interface.as_ref().map_or("an interface".into(), |name| Quoted(name).to_string());
    let remedy = how_to_add_device(interface.as_deref());
    let explanation = format_args!("{what} {place}, which has no active RDMA device; {remedy}");
    error.explain(ErrorKind::NoDevice, explanation)
}

/// Says why an id could not be bound, or could not listen.
pub(super) fn explain_binding(error: Error, local: SocketAddr) -> Error {
    match error.errno() {
        // The kernel gives the second for a clash with a wildcard.
        libc::EADDRINUSE | libc::EADDRNOTAVAIL => error.explain(
            ErrorKind::AddressInUse,
            format_args!(
                "port {} is in use: by another RDMA listener or, with an iWARP device, by a TCP socket",
                local.port()
            ),
        ),
        libc::ENODEV if !local.ip().is_unspecified() => {
            let interface = interface_with(error.verb(), local.ip()).ok().flatten();
            no_device(error, format!("{} is on", local.ip()), interface)
        }
        _ => error,
    }
}

/// Says why an address or a route could not be resolved.
pub(crate) fn explain_resolution(error: Error, peer: SocketAddr) -> Error {
    if error.kind() == ErrorKind::Exhausted {
        return error;
    }
    if let Some(explained) = blame_interfaces(&error) {
        return explained;
    }
    let ip = peer.ip();
    match error.errno() {
        libc::ENODEV => {
            let interface = interface_toward(error.verb(), peer);
            no_device(error, format!("the route to {ip} leaves by"), interface)
        }
        libc::ETIMEDOUT | libc::ENODATA => error.explain(
            ErrorKind::TimedOut,
            format_args!("{ip} was not found in time; check that `ping {ip}` works from here"),
        ),
        _ => error.context(format_args!("there is no route to {ip}")),
    }
}
