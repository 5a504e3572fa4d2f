//! Connections on a `roce` device, by InfiniBand's protocol on queue pair 1, as the kernel makes them.
//!
//! Each open address has an exchange, which the port's thread serves. An id keeps its port open.

mod exchange;
pub mod message;
mod station;
#[cfg(test)]
mod tests;
mod traffic;

use super::inbox::Inbox;
use super::{Addresses, Event, IdOption, Key, Parameters};
use crate::contract::{self, Device as _, Error, QpAttributes, QpState, Result};
use crate::process::Process;
use crate::roce::{Device, Port};
use crate::soft::lock;
use exchange::Exchange;
use station::Site;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// Opens a channel for the ids of one device. Its port opens with the first of them.
pub fn open(verb: &'static str, device: Arc<Device>) -> Result<Arc<dyn super::Channel>> {
    let inbox = Arc::new(Inbox::new().map_err(|errno| Error::os(verb, errno))?);
    Ok(Arc::new(Channel { inbox, device, port: Mutex::default() }))
}

struct Channel {
    inbox: Arc<Inbox>,
    device: Arc<Device>,
    /// That of its ids, if it has any.
    port: Mutex<Weak<Port>>,
}

impl Channel {
    fn adopt(&self, key: Key, site: Site) -> Box<dyn super::Id> {
        Box::new(Id { key, site, device: self.device.clone(), owner: self.inbox.owner })
    }

    fn serve(&self, site: &Site) {
        *lock(&self.port) = Arc::downgrade(&site.port);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inbox.epoll.as_fd()
    }
}

impl super::Channel for Channel {
    fn create_id(&self, key: Key) -> Result<Box<dyn super::Id>> {
        let site = Site::new(self.device.port("create_id")?, self.device.info().guid);
        self.serve(&site);
        site.act(|state| {
            state.exchange.create(key);
            state.inboxes.insert(key, self.inbox.clone());
        });
        Ok(self.adopt(key, site))
    }

    fn is_spare(&self) -> bool {
        Arc::strong_count(&self.inbox) == 1
    }

    fn take_event(&self) -> Result<Option<Event<Box<dyn super::Id>>>> {
        let Some(port) = lock(&self.port).upgrade() else { return Ok(None) };
        let site = Site::new(port, self.device.info().guid);
        let event = site.act(|state| {
            let event = self.inbox.take()?;
            event.request.inspect(|_| state.exchange.make_room(event.key));
            Some(event)
        });
        Ok(event.map(|Event { key, kind, status, parameters, request }| {
            let request = request.map(|key| self.adopt(key, site));
            Event { key, kind, status, parameters, request }
        }))
    }
}

struct Id {
    key: Key,
    site: Site,
    device: Arc<Device>,
    owner: Process,
}

impl Id {
    fn call<T>(&self, verb: impl FnOnce(&mut Exchange, Key) -> T) -> T {
        self.site.act(|state| verb(&mut state.exchange, self.key))
    }
}

impl super::Id for Id {
    fn key(&self) -> Key {
        self.key
    }

    fn set_option(&self, option: IdOption) -> Result<()> {
        self.call(|exchange, key| exchange.set_option(key, option));
        Ok(())
    }

    fn bind(&self, address: SocketAddr) -> Result<()> {
        self.call(|exchange, key| exchange.bind(key, address))
    }

    fn listen(&self, backlog: u32) -> Result<()> {
        let mtu = self.device.mtu("listen")?;
        self.call(|exchange, key| exchange.listen(key, backlog, mtu))
    }

    /// The kernel finds the neighbour when the first packet goes.
    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        _: Duration,
    ) -> Result<()> {
        self.call(|exchange, key| exchange.resolve_addr(key, source, peer))
    }

    fn resolve_route(&self, _: Duration) -> Result<()> {
        let mtu = self.device.mtu("resolve_route")?;
        self.call(|exchange, key| exchange.resolve_route(key, mtu))
    }

    fn addresses(&self) -> Result<Addresses> {
        Ok(self.call(|exchange, key| exchange.record(key).addresses))
    }

    fn device(&self) -> Result<Option<(Arc<dyn contract::Device>, u8)>> {
        let local = self.addresses()?.local.filter(|local| !local.ip().is_unspecified());
        Ok(local.map(|_| (self.device.clone() as _, 1)))
    }

    fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        self.call(|exchange, key| exchange.qp_attributes(key, state))
    }

    fn connect(&self, parameters: &Parameters) -> Result<()> {
        self.call(|exchange, key| exchange.connect(key, parameters))
    }

    fn accept(&self, parameters: &Parameters) -> Result<()> {
        self.call(|exchange, key| exchange.accept(key, parameters))
    }

    fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.call(|exchange, key| exchange.reject(key, private_data))
    }

    fn establish(&self) -> Result<()> {
        self.call(Exchange::establish)
    }

    fn disconnect(&self) -> Result<()> {
        self.call(Exchange::disconnect)
    }

    fn migrate(&self, channel: &dyn super::Channel) -> Result<()> {
        let new: &Channel = super::own(channel);
        new.serve(&self.site);
        self.site.act(|state| state.migrate(self.key, &new.inbox));
        Ok(())
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.site.act(|state| state.destroy(self.key));
        }
    }
}
