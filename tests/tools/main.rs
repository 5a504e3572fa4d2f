//! Runs the `verbs` program and the examples, beside and against rdma-core's tools.

mod asyncwatch;
mod devinfo;
mod echo;
mod examples;
mod failures;
mod impostor;
mod perf;
mod ping;
mod pingpong;
mod servers;

fn main() -> std::process::ExitCode {
    let mut suite = rdma_verbs_tests::Suite::default();
    asyncwatch::add(&mut suite);
    devinfo::add(&mut suite);
    echo::add(&mut suite);
    examples::add(&mut suite);
    failures::add(&mut suite);
    perf::add(&mut suite);
    ping::add(&mut suite);
    pingpong::add(&mut suite);
    servers::add(&mut suite);
    suite.run()
}
