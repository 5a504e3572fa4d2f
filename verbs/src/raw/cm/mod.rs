//! librdmacm in Rust: ids, and a channel of their events. It starts no thread.
//!
//! An id never touches a queue pair. The caller moves that through the states with
//! [`Id::init_qp_attr`], and to the error state when the connection ends. [`crate::cm`] does all of
//! that by itself.
//!
//! ```
//! use rdma_verbs::raw::cm::{EventChannel, EventKind};
//! use std::time::Duration;
//!
//! let timeout = Duration::from_secs(5);
//! let channel = EventChannel::new()?;
//! let id = channel.create_id();
//! id.resolve_addr(None, ([127, 0, 0, 1], 7471).into(), timeout)?;
//! let event = channel.wait_event(timeout)?.expect("an event within the timeout");
//! assert_eq!((event.key, event.kind), (id.key(), EventKind::ADDR_RESOLVED));
//! assert_eq!(id.device()?.expect("it has been resolved").0.name(), "shm0");
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

mod carrier;
mod channel;
mod id;

pub(crate) use carrier::{Carrier, explain_resolution};
pub use channel::EventChannel;
pub use id::Id;
pub(crate) use id::{Message, check_private_data};
pub use rdma_verbs_providers::cm::{Addresses, EventKind, IdOption, Key, Parameters, reason};

use rdma_verbs_providers::cm as provider;

/// Something that happened to an [`Id`]. It needs no acknowledgement.
pub type Event = provider::Event<Id>;
