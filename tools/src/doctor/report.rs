//! Findings, and how they are printed.

use super::dialogue::PeerFailed;
use crate::output::{self, printable, say};
use anyhow::{Error, Result, anyhow};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Some programs will meet it.
    Warning,
    /// Every program will.
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    pub remedy: Option<String>,
    /// Whether the other end of a path found it.
    pub at_peer: bool,
}

/// A failure that a command mends, and that is not the library's.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Mendable {
    pub reason: String,
    pub remedy: Option<String>,
}

/// An error without its remedy, which is for this machine only.
pub fn describe(error: &Error) -> String {
    let library = error.downcast_ref::<rdma_verbs::Error>();
    library.map_or_else(|| format!("{error:#}"), |error| error.reason().into())
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, detail: detail.into(), remedy: None, at_peer: false }
    }

    pub fn fault(check: &'static str, error: impl Into<Error>) -> Self {
        let error = error.into();
        let remedy = match error.downcast_ref::<rdma_verbs::Error>() {
            Some(error) => error.remedy().map(String::from),
            None => error.downcast_ref().and_then(|known: &Mendable| known.remedy.clone()),
        };
        let detail = describe(&error);
        Self { check, level: Level::Fault, detail, remedy, at_peer: error.is::<PeerFailed>() }
    }

    pub fn warning(check: &'static str, error: impl Into<Error>) -> Self {
        Self { level: Level::Warning, ..Self::fault(check, error) }
    }
}

/// Turns the outcomes of checks into findings.
pub struct Checks<'a>(pub &'a mut dyn FnMut(Finding));

impl Checks<'_> {
    /// Gives `None` for a fault.
    pub fn note(&mut self, finding: Finding) -> Option<()> {
        let passed = finding.level != Level::Fault;
        self.0(finding);
        passed.then_some(())
    }

    /// A check that must pass. It does so with a value and a description.
    pub fn pass<T>(&mut self, check: &'static str, outcome: Result<(T, String)>) -> Option<T> {
        let (value, finding) = match outcome {
            Ok((value, detail)) => (Some(value), Finding::ok(check, detail)),
            Err(error) => (None, Finding::fault(check, error)),
        };
        self.0(finding);
        value
    }

    /// A check whose failure is only a warning.
    pub fn advise(&mut self, check: &'static str, outcome: Result<String>) {
        self.0(match outcome {
            Ok(detail) => Finding::ok(check, detail),
            Err(error) => Finding::warning(check, error),
        });
    }
}

#[derive(Serialize)]
struct Entry {
    subject: String,
    #[serde(flatten)]
    finding: Finding,
}

/// Prints text as it comes, so that a slow stage shows, or JSON at the end.
pub struct Report {
    json: bool,
    entries: Vec<Entry>,
    printed: Result<()>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, entries: Vec::new(), printed: Ok(()) }
    }

    pub fn add(&mut self, subject: &str, finding: Finding) {
        if !self.json && self.printed.is_ok() {
            self.printed = self.print(subject, &finding);
        }
        self.entries.push(Entry { subject: subject.into(), finding });
    }

    fn print(&self, subject: &str, finding: &Finding) -> Result<()> {
        if self.entries.last().is_none_or(|last| last.subject != subject) {
            say!("{}", printable(subject))?;
        }
        let level = match finding.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Fault => "FAULT",
        };
        say!("  {level:8} {:19} {}", finding.check, printable(&finding.detail))?;
        let Some(remedy) = &finding.remedy else { return Ok(()) };
        say!("  {:8} {:19} {}", "", "mend it with:", printable(remedy))
    }

    /// The first check of `subject` that found a fault.
    pub fn first_fault(&self, subject: &str) -> Option<&'static str> {
        let is_it =
            |entry: &&Entry| entry.subject == subject && entry.finding.level == Level::Fault;
        self.entries.iter().find(is_it).map(|entry| entry.finding.check)
    }

    /// Prints the verdict. A bad one is the program's error, even if nobody reads the findings.
    pub fn finish(self, verdict: Result<String, String>) -> Result<()> {
        let (Ok(text) | Err(text)) = &verdict;
        let printed = match self.printed {
            Ok(()) if self.json => output::json(&serde_json::json!({
                "version": 1,
                "usable": verdict.is_ok(),
                "verdict": text,
                "findings": self.entries,
            })),
            Ok(()) if verdict.is_ok() => say!("{}", printable(text)),
            printed => printed,
        };
        verdict.map_err(|text| anyhow!(printable(&text)))?;
        printed
    }
}
