//! The devices behind `rdma-verbs`, and the contract that they all keep.
//!
//! This crate is internal: name `rdma-verbs` instead.

pub mod c_attributes;
pub mod cm;
pub mod completions;
pub mod contract;
pub mod heap;
mod kernel;
pub mod links;
pub mod machine;
mod os;
pub mod process;
pub mod queues;
mod ring;
pub mod roce;
mod rxe;
pub mod shm;
mod siw;
pub mod soft;
pub mod system;
mod uninherited;
mod uverbs;

pub use uverbs::fuzzing::read_sysfs;

use std::sync::Arc;

/// Lists the devices of every provider, and the kernel devices that no provider drives.
pub fn devices() -> contract::Result<Vec<Arc<dyn contract::Device>>> {
    let mut devices = kernel::devices()?;
    devices.extend(roce::listed()?.into_iter().map(|device| Arc::new(device) as _));
    devices.push(shm0()?);
    Ok(devices)
}

/// A device that is not listed, but exists for whoever names it.
pub fn unlisted_device(name: &str) -> Option<contract::Result<Arc<dyn contract::Device>>> {
    roce::named(name).map(|device| Ok(Arc::new(device?) as _))
}

fn shm0() -> contract::Result<Arc<dyn contract::Device>> {
    shm::built_in(|| kernel::devices().is_ok_and(|found| !found.is_empty()))
}
