//! The wording of refused arguments.

use crate::{Error, ErrorKind, Result};
use std::fmt::Display;

/// The limit of queue pair numbers and packet sequence numbers.
pub(crate) const MAX_24_BITS: (&str, u32) = ("the largest 24-bit value", (1 << 24) - 1);

/// Refuses a value above a limit, and names both.
pub(crate) fn at_most<T: PartialOrd + Display>(
    verb: &'static str,
    (attribute, value): (&str, T),
    (limit_name, limit): (&str, T),
) -> Result<()> {
    if value <= limit {
        return Ok(());
    }
    let message = format_args!("{attribute} is {value}, but {limit_name} is {limit}");
    Err(Error::new(ErrorKind::LimitExceeded, verb, message))
}

/// Refuses a size or a count of zero.
pub(crate) fn not_zero(verb: &'static str, attribute: &str, value: usize) -> Result<()> {
    match value {
        0 => Err(invalid(verb, format_args!("{attribute} is 0, but must be at least 1"))),
        _ => Ok(()),
    }
}

pub(crate) fn invalid(verb: &'static str, message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, verb, message)
}
