//! The harness and the fixtures of the device tests.
//!
//! A test program (`harness = false`) adds its cases to a [`Suite`] and runs it:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     let mut suite = rdma_verbs_tests::Suite::default();
//!     suite.case("device/opens", |device| Ok(device.open().map(drop)?));
//!     suite.run()
//! }
//! ```

mod suite;

pub use anyhow::Result;
pub use suite::{Case, Suite};
