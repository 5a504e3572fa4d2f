//! `roce` as a network service: its port, what strangers can do to it, and other implementations.

mod capture;
mod connecting;
mod hostile;
mod interop;
mod port;
mod rping;

use rdma_verbs::Provider;

fn main() -> std::process::ExitCode {
    let mut suite = rdma_verbs_tests::Suite::default();
    // In the guest, rxe has the UDP port, and emulation is too slow for these.
    if !rdma_verbs_tests::is_guest() {
        for add in [hostile::add, capture::add, port::add, connecting::add] {
            add(&mut suite);
        }
        suite.only(Provider::Roce);
    }
    interop::add(&mut suite);
    rping::add(&mut suite);
    suite.run()
}
