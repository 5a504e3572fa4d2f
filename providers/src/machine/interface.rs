//! The network interfaces of this thread's network namespace.
#![allow(unsafe_code)]

use super::Quoted;
use crate::contract::{Error, ErrorKind, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nameindex};
use rustix::net::netdevice::name_to_index;
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::{fs, io};

/// For a look that only words a message.
const VERB: &str = "diagnose";

/// One record for each interface, and one for each of its addresses.
fn records(verb: &'static str) -> Result<impl Iterator<Item = InterfaceAddress>> {
    let all = Error::unless_exhausted(getifaddrs().map_err(|errno| Error::os(verb, errno)))?;
    Ok(all.into_iter().flatten())
}

fn ip_of(record: &InterfaceAddress) -> Option<IpAddr> {
    let address = record.address.as_ref()?;
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}

pub(super) fn flags(name: &str) -> Option<InterfaceFlags> {
    records(VERB).ok()?.find(|record| record.interface_name == name).map(|record| record.flags)
}

/// The best address that needs no scope: IPv4 before IPv6.
pub(super) fn address(verb: &'static str, name: &str) -> Result<Option<IpAddr>> {
    // An IPv4 address may carry a label, as in `eth0:1`.
    let own = records(verb)?.filter(|record| record.interface_name.split(':').next() == Some(name));
    let addresses = own.filter_map(|record| ip_of(&record));
    let unscoped = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    Ok(addresses.filter(unscoped).min_by_key(IpAddr::is_ipv6))
}

/// The first interface that could carry a device's traffic to other machines.
pub(super) fn first_usable() -> Option<String> {
    let is_usable = |record: &InterfaceAddress| {
        record.flags.contains(InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_BROADCAST)
            && ip_of(record).is_some()
    };
    records(VERB).ok()?.find(is_usable).map(|record| record.interface_name)
}

/// Their names, for a message.
pub(crate) fn names() -> String {
    let Ok(all) = if_nameindex() else { return "others".into() };
    let names = all.iter().map(|one| Quoted(OsStr::from_bytes(one.name().to_bytes())).to_string());
    names.collect::<Vec<_>>().join(", ")
}

/// Whether the kernel's soft-RoCE is deaf here. It listens in the first namespace only.
pub(crate) fn lacks_roce_socket() -> bool {
    let is_roce = |socket: &str| {
        socket.split_whitespace().nth(1).is_some_and(|local| local.ends_with(ROCE_PORT))
    };
    fs::read_to_string("/proc/thread-self/net/udp").is_ok_and(|table| !table.lines().any(is_roce))
}

/// Whether a socket has RoCE's port on all addresses of the same IP version as this one.
pub(crate) fn has_wildcard_roce_socket(like: IpAddr) -> bool {
    let (table, digits) = if like.is_ipv4() { ("udp", 8) } else { ("udp6", 32) };
    let local = format!(": {}{ROCE_PORT} ", "0".repeat(digits));
    fs::read_to_string(format!("/proc/thread-self/net/{table}"))
        .is_ok_and(|all| all.contains(&local))
}

/// 4791, as `/proc` writes it.
const ROCE_PORT: &str = ":12B7";

/// What follows from [`lacks_roce_socket`].
pub(crate) const ROCE_IS_DEAF: &str = "this kernel's rxe sends and receives only in the first \
    network namespace; use an interface of that namespace, or siw, or shm0";

/// An interface that was found to exist.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
}

impl Interface {
    pub(crate) fn named(verb: &'static str, name: &str) -> Result<Self> {
        let index = socket().and_then(|socket| Ok(name_to_index(socket, name)?));
        let index = Error::unless_exhausted(index.map_err(|cause| Error::os(verb, cause)))?;
        let index = index.ok_or_else(|| {
            let message = format!("no interface is named {name:?}; this machine has {}", names());
            Error::new(ErrorKind::NoDevice, verb, message)
        })?;
        Ok(Self { name: name.into(), index })
    }

    /// The loopback interface has all of 127.0.0.0/8.
    pub(crate) fn with_address(verb: &'static str, address: IpAddr) -> Result<Self> {
        let has_it = |record: &InterfaceAddress| {
            ip_of(record) == Some(address)
                || address.is_loopback() && record.flags.contains(InterfaceFlags::IFF_LOOPBACK)
        };
        let owner = records(verb)?.find(has_it).ok_or_else(|| {
            let message = format_args!("{address} is not an address of this machine");
            Error::new(ErrorKind::NoDevice, verb, message)
        })?;
        Self::named(verb, owner.interface_name.split(':').next().unwrap_or_default())
    }

    pub(crate) fn address(&self, verb: &'static str) -> Result<Option<IpAddr>> {
        address(verb, &self.name)
    }

    /// Whether it is switched on and has a carrier.
    pub(crate) fn is_running(&self, verb: &'static str) -> Result<bool> {
        // SAFETY: this request fills in the flags.
        let flags = self
            .ask(verb, libc::SIOCGIFFLAGS as _)?
            .map(|answer| unsafe { answer.ifr_ifru.ifru_flags });
        Ok(flags.is_some_and(|flags| libc::c_int::from(flags) & libc::IFF_RUNNING != 0))
    }

    pub(crate) fn mtu(&self, verb: &'static str) -> Result<Option<u32>> {
        let answer = self.ask(verb, libc::SIOCGIFMTU as _)?;
        // SAFETY: this request fills in the MTU.
        Ok(answer.map(|answer| unsafe { answer.ifr_ifru.ifru_mtu } as u32))
    }

    /// `None` once the interface has gone.
    fn ask(&self, verb: &'static str, question: libc::Ioctl) -> Result<Option<libc::ifreq>> {
        // SAFETY: zeros are a valid request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(self.name.bytes()).for_each(|(to, from)| *to = from as _);
        let asked = socket().and_then(|socket| {
            // SAFETY: both questions read and write one request.
            let outcome = unsafe { libc::ioctl(socket.as_raw_fd(), question, &raw mut request) };
            if outcome == 0 { Ok(request) } else { Err(io::Error::last_os_error()) }
        });
        Error::unless_exhausted(asked.map_err(|cause| Error::os(verb, cause)))
    }
}

/// Unlike sysfs, a socket answers for this thread's network namespace.
fn socket() -> io::Result<UnixDatagram> {
    UnixDatagram::unbound()
}
