//! The program on `shm0`, which every machine has. Cases for kernel devices are in the device suite.

mod handshakes;
mod pair;
mod perf;
mod pingpong;
mod plot;
mod query;
mod usage;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::process::{Command, Output};

fn verbs(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbs"));
    command.args(arguments.split_whitespace()).env("RDMA_VERBS_DEVICE", "shm0");
    command
}

/// The output of a program that must have succeeded without a complaint.
#[track_caller]
fn succeeded(output: &Output) -> String {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

#[track_caller]
fn assert_explains(output: &Output, status: i32, reason: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(reason), "no {reason:?} in {stderr}");
}

#[track_caller]
fn assert_fails(output: &Output, status: i32, reason: &str) {
    assert_explains(output, status, reason);
    assert!(output.stdout.is_empty());
}

/// Holds this thread, and the programs that it starts, to one core.
fn keep_to_one_core() {
    let mut set = CpuSet::new();
    set.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}
