//! Set-up fails cleanly wherever a resource runs out: with an error that names it, and no leak.

mod calls;
#[path = "../allocation/counter.rs"]
#[expect(dead_code, reason = "calls are not counted here")]
mod counter;
mod heap;
mod holdings;
mod limits;
mod setups;
mod sweep;

use calls::Calls;
use heap::LargeAllocations;
use limits::{AddressSpace, Descriptors, LockedMemory};
use rdma_verbs::{Features, Provider};
use rdma_verbs_tests::{Case, Suite};
use setups::{SetUp, by_endpoint, by_manager, deep_queues, first_use, objects, opening};
use std::process::ExitCode;
use sweep::{Shortage, sweep, sweep_in_new_processes};

fn add<'a, S: Shortage>(suite: &'a mut Suite, name: &str, set_up: SetUp) -> &'a mut Case {
    suite.case(format!("{}/{name}", S::NAME), move |device| sweep::<S>(device, set_up))
}

fn add_every_step<S: Shortage>(suite: &mut Suite) {
    add::<S>(suite, "by_manager", by_manager);
    add::<S>(suite, "by_endpoint", by_endpoint).needs(Features::ENDPOINT_CONNECT);
    add::<S>(suite, "objects", objects);
    add::<S>(suite, "opening", opening);
    // siw starts nothing that rxe does not.
    let first = |device: &_| sweep_in_new_processes::<S>(device, first_use);
    suite.case(format!("{}/first_use", S::NAME), first).except(Provider::Siw);
}

fn main() -> ExitCode {
    let mut suite = Suite::default();
    add_every_step::<Calls>(&mut suite);
    add_every_step::<Descriptors>(&mut suite);
    add::<AddressSpace>(&mut suite, "objects", objects);
    add::<LargeAllocations>(&mut suite, "deep_queues", deep_queues);
    suite.also_on_roce();
    // The other devices lock nothing.
    add::<LockedMemory>(&mut suite, "objects", objects).except(Provider::Shm);
    suite.run()
}
