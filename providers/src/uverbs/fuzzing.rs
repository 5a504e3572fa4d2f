//! The way in for the fuzzer of sysfs.

use super::discovery::discover_in;
use super::port::gids_in_sysfs;
use super::sysfs::Root;
use crate::contract::{GidEntry, Result};
use std::path::Path;

/// The names and first GID tables of a made-up tree's devices, after reading all else that it says.
pub fn read_sysfs(root: &Path) -> Result<Vec<(String, Result<Vec<GidEntry>>)>> {
    let devices = discover_in(&Root(root.into()), None)?.into_iter().map(|device| {
        let _ = (device.is_active(), device.pci(), device.driver_name());
        (device.name.clone(), gids_in_sysfs(&device, 1))
    });
    Ok(devices.collect())
}
