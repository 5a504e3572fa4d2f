//! The kernel's soft-RoCE driver.

mod control;
mod producer;
mod recv;
mod send;

pub(crate) use control::Rxe;

pub use recv::RecvQueue;
pub use send::SendQueue;
