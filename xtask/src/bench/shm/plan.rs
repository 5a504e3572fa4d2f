//! The rows, and their targets.

use crate::bench::perf::ucx::{self, Release};
use crate::bench::perf::{Comparison, KIB, MIB, OURS, POST_LIST, Program, Test, Work};

/// Sizes on both sides of each place where a transport may change its method.
const SWEEP: [usize; 14] =
    [8, 16, 32, 48, 49, 64, 100, 257, 1000, 4096, 5000, 64 * KIB, 300_000, MIB];

/// All rows. Those of one work are neighbours.
pub fn comparisons() -> Vec<Comparison> {
    let tests = [Test::SendLatency, Test::Send, Test::Write, Test::Read].into_iter();
    tests.flat_map(|test| SWEEP.map(|size| Work { test, size })).flat_map(rows_of).collect()
}

fn rows_of(work: Work) -> Vec<Comparison> {
    let mut rows = Vec::new();
    let mut add = |suffix: &str, ours, peers: &[Program], target| {
        let name = format!("shm/{}/{}{suffix}", work.words().join("/"), work.size);
        rows.push(Comparison { name, work, ours, peers: peers.to_vec(), target });
    };
    let of_release = |release| ucx::contenders(work, release).map(Program::Ucx).collect::<Vec<_>>();
    let [new, old] = Release::ALL.map(of_release);
    let ucx = [&new[..], &old].concat();
    let bare_transport = Release::ALL.map(|release| Program::Ucx(ucx::bare(work, release)));

    match (work.test, work.size) {
        (Test::SendLatency, 8) => {
            add("", OURS, &ucx, Some(1.0));
            add("/uct", OURS, &bare_transport, None);
            add("/floor", OURS, &[Program::Floor], None);
            add("/idle-qps", Program::Ours("--idle-qps 1000"), &[OURS], Some(0.5));
        }
        (Test::Send, _) if work.is_tiny() => {
            add("", OURS, &ucx, Some(2.0));
            add("/list", POST_LIST, &ucx, Some(2.0));
            if work.size == 8 {
                add("/uct", OURS, &bare_transport, None);
            }
        }
        (Test::SendLatency | Test::Send, _) if work.is_large() => add("", OURS, &ucx, Some(2.0)),
        // These are there to show cliffs, so one release is enough.
        (Test::SendLatency | Test::Send, _) => add("", OURS, &new, None),
        (Test::Write, 8) => {
            for (suffix, ours) in [("", OURS), ("/list", POST_LIST)] {
                add(&format!("{suffix}/ucx-1.22"), ours, &new, Some(2.0));
                add(&format!("{suffix}/ucx-1.13"), ours, &old, Some(1.0));
            }
        }
        (Test::Write | Test::Read, size) => {
            add("", OURS, &ucx, None);
            if size == MIB {
                add("/memcpy", OURS, &[Program::Memcpy], Some(0.9));
            }
        }
    }
    if [8, 64 * KIB, MIB].contains(&work.size) {
        add("/foreign", Program::Ours("--foreign"), &ucx, None);
    }
    rows
}
