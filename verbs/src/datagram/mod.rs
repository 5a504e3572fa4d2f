//! Addressing datagrams, at both levels.

mod destination;
mod sender;

pub use destination::{AddressHandle, Destination};
pub use sender::Sender;

/// The bytes that a device sets aside, at the start of each UD receive, for the route header.
#[doc(alias = "ibv_grh")]
pub const HEADER_LEN: usize = 40;
