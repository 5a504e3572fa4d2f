//! What the conformance suite runs on, and how much of it, when libibverbs drives the devices.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::conda;

/// Name filters for quick cases: loading, posts, waits, fork and the connection manager.
const SAMPLE: [&str; 2] =
    ["device/has_every_feature", "fork/child_is_refused_and_the_parent_goes_on/safe"];

/// Debian's libibverbs and conda-forge's, which is installed if need be.
pub fn libraries() -> Result<[PathBuf; 2]> {
    const FILE: &str = "lib/libibverbs.so.1";
    Ok(["libibverbs.so.1".into(), conda::install("rdma-core", "65", FILE)?.join(FILE)])
}

/// The arguments of each run of the sample.
pub fn sample() -> Vec<Vec<OsString>> {
    SAMPLE.map(|filter| vec![filter.into()]).into()
}
