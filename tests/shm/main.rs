//! What only `shm0` and the test devices promise, mostly between two processes.

mod barrier;
#[path = "../allocation/counter.rs"]
mod counter;
mod datagrams;
mod death;
mod descriptors;
mod events;
mod failure;
mod faults;
mod footprint;
mod isolation;
mod limits;
mod mode;
mod observe;
mod peer;
mod shared;
mod snare;
mod tandem;
mod traffic;
mod transfer;
mod unreliable;
mod windows;
mod wrapping;

use rdma_verbs::Provider;
use rdma_verbs_tests::Suite;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    // The slowest come first, so that the short ones fill the gaps.
    for add in [
        barrier::add,
        death::add,
        wrapping::add,
        shared::add,
        datagrams::add,
        descriptors::add,
        unreliable::add,
        footprint::add,
        tandem::add,
        traffic::add,
        transfer::add,
        failure::add,
        windows::add,
        events::add,
        isolation::add,
        faults::add,
        limits::add,
    ] {
        add(&mut suite);
    }
    suite.only(Provider::Shm);
    suite.run()
}
