//! Printing that does not panic when nobody reads.

use anyhow::{Context, Result};
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

/// Standard output is a pipe whose reader has left. The program ends, but has not failed.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ReaderGone;

/// Like `println!`, but gives a `Result`.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::line(format_args!($($format)*)) };
}

pub(crate) use say;

/// Prints a line on standard output.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a line on standard error.
pub fn warn(text: impl Display) {
    // One write keeps two processes' lines apart. Its failure has nowhere to be reported.
    let _ = io::stderr().write_all(format!("verbs: {text}\n").as_bytes());
}

/// Tells a person at a terminal what the program is waiting for.
pub fn status(text: impl Display) {
    if io::stderr().is_terminal() {
        warn(text);
    }
}
