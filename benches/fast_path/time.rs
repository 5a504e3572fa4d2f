//! Times the cases with criterion, which keeps its estimates under `criterion/CASE/SIDE`.

use std::path::Path;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};

use crate::case::{CASES, Call, Case, Contender};

pub fn run(contenders: &mut [Contender], folder: &Path) {
    let criterion = Criterion::default().output_directory(&folder.join("criterion"));
    let mut criterion = criterion.configure_from_args();
    for case in &CASES {
        let mut group = criterion.benchmark_group(case.name);
        group.sampling_mode(SamplingMode::Flat);
        for contender in &mut *contenders {
            group.bench_function(contender.name.clone(), |bencher| {
                bencher.iter_custom(|rounds| sample(contender, case, rounds));
            });
        }
        group.finish();
    }
}

/// The time of one operation, summed over `rounds`, less that of the clock and the loop.
fn sample(contender: &mut Contender, case: &Case, rounds: u64) -> Duration {
    let (mut gross, mut overhead) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..rounds {
        let round = contender.round(case, |work, idle| {
            // The first reading after a system call is slower than the ones that follow.
            std::hint::black_box(Instant::now());
            overhead += timed_call(idle);
            gross += timed_call(work);
        });
        round.expect("a round failed");
    }
    // An interruption of the idle call can outweigh the work, and criterion refuses a zero.
    (gross.saturating_sub(overhead) / case.operations).max(Duration::from_nanos(1))
}

#[inline(never)]
fn timed_call(call: Call) -> Duration {
    let start = Instant::now();
    call.run();
    start.elapsed()
}
