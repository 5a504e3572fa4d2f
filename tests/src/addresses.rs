//! Where the connection manager finds a device.

use crate::Result;
use anyhow::Context;
use nix::ifaddrs::getifaddrs;
use rdma_verbs::{Device, Provider};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

/// The addresses that lead to a device, with port 0.
pub fn addresses_of(device: &Device) -> Result<Vec<SocketAddr>> {
    if device.provider() == Some(Provider::Shm) {
        return Ok(vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()]);
    }
    if device.provider() == Some(Provider::Roce) {
        return Ok(vec![(device.open()?.select_gid(1, None)?.gid.to_ip(), 0).into()]);
    }
    let interface = device.interface(1).context("the device has no interface")?;
    let own = getifaddrs()?.filter(|own| own.interface_name == interface);
    let addresses = own.filter_map(|own| {
        let address = own.address?;
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::V4((*v4).into()));
        v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::V6((*v6).into())))
    });
    Ok(addresses.collect())
}

/// The first IPv4 address that leads to a device, with port 0.
pub fn ipv4_of(device: &Device) -> Result<SocketAddr> {
    addresses_of(device)?.into_iter().find(SocketAddr::is_ipv4).context("no IPv4 address")
}
