//! What each parser must do with any input, for a fuzzer and for seeded tests.
#![allow(dead_code, reason = "only the parsers of the `verbs` program are called")]

mod input;
mod mocks;
pub mod parsers;

// That program has no library, and its modules name each other from the root.
#[path = "../../tools/src/doctor/mod.rs"]
mod doctor;
#[path = "../../tools/src/interrupt.rs"]
mod interrupt;
#[path = "../../tools/src/link.rs"]
mod link;
#[path = "../../tools/src/loopback.rs"]
mod loopback;
#[path = "../../tools/src/manager.rs"]
mod manager;
#[path = "../../tools/src/numbers.rs"]
mod numbers;
#[path = "../../tools/src/output.rs"]
mod output;
#[path = "../../tools/src/pattern.rs"]
mod pattern;
#[path = "../../tools/src/perf/mod.rs"]
mod perf;
#[path = "../../tools/src/ping/mod.rs"]
mod ping;
#[path = "../../tools/src/pingpong/mod.rs"]
mod pingpong;
#[path = "../../tools/src/rendezvous.rs"]
mod rendezvous;
#[path = "../../tools/src/tuning.rs"]
mod tuning;
#[path = "../../tools/src/watchdog.rs"]
mod watchdog;
