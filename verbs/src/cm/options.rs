use crate::raw::cm::Carrier;
use crate::raw::cm::Id;
use crate::{Device, Error, ErrorKind, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

/// How a client finds its way. The defaults work; change the fields that you care about.
///
/// ```
/// use rdma_verbs::cm;
///
/// let mut options = cm::ResolveOptions::default();
/// options.timeout = std::time::Duration::from_secs(2);
/// assert_eq!(cm::resolve_with("localhost:7471", &options)?.device().name(), "shm0");
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResolveOptions {
    /// The local address, with port 0 for any. Default: the one that the routing table gives.
    pub source: Option<SocketAddr>,
    /// The name of the only device to use. Default: the one that the route leaves by.
    pub device: Option<String>,
    /// The longest wait for an address to resolve, and again for the peer to answer. Default: 20 s.
    pub timeout: Duration,
}

impl Default for ResolveOptions {
    fn default() -> Self {
        Self { source: None, device: None, timeout: Duration::from_secs(20) }
    }
}

/// How a server listens. The defaults work; change the fields that you care about.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenOptions {
    /// The name of the only device to take requests on. Default: every one that has the address.
    pub device: Option<String>,
    /// How many requests may wait to be taken. Further ones are rejected. Default: 1024.
    pub backlog: u32,
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self { device: None, backlog: 1024 }
    }
}

/// Hands an id to the provider that serves the device of this name.
pub(super) fn choose_device(id: &Id, name: Option<&str>) -> Result<()> {
    id.choose(name.map(Device::find).transpose()?.as_ref().map(Carrier::of))
}

/// The device of an id that has a peer, or an address of its own.
pub(super) fn device_of<'a>(
    verb: &'static str,
    id: &'a Id,
    wanted: Option<&str>,
) -> Result<&'a Device> {
    let gone = || Error::new(ErrorKind::NoDevice, verb, "the device has been removed");
    let (device, _) = id.device()?.ok_or_else(gone)?;
    match wanted.filter(|wanted| *wanted != device.name()) {
        None => Ok(device),
        Some(wanted) => {
            let message = format_args!(
                "the address leads to {}, not to {wanted}; use an address on {wanted}'s network interface",
                device.name()
            );
            Err(Error::new(ErrorKind::Unreachable, verb, message))
        }
    }
}

/// The addresses that a name stands for. There is at least one.
pub(super) fn look_up(verb: &'static str, name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    found(verb, name.to_socket_addrs())
}

pub(crate) fn found(
    verb: &'static str,
    addresses: std::io::Result<impl Iterator<Item = SocketAddr>>,
) -> Result<Vec<SocketAddr>> {
    let unknown = |cause: &dyn std::fmt::Display| {
        let message = format_args!("the address is no HOST:PORT that can be found: {cause}");
        Error::new(ErrorKind::InvalidArgument, verb, message)
    };
    let addresses: Vec<_> = addresses.map_err(|cause| unknown(&cause))?.collect();
    if addresses.is_empty() { Err(unknown(&"it stands for none")) } else { Ok(addresses) }
}
