//! The kernel's soft-RoCE driver.

mod control;
mod poll;
mod recv;
mod ring;
mod send;

pub(crate) use control::open;
pub use poll::Poller;
pub use recv::RecvQueue;
pub use send::SendQueue;
