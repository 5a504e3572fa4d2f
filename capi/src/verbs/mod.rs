//! libibverbs.

pub mod address;
mod builder;
pub mod channel;
pub mod context;
pub mod cq;
pub mod device;
mod events;
mod marshal;
pub mod memory;
mod names;
mod poll;
mod post;
pub mod qp;
mod query;
pub mod srq;
mod window;

pub use address::Ah;
pub use channel::Channel;
pub use context::{Context, ContextHandle};
pub use cq::Cq;
pub use device::DeviceHandle;
pub use memory::{Mr, Pd};
pub use qp::Qp;
pub use srq::Srq;
pub use window::Mw;
