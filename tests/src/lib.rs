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

mod addresses;
mod bytes;
mod cable;
mod checks;
mod end;
mod process;
mod suite;

pub use addresses::{addresses_of, ipv4_of};
pub use anyhow::Result;
pub use bytes::{FILLER, Guarded, assert_bytes, buffer_of, pattern};
pub use cable::{Cable, ip, own_name};
pub use checks::{
    assert_enters_error_state, assert_error, assert_mentions, next_completion, refusal,
    take_completions,
};
pub use end::{End, Op, PATIENCE, QUIET, Raw, Report, Safe, Setup, connect, exchange};
pub use process::{Resources, drop_privileges, filter, in_forked_child};
pub use suite::{Case, Suite, case_name};
