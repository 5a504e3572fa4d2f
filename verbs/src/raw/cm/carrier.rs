//! Which connection manager serves an address, and why none does.

use super::provider;
use crate::diagnosis::{Quoted, blame_interfaces};
use crate::limits::invalid;
use crate::{Device, Error, ErrorKind, Provider, Result};
use nix::ifaddrs::getifaddrs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

/// A provider of connection management.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Carrier {
    Kernel,
    Shm,
}

impl Carrier {
    pub(crate) fn of(device: &Device) -> Self {
        if device.provider() == Some(Provider::Shm) { Self::Shm } else { Self::Kernel }
    }

    pub(super) fn open(self, verb: &'static str) -> Result<Arc<dyn provider::Channel>> {
        match self {
            Self::Kernel => provider::ucma::open(verb),
            Self::Shm => provider::shm::open(verb),
        }
    }

    /// That of the default device: `shm0` if the environment names it, or if there is no other.
    pub(super) fn preferred() -> Result<Self> {
        Ok(Self::of(&Device::find_default()?))
    }

    /// The one for a local address that is no wildcard.
    pub(super) fn at(verb: &'static str, local: IpAddr, chosen: Option<Self>) -> Result<Self> {
        if !local.is_loopback() && interface_with(local).is_none() {
            let error = Error::os(verb, nix::errno::Errno::EADDRNOTAVAIL);
            let explanation = format_args!("{local} is not an address of this machine");
            return Err(error.explain(ErrorKind::InvalidArgument, explanation));
        }
        Self::toward(verb, local, chosen)
    }

    /// The one that reaches `peer`.
    ///
    /// Loopback is left to `shm0`. The kernel cannot connect to it on rxe or siw, and takes a
    /// listener there for a wildcard that other machines can reach.
    pub(super) fn toward(verb: &'static str, peer: IpAddr, chosen: Option<Self>) -> Result<Self> {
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
        if chosen.map_or_else(Self::preferred, Ok)? == Self::Kernel {
            return Ok(Self::Kernel);
        }
        if interface_with(peer).is_some() {
            return Ok(Self::Shm);
        }
        if chosen == Some(Self::Shm) {
            let message = format_args!("{peer} is on another machine, which shm0 does not reach");
            return Err(Error::new(ErrorKind::Unreachable, verb, message));
        }
        if Device::list()?.iter().any(|device| Self::of(device) == Self::Kernel) {
            return Ok(Self::Kernel);
        }
        let message = format_args!(
            "{peer} is on another machine, and this one has no RDMA device; {}",
            how_to_add(interface_toward((peer, 1).into()))
        );
        Err(Error::new(ErrorKind::NoDevice, verb, message))
    }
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

fn interface_with(wanted: IpAddr) -> Option<String> {
    let owner = getifaddrs().ok()?.find(|interface| {
        interface.address.is_some_and(|own| {
            own.as_sockaddr_in().is_some_and(|own| own.ip() == wanted)
                || own.as_sockaddr_in6().is_some_and(|own| own.ip() == wanted)
        })
    });
    owner.map(|interface| interface.interface_name)
}

/// Connecting a datagram socket looks the route up, and sends nothing.
fn interface_toward(peer: SocketAddr) -> Option<String> {
    let any = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { IpAddr::from([0u8; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    interface_with(socket.local_addr().ok()?.ip())
}

fn how_to_add(interface: Option<String>) -> String {
    let name = interface.as_deref().unwrap_or("INTERFACE");
    let (device, name) = (Quoted(format!("rxe_{name}")), Quoted(name));
    format!(
        "as root, make a soft-RoCE one with `modprobe rdma_rxe && rdma link add {device} type rxe netdev {name}`"
    )
}

fn no_device(error: Error, what: String, interface: Option<String>) -> Error {
    let place = interface.as_ref().map_or("an interface".into(), |name| Quoted(name).to_string());
    let remedy = how_to_add(interface);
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
            no_device(error, format!("{} is on", local.ip()), interface_with(local.ip()))
        }
        _ => error,
    }
}

/// Says why an address or a route could not be resolved.
pub(crate) fn explain_resolution(error: Error, peer: SocketAddr) -> Error {
    if let Some(explained) = blame_interfaces(&error) {
        return explained;
    }
    let ip = peer.ip();
    match error.errno() {
        libc::ENODEV => {
            no_device(error, format!("the route to {ip} leaves by"), interface_toward(peer))
        }
        libc::ETIMEDOUT | libc::ENODATA => error.explain(
            ErrorKind::TimedOut,
            format_args!("{ip} was not found in time; check that `ping {ip}` works from here"),
        ),
        _ => error.context(format_args!("there is no route to {ip}")),
    }
}
