//! What keeps a port from carrying traffic.

use super::{Quoted, interface};
use crate::contract::{Device, Error, ErrorKind, GidEntry, GidType, PortState, Result};
use nix::net::if_::InterfaceFlags;
use std::fmt;
use std::net::{IpAddr, SocketAddrV6, UdpSocket};

/// A device's port, examined on behalf of a verb. It displays as `rxe0 port 1`.
pub struct Port<'a> {
    /// The verb that errors name.
    pub verb: &'static str,
    /// The device.
    pub device: &'a dyn Device,
    /// The port, from 1.
    pub number: u8,
}

impl Port<'_> {
    fn interface(&self) -> Option<String> {
        self.device.interface(self.number)
    }

    fn error(&self, message: fmt::Arguments<'_>) -> Error {
        Error::new(ErrorKind::Unreachable, self.verb, format_args!("{self} {message}"))
    }

    /// Refuses a state that carries no data.
    pub fn check_state(&self, state: PortState) -> Result<()> {
        if matches!(state, PortState::ACTIVE | PortState::ACTIVE_DEFER) {
            return Ok(());
        }
        self.check_interface()?;
        let why = match state {
            PortState::DOWN => "it has no link; check the cable and the other end",
            _ => "it waits for a subnet manager, such as opensm, on its fabric",
        };
        Err(self.error(format_args!("is {state:?}: {why}")))
    }

    /// Refuses an interface that is off or has no carrier. rxe calls its port active as soon as the
    /// interface is switched on, with or without a carrier.
    pub fn check_interface(&self) -> Result<()> {
        let Some(name) = self.interface() else { return Ok(()) };
        let lacks = |flag| interface::flags(&name).is_some_and(|set| !set.contains(flag));
        let name = Quoted(&name);
        let down = |why| self.error(format_args!("is down: its interface {name} {why}"));
        if lacks(InterfaceFlags::IFF_UP) {
            Err(down("is switched off").with_remedy(format_args!("ip link set dev {name} up")))
        } else if lacks(InterfaceFlags::IFF_LOWER_UP) {
            Err(down("has no carrier; check the cable and the other end"))
        } else {
            Ok(())
        }
    }

    /// Refuses an rxe device that was made in a network namespace where it cannot work.
    pub fn check_rxe_namespace(&self) -> Result<()> {
        if !interface::lacks_roce_socket() || self.interface().is_none() {
            return Ok(());
        }
        let why = interface::ROCE_IS_DEAF;
        Err(self.error(format_args!("is on an interface of this network namespace, but {why}")))
    }

    /// Refuses a RoCE v2 GID that no peer can resolve. The kernel derives one from the MAC address,
    /// and keeps it whether or not the interface has that address.
    pub fn check_owned(&self, entry: &GidEntry) -> Result<()> {
        let (IpAddr::V6(address), Some(scope)) = (entry.gid.to_ip(), entry.interface_index) else {
            return Ok(());
        };
        if entry.gid_type != GidType::ROCE_V2
            || !address.is_unicast_link_local()
            || UdpSocket::bind(SocketAddrV6::new(address, 0, 0, scope)).is_ok()
        {
            return Ok(());
        }
        // The addresses of another namespace cannot be judged from this one.
        let Some(name) = self.interface().map(Quoted) else { return Ok(()) };
        let index = entry.index;
        let message = format_args!(
            "has the GID {address} at index {index}, but no interface owns that address, so no \
             peer can find it; choose another GID, or give {name} the address"
        );
        let remedy = format!("ip address add {address}/64 dev {name} nodad");
        Err(self.error(message).with_remedy(remedy))
    }

    /// Explains that it has no GID that works.
    pub fn no_address(&self) -> Error {
        match self.interface() {
            Some(name) => self.needs_address("has no usable GID", &name),
            None => self.error(format_args!("has no GID that this network namespace can use")),
        }
    }

    fn needs_address(&self, symptom: &str, interface: &str) -> Error {
        let name = Quoted(interface);
        self.error(format_args!("{symptom}: its interface {name} needs an IP address"))
            .with_remedy(format_args!("ip address add ADDRESS/PREFIX dev {name}"))
    }

    /// The address of its interface, which it must have.
    pub fn ip_address(&self) -> Result<IpAddr> {
        let Some(name) = self.interface() else {
            return Err(self.error(format_args!(
                "has its interface in another network namespace, so its addresses mean nothing \
                 here and the connection manager cannot use it; run the program in that namespace \
                 (`--network host` for a container)"
            )));
        };
        interface::address(self.verb, &name)?
            .ok_or_else(|| self.needs_address("cannot be reached beyond its own link", &name))
    }
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", Quoted(&self.device.info().name), self.number)
    }
}
