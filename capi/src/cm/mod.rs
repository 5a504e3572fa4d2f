//! librdmacm, for reliable connections.
//!
//! Each function is exported as `rdma_verbs_cm_NAME`, which is where `NAME` in `librdmacm.so.1` jumps.

mod address;
mod connect;
mod devices;
mod endpoint;
mod events;
mod id;
mod queues;

pub use events::{Channel, Event};
pub use id::Id;
