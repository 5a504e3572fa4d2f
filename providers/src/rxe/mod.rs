//! The kernel's soft-RoCE driver.

mod control;
mod groups;
mod producer;
mod qp;
mod recv;
mod resizable;
mod send;

pub(crate) use control::Rxe;
pub use recv::RecvQueue;
pub use send::SendQueue;
