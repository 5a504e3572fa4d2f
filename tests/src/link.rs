//! Connects queue pairs on any provider.

use crate::stream::{Dam, mirror};
use crate::{PATIENCE, Result, has};
use anyhow::Context;
use nix::ifaddrs::getifaddrs;
use rdma_verbs::{Device, Features, QueuePairHandle, cm};
use std::net::{IpAddr, SocketAddr};
use std::thread;

/// Connects two queue pairs to each other: by endpoints, or else with `a` as the client.
///
/// Both are ready when it returns, so either may send first.
pub fn connect(a: &QueuePairHandle, b: &QueuePairHandle) -> Result<()> {
    if !has(a.pd(), Features::ENDPOINT_CONNECT) {
        return join(a, listen_for(b)?, b, None);
    }
    a.connect(&b.endpoint()?)?;
    Ok(b.connect(&a.endpoint()?)?)
}

/// Connects a queue pair so that it receives what it sends.
pub fn connect_to_itself(qp: &QueuePairHandle) -> Result<()> {
    if !has(qp.pd(), Features::ENDPOINT_CONNECT) {
        return dial(qp, mirror(address_of(qp.pd().context().device())?)?);
    }
    Ok(qp.connect(&qp.endpoint()?)?)
}

/// The IPv4 address of a kernel device's interface.
pub fn address_of(device: &Device) -> Result<IpAddr> {
    let interface = device.interface(1).context("the device has no interface")?;
    let mut entries = getifaddrs()?.filter(|entry| entry.interface_name == interface);
    let address = entries.find_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip()));
    Ok(address.with_context(|| format!("{interface} has no IPv4 address"))?.into())
}

/// Connects two iWARP queue pairs, with a dam in the way of what `a` sends.
pub(crate) fn connect_through_a_dam(a: &QueuePairHandle, b: &QueuePairHandle) -> Result<Dam> {
    let listener = listen_for(b)?;
    let dam = Dam::before(listener.local_addr())?;
    join(a, listener, b, Some(dam.address))?;
    Ok(dam)
}

fn listen_for(qp: &QueuePairHandle) -> Result<cm::Listener> {
    Ok(cm::Listener::bind((address_of(qp.pd().context().device())?, 0))?)
}

fn dial(qp: &QueuePairHandle, address: SocketAddr) -> Result<()> {
    let mut options = cm::ResolveOptions::default();
    options.timeout = PATIENCE;
    cm::resolve_with(address, &options)?.connect(qp, &[]).map_err(rdma_verbs::Error::from)?;
    Ok(())
}

fn join(
    client: &QueuePairHandle,
    listener: cm::Listener,
    server: &QueuePairHandle,
    detour: Option<SocketAddr>,
) -> Result<()> {
    thread::scope(|scope| {
        let address = detour.unwrap_or(listener.local_addr());
        let dialer = scope.spawn(move || dial(client, address));
        // A client that fails at once sends no request, and the wait for one must not hide that.
        let request = loop {
            match listener.next(PATIENCE / 100) {
                Ok(request) => break request,
                Err(_) if dialer.is_finished() => return dialer.join().expect("it does not panic"),
                Err(_) => {}
            }
        };
        request.accept(server, &[])?.wait_established(PATIENCE)?;
        dialer.join().expect("it does not panic")
    })
}
