//! The network interfaces of this thread's network namespace.

use super::Quoted;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nameindex};
use std::ffi::OsStr;
use std::fs;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;

/// One record for each interface, and one for each of its addresses.
fn records() -> impl Iterator<Item = InterfaceAddress> {
    getifaddrs().into_iter().flatten()
}

fn ip_of(record: &InterfaceAddress) -> Option<IpAddr> {
    let address = record.address.as_ref()?;
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}

pub(super) fn flags(name: &str) -> Option<InterfaceFlags> {
    records().find(|record| record.interface_name == name).map(|record| record.flags)
}

/// The best address that needs no scope: IPv4 before IPv6.
pub(super) fn address(name: &str) -> Option<IpAddr> {
    // An IPv4 address may carry a label, as in `eth0:1`.
    let own = records().filter(|record| record.interface_name.split(':').next() == Some(name));
    let addresses = own.filter_map(|record| ip_of(&record));
    let unscoped = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    addresses.filter(unscoped).min_by_key(IpAddr::is_ipv6)
}

/// The first interface that could carry a device's traffic to other machines.
pub(super) fn first_usable() -> Option<String> {
    let is_usable = |record: &InterfaceAddress| {
        record.flags.contains(InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_BROADCAST)
            && ip_of(record).is_some()
    };
    records().find(is_usable).map(|record| record.interface_name)
}

/// Their names, for a message.
pub(super) fn names() -> String {
    let Ok(all) = if_nameindex() else { return "others".into() };
    let names = all.iter().map(|one| Quoted(OsStr::from_bytes(one.name().to_bytes())).to_string());
    names.collect::<Vec<_>>().join(", ")
}

/// Whether the kernel's soft-RoCE is deaf here. It listens in the first namespace only.
pub(super) fn lacks_roce_socket() -> bool {
    let is_roce = |socket: &str| {
        socket.split_whitespace().nth(1).is_some_and(|local| local.ends_with(ROCE_PORT))
    };
    fs::read_to_string("/proc/thread-self/net/udp").is_ok_and(|table| !table.lines().any(is_roce))
}

/// 4791, as `/proc` writes it.
const ROCE_PORT: &str = ":12B7";

/// What follows from [`lacks_roce_socket`].
pub(super) const ROCE_IS_DEAF: &str = "this kernel's rxe sends and receives only in the first \
    network namespace; use an interface of that namespace, or siw, or shm0";
