//! The rows, and their targets.

use crate::bench::perf::{Comparison, Loss, MIB, OURS, POST_LIST, Program, Test, Work, ucx};

const LATENCY: Work = Work { test: Test::SendLatency, size: 8 };
const BULK: Work = Work { test: Test::Write, size: MIB };

fn row(work: Work, suffix: &str, ours: Program, peers: &[Program], target: f64) -> Comparison {
    let name = format!("roce/{}/{}{suffix}", work.words().join("/"), work.size);
    Comparison { name, work, ours, peers: peers.to_vec(), target: Some(target) }
}

fn on_tcp(work: Work) -> Vec<Program> {
    ucx::on_tcp(work).map(Program::Ucx).collect()
}

/// The rows of one work are neighbours.
pub fn native() -> Vec<Comparison> {
    let mut rows = vec![
        row(LATENCY, "/ucx", OURS, &on_tcp(LATENCY), 1.0),
        row(LATENCY, "/udp", OURS, &[Program::Udp], 1.0 / 1.25),
    ];
    for test in [Test::Send, Test::Write] {
        for work in [8, 64].map(|size| Work { test, size }) {
            rows.push(row(work, "/ucx", OURS, &on_tcp(work), 2.0));
            rows.push(row(work, "/list", POST_LIST, &on_tcp(work), 2.0));
        }
    }
    rows.extend([
        Comparison { target: None, ..row(BULK, "/ucx", OURS, &on_tcp(BULK), 1.0) },
        row(BULK, "/udp", OURS, &[Program::Udp], 0.8),
        row(BULK, "/loss/share", Program::Lossy(Loss::Share), &[OURS], 0.5),
        row(BULK, "/loss/events", Program::Lossy(Loss::Events), &[OURS], 0.5),
    ]);
    rows
}

/// Each program's flags name its device.
pub fn in_guest() -> Vec<Comparison> {
    let [send, write] = [Test::Send, Test::Write].map(|test| Work { test, size: 8 });
    let [ours, rxe] = ["-d roce_lo", "-d rxe0"].map(Program::Ours);
    let works = [(LATENCY, 2.0), (send, 2.0), (write, 2.0), (BULK, 1.0)];
    works.map(|(work, target)| row(work, "/emulated", ours, &[rxe], target)).into()
}
