//! Runs the stages of a test run and sums them up.

use std::fmt;
use std::time::Instant;

use anyhow::{Error, Result};

use super::counts::Counts;

enum Verdict {
    Passed,
    Failed(Error),
    LeftOut(Error),
}

struct Stage {
    name: String,
    verdict: Verdict,
    counts: Counts,
    seconds: u64,
}

/// The stages so far.
#[derive(Default)]
pub struct Report(Vec<Stage>);

impl Report {
    /// Runs a stage, which fills in its counts if it runs tests. Returns its value if it passed.
    pub fn run<T>(&mut self, name: &str, work: impl FnOnce(&mut Counts) -> Result<T>) -> Option<T> {
        println!("\n== {name}");
        let start = Instant::now();
        let mut counts = Counts::default();
        let (verdict, value) = match work(&mut counts) {
            Ok(value) => (Verdict::Passed, Some(value)),
            Err(error) => (Verdict::Failed(error), None),
        };
        self.0.push(Stage {
            name: name.into(),
            verdict,
            counts,
            seconds: start.elapsed().as_secs(),
        });
        value
    }

    /// Records a stage that this machine cannot run.
    pub fn leave_out(&mut self, name: &str, reason: Error) {
        self.0.push(Stage {
            name: name.into(),
            verdict: Verdict::LeftOut(reason),
            counts: Counts::default(),
            seconds: 0,
        });
    }

    /// Whether no stage failed and, if the run must be `complete`, none was left out.
    pub fn succeeded(&self, complete: bool) -> bool {
        self.0.iter().all(|stage| match stage.verdict {
            Verdict::Passed => true,
            Verdict::Failed(_) => false,
            Verdict::LeftOut(_) => !complete,
        })
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, reason) = match &self.verdict {
            Verdict::Passed => ("ok", None),
            Verdict::Failed(reason) => ("FAILED", Some(reason)),
            Verdict::LeftOut(reason) => ("LEFT OUT", Some(reason)),
        };
        write!(f, "{verdict:<9}{:<28}{:>4} s", self.name, self.seconds)?;
        if self.counts != Counts::default() {
            write!(f, "  ({})", self.counts)?;
        }
        reason.map_or(Ok(()), |reason| write!(f, "\n{:9}{reason:#}", ""))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n== summary")?;
        for stage in &self.0 {
            writeln!(f, "{stage}")?;
        }
        let total: Counts = self.0.iter().map(|stage| stage.counts).sum();
        write!(f, "\n{total}")
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_stage_left_out_fails_only_a_complete_run() {
        let mut report = Report::default();
        report.leave_out("guest", anyhow!("no QEMU"));
        assert!(report.succeeded(false));
        assert!(!report.succeeded(true));
        assert!(report.to_string().contains("no QEMU"));
    }

    #[test]
    fn a_failed_stage_fails_the_run_and_its_tests_count() {
        let mut report = Report::default();
        for result in [Err(anyhow!("broken")), Ok(())] {
            report.run("tests", |counts| {
                counts.passed = 2;
                counts.failed = result.is_err().into();
                result
            });
        }
        assert!(!report.succeeded(false));
        assert!(report.to_string().ends_with("\n4 passed, 1 failed, 0 skipped"));
    }
}
