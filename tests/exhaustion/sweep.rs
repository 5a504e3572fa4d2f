//! Runs a set-up again and again, with a shortage that strikes a little later each time.

use crate::holdings::{Holdings, kernel_objects};
use crate::setups::{Errors, SetUp, Stage};
use anyhow::{Context, bail, ensure};
use rdma_verbs::{Device, ErrorKind};
use rdma_verbs_tests::*;
use std::io::{Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, io, panic, process, thread};

/// A way to make a resource run out.
pub trait Shortage: Sized + Sync + 'static {
    const NAME: &str;
    /// A set-up may wait for the resource. The shortage ends after this long, and then it must go on.
    const LONGEST: Duration = PATIENCE;

    /// Runs before the library has a thread.
    fn prepare() -> Result<Self>;

    /// Leaves `n` units of the resource.
    fn begin(&self, n: u32) -> Result<()>;

    /// It may be called again, and from any thread.
    fn end(&self);

    /// What has been refused since it began. `None` is nothing, and ends the sweep.
    fn refusal(&self, has_failed: bool) -> Option<Refusal>;
}

/// What an error must say.
pub struct Refusal {
    pub what: String,
    pub phrases: &'static [&'static str],
}

/// How one run of a set-up went.
struct Attempt {
    refusal: Option<Refusal>,
    outcome: Result<String, Errors>,
}

impl Attempt {
    fn run<S: Shortage>(shortage: &S, n: u32, stage: &Stage, set_up: SetUp) -> Result<Self> {
        let (has_begun, begun) = mpsc::channel();
        let (outcome, has_waited) = thread::scope(|scope| {
            let worker = scope.spawn(move || {
                set_up(stage, &|| {
                    shortage.begin(n).expect("the shortage begins");
                    has_begun.send(()).expect("the caller listens");
                })
                .map(|made| {
                    shortage.end();
                    made.findings
                })
            });
            let is_late = |wait| begun.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            let has_waited = begun.recv().is_ok() && is_late(S::LONGEST);
            shortage.end();
            if is_late(2 * PATIENCE) {
                eprintln!("with {n} left, the set-up hangs");
                process::exit(1);
            }
            (worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)), has_waited)
        });
        // On a slow machine every run looks as if it had waited.
        let is_held_up = has_waited && n < 64;
        Ok(Self { refusal: shortage.refusal(outcome.is_err() || is_held_up), outcome })
    }

    /// It has found what it finds with plenty of everything, or says what it lacked.
    fn check(&self, findings: &str) -> Result<()> {
        match (&self.outcome, &self.refusal) {
            (Ok(found), _) => ensure!(found == findings, "it finds {found}, not {findings}"),
            (Err(errors), None) => bail!("it fails for no reason: {errors:?}"),
            (Err(Errors(errors)), Some(Refusal { phrases, .. })) => {
                let is_clear = |error: &rdma_verbs::Error| {
                    matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::WorkFailed)
                        && phrases.iter().all(|phrase| error.to_string().contains(phrase))
                };
                ensure!(errors.iter().any(is_clear), "{errors:?} should say {phrases:?}");
            }
        }
        Ok(())
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let refused = self.refusal.as_ref().map_or("nothing", |refusal| &refusal.what);
        write!(f, "refusing {refused}")
    }
}

/// What a sweep has seen.
#[derive(Default)]
struct Tally {
    runs: u32,
    errors: u32,
    faults: u32,
}

impl Tally {
    /// Prints it, as keeping it would look like a leak.
    fn note_fault(&mut self, fault: fmt::Arguments<'_>) {
        eprintln!("{fault}");
        self.faults += 1;
    }

    fn finish(self) -> Result<()> {
        println!("{} runs, of which {} ended in an error", self.runs, self.errors);
        ensure!(self.faults == 0, "{} went wrong", self.faults);
        ensure!(self.errors > 0, "the shortage never struck");
        Ok(())
    }
}

fn with_plenty(stage: &Stage, set_up: SetUp) -> Result<String> {
    let made = set_up(stage, &|| {}).map_err(|errors| anyhow::anyhow!("{errors:?}"));
    Ok(made.context("it fails with plenty of everything")?.findings)
}

/// Sweeps in this process, once the library has made what it keeps for ever.
pub fn sweep<S: Shortage>(device: &Device, set_up: SetUp) -> Result<()> {
    let (shortage, stage, mut tally) = (S::prepare()?, Stage::new(device)?, Tally::default());
    let findings = with_plenty(&stage, set_up)?;
    let (mut holdings, objects) = (Holdings::at_rest()?, kernel_objects(device)?);
    for n in 0.. {
        let (mut is_last, mut has_failed) = (false, false);
        holdings
            .assert_kept_by(|| {
                let attempt = Attempt::run(&shortage, n, &stage, set_up)?;
                if let Err(fault) = attempt.check(&findings) {
                    tally.note_fault(format_args!("with {n} left, {attempt}: {fault}"));
                }
                has_failed |= attempt.outcome.is_err();
                is_last = attempt.refusal.is_none();
                Ok(attempt.to_string())
            })
            .with_context(|| format!("with {n} left"))?;
        tally.runs += 1;
        tally.errors += u32::from(has_failed);
        if is_last {
            break;
        }
    }
    await_while(|| Ok(kernel_objects(device)? > objects)).context("kernel objects are left")?;
    tally.finish()
}

/// Sweeps what a process does only once. After each failure, a second try must succeed.
pub fn sweep_in_new_processes<S: Shortage>(device: &Device, set_up: SetUp) -> Result<()> {
    let (stage, mut tally) = (Stage::new(device)?, Tally::default());
    for n in 0.. {
        let (mut report, mut reporter) = io::pipe()?;
        let child = in_forked_child((), |()| {
            let attempt = Attempt::run(&S::prepare()?, n, &stage, set_up)?;
            reporter
                .write_all(&[attempt.refusal.is_none().into(), attempt.outcome.is_err().into()])?;
            let checked = with_plenty(&stage, set_up).and_then(|findings| attempt.check(&findings));
            checked.with_context(|| attempt.to_string())
        });
        drop(reporter);
        if let Err(fault) = child {
            tally.note_fault(format_args!("with {n} left: {fault}"));
        }
        let mut flags = Vec::new();
        report.read_to_end(&mut flags)?;
        tally.runs += 1;
        tally.errors += u32::from(flags.get(1) == Some(&1));
        if flags.first() == Some(&1) || tally.faults > 20 {
            break;
        }
    }
    tally.finish()
}
