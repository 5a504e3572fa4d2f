//! Breaks the machine, and checks that `verbs doctor` and the library both name the cause.
//!
//! A case breaks only what is its own: its namespaces, limits and user, its interfaces and devices.

mod doctor;
mod links;
mod machine;
mod network;
mod paths;

fn main() -> std::process::ExitCode {
    let mut suite = rdma_verbs_tests::Suite::default();
    // The slowest come first.
    for add in [paths::add, network::add, machine::add, links::add] {
        add(&mut suite);
    }
    suite.run()
}
