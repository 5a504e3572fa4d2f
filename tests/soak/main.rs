//! A seeded random walk over the verbs, in several processes that are disturbed meanwhile.
//!
//! The case's process is the [`supervisor`]. Each [`worker`] has a thread for each end of a lane,
//! and the two ends of a lane run one [`session`] after another. `docs/soak.md` has the rest.

mod board;
mod chores;
mod connection;
mod fault;
mod leaks;
mod ledger;
mod level;
mod line;
mod memory;
mod plan;
mod pump;
mod script;
mod session;
mod site;
mod supervisor;
mod tally;
mod worker;

use rdma_verbs::Provider;
use rdma_verbs_tests::{Suite, is_guest};
use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    if let Some(status) = worker::run_if_asked() {
        return status;
    }
    let mut suite = Suite::default();
    suite.case("soak/walk", supervisor::run).only(Provider::Shm);
    if !is_guest() {
        suite.case("soak/walk", supervisor::run).only(Provider::Roce).as_root();
    }
    // Emulation is too slow for a short run, and the walk changes the guest's TCP settings.
    if env::var_os("RDMA_VERBS_SOAK_SECONDS").is_some() {
        for provider in [Provider::Rxe, Provider::Siw] {
            suite.case("soak/walk", supervisor::run).only(provider).in_guest();
        }
    }
    suite.run()
}
