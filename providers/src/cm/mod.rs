//! Connection management: what a provider of it implements, and those providers.
//!
//! An [`Id`] is to a connection what a socket is to TCP. Its calls start things, and the events of
//! its [`Channel`] report how they ended. It never touches a queue pair, except on iWARP.
//!
//! The caller checks the length of private data, and turns a forked child away.

mod event;
mod inbox;
pub mod roce;
pub mod shm;
mod stage;
pub mod ucma;

pub use event::{Event, EventKind, Key, Parameters, reason};

use crate::contract::{AckTimeout, Device, QpAttributes, QpState, Result};
use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

/// A queue of events. Its descriptor is readable while one waits, and sometimes when none does.
pub trait Channel: Any + AsFd + Send + Sync {
    /// Makes an id whose events carry `key`.
    fn create_id(&self, key: Key) -> Result<Box<dyn Id>>;
    /// Takes one event without blocking. After a failure the channel is of no more use.
    fn take_event(&self) -> Result<Option<Event<Box<dyn Id>>>>;

    /// Whether it serves one address only, and has no id there. It may then be closed.
    fn is_spare(&self) -> bool {
        false
    }
}

/// A listener, or one end of a connection.
///
/// Dropping it refuses its request or ends its connection, and discards its unread events.
pub trait Id: Send + Sync {
    /// What its events carry.
    fn key(&self) -> Key;
    /// Sets an option.
    fn set_option(&self, option: IdOption) -> Result<()>;
    /// Claims a local address. Port 0 asks for a free one.
    fn bind(&self, address: SocketAddr) -> Result<()>;
    /// Starts to take requests at the bound address.
    fn listen(&self, backlog: u32) -> Result<()>;
    /// Starts to find the device that reaches `peer`.
    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()>;
    /// Starts to find the path.
    fn resolve_route(&self, timeout: Duration) -> Result<()>;
    /// Its addresses, as far as they are known.
    fn addresses(&self) -> Result<Addresses>;
    /// Its device and port, once it has them.
    fn device(&self) -> Result<Option<(Arc<dyn Device>, u8)>>;
    /// The attributes that take its queue pair to INIT, RTR or RTS.
    fn qp_attributes(&self, state: QpState) -> Result<QpAttributes>;
    /// Sends a request.
    fn connect(&self, parameters: &Parameters) -> Result<()>;
    /// Accepts the request that made this id. It has no events before that.
    fn accept(&self, parameters: &Parameters) -> Result<()>;
    /// Refuses the request that made this id.
    fn reject(&self, private_data: &[u8]) -> Result<()>;
    /// Confirms the peer's response.
    fn establish(&self) -> Result<()>;
    /// Ends the connection, or answers the peer's end of it.
    fn disconnect(&self) -> Result<()>;
    /// Moves it and its unread events to another channel of the same provider.
    fn migrate(&self, channel: &dyn Channel) -> Result<()>;
}

/// The two ends of an id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// This end, once the id is bound or resolved.
    pub local: Option<SocketAddr>,
    /// The other end, once the id is resolved or has come with a request.
    pub peer: Option<SocketAddr>,
}

/// A setting of an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdOption {
    /// The IP type of service. Set it before the route is resolved, or before listening.
    #[doc(alias = "RDMA_OPTION_ID_TOS")]
    TypeOfService(u8),
    /// Whether ids that do not listen may share a local address. Set it before binding.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    ReuseAddress(bool),
    /// Whether an IPv6 listener turns IPv4 away. Set it before binding.
    #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
    FamilyOnly(bool),
    /// The queue pair's wait for an acknowledgement, in place of the one that suits the path.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    AckTimeout(AckTimeout),
}

/// The provider's own form of a channel that the caller has matched with its id.
fn own<T: Channel>(channel: &dyn Channel) -> &T {
    (channel as &dyn Any).downcast_ref().expect("the channel is of the id's provider")
}
