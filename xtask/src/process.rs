//! Runs other programs and reads what they print.

use anyhow::{Result, ensure};
use xshell::Cmd;

/// Runs `command`, showing its output only if it fails.
pub fn run_silently(command: Cmd<'_>) -> Result<()> {
    let name = command.to_string();
    let output = command.ignore_status().output()?;
    ensure!(
        output.status.success(),
        "`{name}` failed ({}):\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    Ok(())
}

/// The word that follows `prefix`, in each line of `text` that starts with it.
pub fn after_prefix<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| line.trim().strip_prefix(prefix)?.split(' ').next())
}
