//! `verbs perf` on `roce` and on `rxe0`, in turns, in one boot.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::bench::perf::{Comparison, Program, Samples, nanos_of, perf_arguments};
use crate::bench::report::Row;
use crate::guest::{End, Guest, Kernel, Script};

const SECONDS: f64 = 0.5;

pub fn measure(verbs: &Path, comparisons: &[Comparison], rounds: u32) -> Result<Vec<Row>> {
    let (mut script, mut runs) = (Script::default(), Vec::new());
    script.code("set -e");
    for round in 0..rounds as usize {
        for row in comparisons {
            // rxe has the UDP port in the first namespace.
            let mut turns = [(row.ours, "ip netns exec peer"), (row.peers[0], "command")];
            turns.rotate_left(round % 2);
            for (program, runner) in turns {
                let Program::Ours(flags) = program else { unreachable!("both are `verbs perf`") };
                let arguments = perf_arguments(row.work, SECONDS, flags);
                let words = arguments.iter().map(OsStr::new);
                script.line(runner, [verbs.as_os_str()].into_iter().chain(words));
                runs.push((row.work, program));
            }
        }
    }
    let command = ["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(script.as_bytes())];
    let outcome = Guest::new(Kernel::V6_12).run(command)?;
    ensure!(outcome.end == End::Exited(0), "{}", outcome.end);

    let mut results = serde_json::Deserializer::from_slice(&outcome.stdout).into_iter();
    let mut samples = Samples::default();
    for (work, program) in runs {
        let result = results.next().context("the guest's output is cut short")??;
        samples.add(work, program, nanos_of(&result)?);
    }
    Ok(comparisons.iter().map(|comparison| samples.row(comparison)).collect())
}
