//! Membership of IP multicast groups.
//!
//! When a queue pair attaches, the driver joins no group at the IP level. The stack then drops the
//! group's packets before the driver sees them, loops none back, and tells no switch. So each
//! attachment holds a socket that has joined the group. The socket is not bound, and gets nothing.

use crate::contract::{Error, ErrorKind, Gid, GidEntry, Result};
use crate::soft::lock;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

const VERB: &str = "attach_mcast";

/// The sockets of one queue pair's groups.
#[derive(Default)]
pub(crate) struct Groups(Mutex<BTreeMap<Gid, OwnedFd>>);

impl Groups {
    /// Joins or leaves along with `apply`, which tells the driver. `gids` reads the device's one port.
    pub(crate) fn set(
        &self,
        group: Gid,
        is_member: bool,
        gids: impl FnOnce() -> Result<Vec<GidEntry>>,
        apply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut groups = lock(&self.0);
        let membership = is_member.then(|| join(&gids()?, group)).transpose()?;
        apply()?;
        match membership {
            Some(membership) => groups.insert(group, membership),
            None => groups.remove(&group),
        };
        Ok(())
    }
}

/// Keeps the device's interface in `group` for as long as the result is open.
fn join(gids: &[GidEntry], group: Gid) -> Result<OwnedFd> {
    // The first GID is that of its own interface.
    let interface = gids.iter().find_map(|entry| entry.interface_index);
    let interface = interface.ok_or_else(|| {
        Error::new(ErrorKind::Unreachable, VERB, "the device has no network interface here")
    })?;
    let open = |family| socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let joined = match group.to_ip() {
        IpAddr::V4(group) => open(AddressFamily::INET).and_then(|socket| {
            let any = Ipv4Addr::UNSPECIFIED;
            sockopt::set_ip_add_membership_with_ifindex(&socket, &group, &any, interface)?;
            Ok(socket)
        }),
        IpAddr::V6(group) => open(AddressFamily::INET6).and_then(|socket| {
            sockopt::set_ipv6_add_membership(&socket, &group, interface)?;
            Ok(socket)
        }),
    };
    joined.map_err(|errno| {
        Error::os(VERB, errno).context(format_args!("cannot join {}", group.to_ip()))
    })
}
