//! Ctrl-C, for commands that have something to print first.

use anyhow::{Context, Result, ensure};
use signal_hook::consts::SIGINT;
use signal_hook::{flag, low_level};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Ctrl-C was pressed. The program ends without a message.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// From now on the first Ctrl-C only makes [`check`] fail. A second one ends the program at once.
pub fn catch() -> Result<()> {
    flag::register_conditional_default(SIGINT, PRESSED.clone())
        .and_then(|_| flag::register(SIGINT, PRESSED.clone()))
        .context("cannot catch Ctrl-C")?;
    Ok(())
}

/// Fails with [`Interrupted`] once Ctrl-C was pressed.
pub fn check() -> Result<()> {
    ensure!(!PRESSED.load(Ordering::Relaxed), Interrupted);
    Ok(())
}

/// Dies of the signal, as only that makes a shell leave its loop or its script.
pub fn exit() -> ExitCode {
    let _ = low_level::emulate_default_handler(SIGINT);
    ExitCode::FAILURE
}
