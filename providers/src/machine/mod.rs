//! The machine around the kernel's devices: modules, network interfaces and namespaces.
//!
//! Each fault of the set-up is worded here once, with the command that mends it.

mod interface;
pub mod links;
mod modules;
mod shell;

pub use shell::Quoted;
