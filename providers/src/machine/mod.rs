//! The machine around the kernel's devices: modules, network interfaces and namespaces.
//!
//! Each fault of the set-up is worded here once, with the command that mends it.

mod absence;
pub(crate) mod interface;
pub(crate) mod modules;
mod port;
mod shell;

pub use absence::{how_to_add_device, no_kernel_device};
pub(crate) use interface::{Interface, has_wildcard_roce_socket};
pub(crate) use modules::not_loaded;
pub use port::Port;
pub use shell::Quoted;
