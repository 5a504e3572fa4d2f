//! No typed value makes a tool's options panic, and a size is read as it is shown. Nothing is run.

use crate::numbers::{show_size, size};
use crate::{doctor, perf, ping, pingpong};
use clap::{Args, Command};

/// Gives `text` to one of the tool's arguments.
fn parse<T: Args>(required: &[&str], choice: u8, text: &str) -> Option<T> {
    let command = T::augment_args(Command::new("tool").no_binary_name(true));
    let valued = command.get_arguments().filter(|one| one.get_action().takes_values());
    let valued: Vec<_> = valued.map(|argument| argument.get_long()).collect();
    let typed = match valued[usize::from(choice) % valued.len()] {
        Some(flag) => format!("--{flag}={text}"),
        None => text.into(),
    };
    let words = required.iter().copied().chain([typed.as_str()]);
    T::from_arg_matches(&command.try_get_matches_from(words).ok()?).ok()
}

pub fn check(bytes: &[u8]) -> bool {
    let [tool, choice, typed @ ..] = bytes else { return false };
    // So that small bytes are digits.
    let typed: Vec<_> = typed.iter().map(|byte| byte ^ b'0').collect();
    let (choice, text) = (*choice, &*String::from_utf8_lossy(&typed));
    if let Ok(bytes) = size(text) {
        assert_eq!(size(&show_size(bytes)), Ok(bytes));
    }
    match tool % 4 {
        0 => parse::<perf::Options>(&["write", "lat"], choice, text)
            .is_some_and(|options| options.check().is_ok()),
        1 => parse::<pingpong::Options>(&[], choice, text).is_some(),
        2 => parse::<ping::Options>(&[], choice, text).is_some(),
        _ => parse::<doctor::Options>(&[], choice, text).is_some(),
    }
}
