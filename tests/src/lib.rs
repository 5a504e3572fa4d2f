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
mod hold;
mod link;
mod process;
pub mod programs;
mod stream;
mod suite;

pub use addresses::{addresses_of, ipv4_of};
pub use anyhow::Result;
pub use bytes::{FILLER, Guarded, assert_bytes, buffer_of, pattern};
pub use cable::{Cable, ip, own_name};
pub use checks::{
    assert_all_room_is_back, assert_enters_error_state, assert_error, assert_mentions,
    closing_status, has, next_completion, refusal, take_completions, take_in_posting_order,
};
pub use end::{End, Op, PATIENCE, QUIET, Raw, Report, Safe, Setup, await_delivery, exchange};
pub use hold::Hold;
pub use link::{address_of, connect, connect_to_itself};
pub use process::{
    Baseline, Resources, await_while, drop_privileges, filter, for_a_child, in_forked_child,
};
pub use stream::mirror;
pub use suite::{
    Case, Suite, ask_for_roce, case_name, goes_through_system, is_guest, is_sanitized,
    own_loopback, second_loopback, this_program,
};
