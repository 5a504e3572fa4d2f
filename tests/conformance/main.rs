//! The conformance suite: what every provider must do, at both levels of the API.

mod atomic;
mod batch;
mod cm;
mod cm_ends;
mod cm_life;
mod cm_raw;
mod cm_tokio;
mod commands;
mod connect;
mod costs;
mod datagram;
mod device;
mod events;
mod failure;
mod fork;
mod futures;
mod inline;
mod iwarp;
mod lifecycle;
mod limits;
mod memory;
mod multicast;
mod optional;
mod orders;
mod ownership;
mod placement;
mod pool;
mod queue;
mod rdma;
mod refusal;
mod registration;
mod reregister;
mod resize;
mod scenario;
mod segments;
mod send;
mod shared;
mod soundness;
mod state;
mod threads;
mod unreliable;
mod wait;
mod window;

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
        cm_raw::add,
        cm_tokio::add,
        commands::add,
        connect::add,
        costs::add,
        datagram::add,
        device::add,
        events::add,
        failure::add,
        fork::add,
        futures::add,
        inline::add,
        lifecycle::add,
        iwarp::add,
        limits::add,
        memory::add,
        multicast::add,
        ownership::add,
        placement::add,
        pool::add,
        queue::add,
        rdma::add,
        refusal::add,
        registration::add,
        scenario::add,
        reregister::add,
        resize::add,
        send::add,
        shared::add,
        soundness::add,
        state::add,
        threads::add,
        unreliable::add,
        wait::add,
        window::add,
    ] {
        add(&mut suite);
    }
    suite.also_on_roce();
    suite.run()
}
