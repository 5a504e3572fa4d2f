//! Printing that does not panic when nobody reads.

use anyhow::{Context, Result};
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{array, iter};

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// Standard output is a pipe whose reader has left. The program ends, but has not failed.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ReaderGone;

/// Like `println!`, but gives a `Result`.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::line(format_args!($($format)*)) };
}

pub(crate) use say;

/// Drops all later standard output. Unlike a redirection, it needs no /dev/null.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
}

/// Prints a line on standard output.
pub fn line(text: impl Display) -> Result<()> {
    if IS_MUTED.load(Ordering::Relaxed) {
        return Ok(());
    }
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

/// Prints a value as indented JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints rows under their titles, in columns as wide as their contents.
pub fn table<const N: usize>(titles: [&str; N], rows: &[[String; N]]) -> Result<()> {
    let rows = rows.iter().map(|row| row.each_ref().map(|cell| printable(cell)));
    let rows: Vec<_> = iter::once(titles.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = array::from_fn(|column| width(column).unwrap_or(0) + 2);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        line(cells.collect::<String>().trim_end())
    })
}

/// Escapes the characters that a terminal would obey.
pub fn printable(text: &str) -> String {
    let show = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(super::printable("é'\x1b[2J\n\u{9b}"), r"é'\u{1b}[2J\n\u{9b}");
    }
}
