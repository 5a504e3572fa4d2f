//! The conformance suite: what every provider must do, at both levels of the API.

mod atomic;
mod batch;
mod cm;
mod cm_ends;
mod cm_life;
mod commands;
mod connect;
mod device;
mod failure;
mod fork;
mod futures;
mod inline;
mod limits;
mod memory;
mod orders;
mod ownership;
mod pool;
mod queue;
mod rdma;
mod refusal;
mod registration;
mod scenario;
mod segments;
mod send;
mod state;
mod threads;
mod wait;

use rdma_verbs_tests::Suite;
use std::process::ExitCode;

/// Around the edges of a word, a packet and a page, and up to 1 MiB.
const SIZES: [usize; 16] =
    [0, 1, 2, 3, 7, 63, 64, 255, 1023, 1025, 4095, 4096, 4097, 65_537, 333_333, 1 << 20];

fn main() -> ExitCode {
    let mut suite = Suite::default();
    // The slowest come first, so that the short ones fill the gaps.
    for add in [
        orders::add,
        segments::add,
        atomic::add,
        batch::add,
        cm::add,
        cm_life::add,
        commands::add,
        connect::add,
        device::add,
        failure::add,
        fork::add,
        futures::add,
        inline::add,
        limits::add,
        memory::add,
        ownership::add,
        pool::add,
        queue::add,
        rdma::add,
        refusal::add,
        registration::add,
        scenario::add,
        send::add,
        state::add,
        threads::add,
        wait::add,
    ] {
        add(&mut suite);
    }
    suite.run()
}
