//! Times the cases with criterion, which keeps its estimates under `criterion/PATH_CASE/SIDE`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, SamplingMode};

use crate::case::{Call, Case, Contender, Field, cases_of};

pub fn run(fields: impl Iterator<Item = Result<Field>>, folder: &Path) -> Result<()> {
    let criterion = Criterion::default().output_directory(&folder.join("criterion"));
    let mut criterion = criterion.configure_from_args();
    for field in fields {
        let (path, contenders) = field?;
        for case in cases_of(path)? {
            let mut group = criterion.benchmark_group(format!("{}_{}", path.name, case.name));
            group.sampling_mode(SamplingMode::Flat);
            for contender in &mut *contenders {
                group.bench_function(contender.name.clone(), |bencher| {
                    bencher.iter_custom(|rounds| sample(contender, case, rounds));
                });
            }
            group.finish();
        }
    }
    Ok(())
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
    let surplus = case.surplus.map(|surplus| sample(contender, surplus, rounds));
    let net = (gross.saturating_sub(overhead) / case.operations)
        .saturating_sub(surplus.unwrap_or_default());
    // An interruption of the idle call can outweigh the work, and criterion refuses a zero.
    net.max(Duration::from_nanos(1))
}

#[inline(never)]
fn timed_call(call: Call) -> Duration {
    let start = Instant::now();
    call.run();
    start.elapsed()
}
