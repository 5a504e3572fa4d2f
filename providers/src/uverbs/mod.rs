//! What the kernel's drivers share: discovery, and one file for each uverbs object.
//!
//! A constructor is generic over the driver's part of its reply, and a provider builds its rings
//! from that.

mod ah;
mod channel;
mod context;
mod cq;
mod discovery;
mod doorbell;
mod driver;
mod events;
#[cfg(test)]
pub(crate) mod fake;
mod file;
pub(crate) mod fuzzing;
mod handle;
mod location;
mod memlock;
mod mr;
mod mw;
mod node;
mod pd;
mod port;
mod qp;
mod srq;
mod sysfs;

pub(crate) use ah::AddressHandle;
pub(crate) use context::Context;
pub(crate) use cq::CompletionQueue;
pub(crate) use discovery::{Device, discover};
pub use doorbell::Doorbell;
pub(crate) use driver::{Driver, open};
pub(crate) use file::CommandFile;
pub(crate) use mr::{MemoryRegion, explain as explain_registration};
pub(crate) use mw::Window;
pub(crate) use node::explain_cm_node;
pub(crate) use pd::ProtectionDomain;
pub(crate) use qp::QueuePair;
pub(crate) use srq::SharedRecvQueue;
