//! Runs `verbs doctor`, and holds what it finds against the library's errors.

use anyhow::{Context, ensure};
use rdma_verbs::{Device, Error};
use rdma_verbs_tests::programs::{Ended, Running, built, run};
use rdma_verbs_tests::*;
use serde_json::Value;
use std::fmt::Debug;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

/// The program, held open so that it still starts once the case is another user.
pub struct Doctor(File);

impl Doctor {
    pub fn new() -> Result<Self> {
        Ok(Self(File::open(built("verbs")?.get_program())?))
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        command.arg("doctor").args(arguments.split_whitespace()).env_remove("RDMA_VERBS_DEVICE");
        command
    }

    pub fn start(&self, arguments: &str) -> Result<Running> {
        Running::start(self.command(&format!("--json {arguments}")))
    }

    pub fn ask(&self, arguments: &str) -> Result<Report> {
        Report::of(self.start(arguments)?.wait()?)
    }

    pub fn examine(&self, device: &Device) -> Result<Report> {
        self.ask(&format!("-d {}", device.name()))
    }
}

/// What the doctor printed.
#[derive(Debug)]
pub struct Report(Value);

impl Report {
    /// Also checks that the exit status and standard error agree with the verdict.
    pub fn of(ended: Ended) -> Result<Self> {
        let report = Self(serde_json::from_str(&ended.stdout).context(format!("{ended:#?}"))?);
        let usable = report.0["usable"] == true;
        ensure!(ended.status.code() == Some((!usable).into()), "{ended:#?}");
        ensure!(ended.stderr.is_empty() == usable, "{ended:#?}");
        Ok(report)
    }

    pub fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().expect("findings are a list")
    }

    pub fn verdict(&self) -> &str {
        self.0["verdict"].as_str().expect("there is a verdict")
    }

    #[track_caller]
    pub fn assert_healthy(&self) {
        assert!(self.findings().iter().all(|finding| finding["level"] == "ok"), "{:#}", self.0);
        assert_eq!(self.0["usable"], true);
    }

    /// The first fault, which must be of this check and make the device unusable.
    #[track_caller]
    pub fn fault(&self, check: &str) -> Finding {
        assert_eq!(self.0["usable"], false, "{:#}", self.0);
        self.first("fault", check)
    }

    /// The first warning, which must be of this check and leave the device usable.
    #[track_caller]
    pub fn warning(&self, check: &str) -> Finding {
        assert_eq!(self.0["usable"], true, "{:#}", self.0);
        self.first("warning", check)
    }

    #[track_caller]
    fn first(&self, level: &str, check: &str) -> Finding {
        let found = self.findings().iter().find(|finding| finding["level"] == level);
        let Some(found) = found.filter(|found| found["check"] == check) else {
            panic!("the first {level} is not {check:?}: {:#}", self.0);
        };
        let text = |field: &str| found[field].as_str().map(String::from);
        Finding { detail: text("detail").expect("there is a detail"), remedy: text("remedy") }
    }
}

pub struct Finding {
    pub detail: String,
    pub remedy: Option<String>,
}

impl Finding {
    /// Checks that both this and the library's error have each of `phrases`, and the same remedy.
    #[track_caller]
    pub fn agrees_with<T: Debug>(self, library: Result<T, Error>, phrases: &[&str]) -> Self {
        let error = library.expect_err("the library must refuse too");
        println!("doctor: {} -> {:?}\nlibrary: {error}", self.detail, self.remedy);
        assert_mentions(&self.detail, phrases);
        assert_mentions(&error, phrases);
        assert_eq!(self.remedy.as_deref(), error.remedy());
        self
    }

    /// Runs the remedy in a shell.
    pub fn mend(self) -> Result<()> {
        shell(&self.remedy.context("there is no remedy")?)
    }
}

pub fn shell(line: &str) -> Result<()> {
    let mut shell = Command::new("bash");
    shell.args(["-c", line]);
    run(shell)?.succeeded().map(drop)
}
