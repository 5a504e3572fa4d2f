//! `roce` beside UCX on TCP and bare UDP, natively on loopback, and beside rxe in a guest.

mod guest;
mod plan;

use anyhow::Result;

use super::Folders;
use super::perf::{self, Medium, Options};

/// Says whether every row meets its target.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    let mut emulated = plan::in_guest();
    emulated.retain(|comparison| options.selects_in_guest(&comparison.name));
    let in_guest = |verbs: &_| guest::measure(verbs, &emulated, options.rounds);
    let in_guest = (!emulated.is_empty()).then_some(in_guest);
    perf::run(Medium::Roce, options, folders, plan::native(), in_guest)
}
