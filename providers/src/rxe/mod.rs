//! The kernel's soft-RoCE driver.

mod control;
mod groups;
mod producer;
mod qp;
mod recv;
mod resizable;
mod send;

pub(crate) use control::{Rxe, announced_features};
pub(crate) use groups::Groups;
pub(crate) use qp::modify_with_care;
pub use recv::RecvQueue;
pub(crate) use resizable::explain_srq_resize;
pub use send::SendQueue;
