//! `shm0` beside UCX and the machine's limits, natively, and beside rxe in a guest.

mod guest;
mod plan;

use anyhow::Result;

use super::Folders;
use super::perf::{self, Medium, Options};

/// Says whether every row meets its target.
pub fn run(options: &Options, folders: &Folders) -> Result<bool> {
    let mut sizes = guest::SIZES.to_vec();
    sizes.retain(|size| options.selects_in_guest(&guest::name(*size)));
    let in_guest = |verbs: &_| guest::measure(verbs, &sizes, options.rounds);
    let in_guest = (!sizes.is_empty()).then_some(in_guest);
    perf::run(Medium::Shm, options, folders, plan::comparisons(), in_guest)
}
