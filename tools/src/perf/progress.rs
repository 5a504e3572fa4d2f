//! The progress bar. It has no thread, and is drawn only between rounds, while no clock runs.

use super::options::Options;
use crate::link::Role;
use crate::numbers::show_size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS_PER_SIZE: u64 = 1000;

/// It shows on the client's standard error, if that is a terminal, until it is dropped.
pub struct Progress {
    bar: ProgressBar,
    /// Where the present size began.
    start: u64,
}

impl Progress {
    pub fn new(options: &Options, role: Role) -> Self {
        let bar = match role {
            Role::Client => ProgressBar::new(options.sizes().len() as u64 * STEPS_PER_SIZE),
            Role::Server => ProgressBar::hidden(),
        };
        let style = ProgressStyle::with_template("{msg:>13} [{wide_bar}] {percent:>3}% {elapsed}");
        bar.set_style(style.expect("the template is valid").progress_chars("=> "));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), start: 0 }
    }

    /// Begins the size at this place of the list.
    pub fn begin(&mut self, index: usize, size: usize) {
        self.start = index as u64 * STEPS_PER_SIZE;
        self.bar.set_message(show_size(size as u64));
        self.reach(0.0);
    }

    /// Shows that this fraction of the present size is done.
    pub fn reach(&self, fraction: f64) {
        self.bar.set_position(self.start + (fraction.min(1.0) * STEPS_PER_SIZE as f64) as u64);
    }

    /// Takes the bar off the screen while `print` runs.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}
