//! A side's process, as the comparison sees it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

pub struct Side {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Side {
    pub fn start(command: &mut Command) -> Result<Self> {
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot start {command:?}"))?;
        let answers = BufReader::new(process.stdout.take().context("it has no output")?);
        Ok(Self { process, answers })
    }

    /// The microseconds of one turn.
    pub fn time(&mut self, case: &str, turns: u32) -> Result<f64> {
        let requests = self.process.stdin.as_mut().context("it has no input")?;
        requests.write_all(format!("{case} {turns}\n").as_bytes())?;
        let mut answer = String::new();
        ensure!(self.answers.read_line(&mut answer)? > 0, "a side has failed at {case}");
        Ok(answer.trim().parse::<f64>()? / 1000.0 / f64::from(turns))
    }

    pub fn finish(mut self) -> Result<()> {
        let status = self.process.wait()?;
        ensure!(status.success(), "a side has ended with {status}");
        Ok(())
    }
}

/// `command` under strace, which writes to `log`.
pub fn traced(command: &Command, log: &Path) -> Command {
    let mut strace = Command::new("strace");
    strace.args(["-f", "-qq", "-e", "signal=none", "-e", "raw=all", "-o"]).arg(log);
    for (name, value) in command.get_envs() {
        strace.arg("-E").arg([name, value.unwrap_or_default()].join("=".as_ref()));
    }
    strace.arg(command.get_program()).args(command.get_args());
    strace
}

/// The system calls in a log, in stretches that each call of `getppid` ends. Reading the clock does
/// not count.
pub fn calls_between_marks(log: &Path) -> Result<Vec<usize>> {
    let log = fs::read_to_string(log)?;
    let calls = log.lines().filter(|line| !line.contains("resumed>") && !line.contains(" clock_"));
    let calls: Vec<_> = calls.collect();
    Ok(calls.split(|call| call.contains(" getppid(")).map(<[_]>::len).collect())
}
