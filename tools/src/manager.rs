//! Connecting through the connection manager, where a device has no other way.
//!
//! The server listens on a free port of its device's address, and names both over the tool's link.

use crate::link::{Link, Role};
use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{Context, Features, Gid, QueuePairHandle, cm, diagnosis};
use std::net::{IpAddr, SocketAddr};

pub struct Manager {
    device: String,
    address: IpAddr,
}

impl Manager {
    /// `None` if the device's queue pairs connect by their endpoints.
    pub fn if_needed(context: &Context, port: u8) -> Result<Option<Self>> {
        if context.capabilities().features.contains(Features::ENDPOINT_CONNECT) {
            return Ok(None);
        }
        let address = diagnosis::ip_address(context, port)?;
        Ok(Some(Self { device: context.device().name().into(), address }))
    }

    /// Connects each queue pair to the peer's of the same place. Their receives are posted.
    pub fn connect<'a>(
        &self,
        link: &Link,
        queue_pairs: impl IntoIterator<Item = &'a QueuePairHandle>,
    ) -> Result<Vec<cm::Connection>> {
        let queue_pairs = queue_pairs.into_iter();
        match link.role {
            Role::Client => {
                let server = decode(link.receive()?)?;
                let mut options = cm::ResolveOptions::default();
                (options.device, options.timeout) = (Some(self.device.clone()), link.timeout);
                let dial = |qp| Ok(cm::resolve_with(server, &options)?.connect(qp, b"")?);
                let connections = queue_pairs.map(dial).collect::<Result<_>>();
                connections.with_context(|| format!("cannot connect to its device at {server}"))
            }
            Role::Server => {
                let listener = self.listen(link)?;
                link.send(&encode(listener.local_addr()))?;
                queue_pairs.map(|qp| Ok(listener.next(link.timeout)?.accept(qp, b"")?)).collect()
            }
        }
    }

    /// Prefers the address that the client has reached already, if it is one of the device's.
    fn listen(&self, link: &Link) -> Result<cm::Listener> {
        let is_scoped = matches!(link.local, IpAddr::V6(ip) if ip.is_unicast_link_local());
        if !is_scoped
            && !link.local.is_loopback()
            && let Ok(listener) = listen_on(&self.device, link.local)
        {
            return Ok(listener);
        }
        listen_on(&self.device, self.address)
    }
}

/// Listens on a free port of one of the device's addresses.
pub fn listen_on(device: &str, address: IpAddr) -> Result<cm::Listener> {
    let mut options = cm::ListenOptions::default();
    options.device = Some(device.into());
    Ok(cm::Listener::bind_with((address, 0), &options)?)
}

const LABEL: &[u8; 3] = b"CM\x01";
const LEN: usize = LABEL.len() + 2 + 16;

pub fn encode(address: SocketAddr) -> Vec<u8> {
    [LABEL, &address.port().to_be_bytes()[..], &Gid::from(address.ip()).0].concat()
}

pub fn decode(message: [u8; LEN]) -> Result<SocketAddr> {
    let [_, _, _, high, low, address @ ..] = message;
    let shown = message.escape_ascii();
    ensure!(message.starts_with(LABEL), "expected an address to connect to, but got \"{shown}\"");
    Ok(SocketAddr::new(Gid(address).to_ip(), u16::from_be_bytes([high, low])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_and_garbage_is_none() {
        for address in ["192.0.2.1:7471", "[fd00::1]:65535"].map(|text| text.parse().unwrap()) {
            assert_eq!(decode(encode(address).try_into().unwrap()).unwrap(), address);
        }
        assert!(decode([0x1b; LEN]).unwrap_err().to_string().contains(r#"got "\x1b"#));
    }
}
