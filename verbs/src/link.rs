//! Makes and deletes the kernel's software devices, as `rdma link` does. It needs root.
//!
//! ```no_run
//! use rdma_verbs::{Provider, link};
//!
//! let device = link::add("rxe0", Provider::Rxe, "eth0")?;
//! drop(device.open()?);
//! link::delete(&device)?;
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

use crate::{Device, Provider, Result};
use rdma_verbs_providers::links;

pub use links::Deletion;

/// Makes an [rxe](Provider::Rxe) or [siw](Provider::Siw) device on a network interface.
///
/// The kernel loads the driver if it must. The device lasts until it or its interface is deleted,
/// or the machine restarts.
pub fn add(name: &str, provider: Provider, interface: &str) -> Result<Device> {
    links::add(name, provider, interface)?;
    Device::find(name)
}

/// Deletes an rxe or siw device. One that is open stays, and the error names who has it open.
pub fn delete(device: &Device) -> Result<()> {
    links::delete(device.0.info())
}

/// Starts to delete an rxe or siw device, even if it is open. Nothing can open it from then on.
pub fn force_delete(device: &Device) -> Result<Deletion> {
    links::force_delete(device.0.info())
}
