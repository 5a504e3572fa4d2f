//! Counts user-space instructions with callgrind, and writes them to `counts.json`.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::case::{Call, Case, Contender, Field, cases_of};

/// The argument with which this program starts itself under callgrind.
pub const UNDER_CALLGRIND: &str = "under-callgrind";

/// Enough for every ring to wrap several times, so that its slow paths have their share.
const ROUNDS: u32 = 128;

/// The dumps are `callgrind.out.1`, `.2` and so on. They stay for `callgrind_annotate`.
const DUMP: &str = "callgrind.out";

pub fn supervise(folder: &Path) -> Result<()> {
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--dump-instr=yes"])
        .args(["--toggle-collect=counted_call", "--dump-before=dump_counts"])
        .arg(format!("--callgrind-out-file={DUMP}"))
        .arg(env::current_exe()?)
        .arg(UNDER_CALLGRIND)
        .current_dir(folder)
        .status()
        .context("cannot start valgrind")?;
    ensure!(status.success(), "the count failed ({status})");
    Ok(())
}

pub fn run(fields: impl Iterator<Item = Result<Field>>, folder: &Path) -> Result<()> {
    let mut dumps = 0;
    let mut instructions = || {
        dump_counts();
        dumps += 1;
        total(&folder.join(format!("{DUMP}.{dumps}")))
    };
    let mut counts = Vec::new();
    for field in fields {
        let (path, contenders) = field?;
        for case in cases_of(path)? {
            let mut sides = BTreeMap::new();
            for contender in &mut *contenders {
                let each = cost(contender, case, &mut instructions)?;
                sides.insert(contender.name.clone(), each);
            }
            counts.push(json!({ "path": path.name, "case": case.name, "sides": sides }));
        }
    }
    Ok(fs::write(folder.join("counts.json"), serde_json::to_vec_pretty(&counts)?)?)
}

/// The instructions of one operation. `instructions` gives those counted since its last call.
fn cost(
    contender: &mut Contender,
    case: &Case,
    instructions: &mut impl FnMut() -> Result<u64>,
) -> Result<f64> {
    // The first call of a library function also resolves its address.
    contender.round(case, |work, _| work.run())?;
    (0..ROUNDS).try_for_each(|_| contender.round(case, |work, _| counted_call(work)))?;
    let gross = instructions()?;
    // The empty loop costs the same in every round.
    contender.round(case, |work, idle| {
        work.run();
        counted_call(idle);
    })?;
    let overhead = instructions()? * u64::from(ROUNDS);
    ensure!(0 < overhead && overhead < gross, "callgrind did not count {}", case.name);
    let surplus = case.surplus.map(|surplus| cost(contender, surplus, instructions)).transpose()?;
    Ok((gross - overhead) as f64 / f64::from(ROUNDS * case.operations) - surplus.unwrap_or(0.0))
}

/// callgrind counts only inside this function.
// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_call(call: Call) {
    call.run();
    // A tail call would leave this function before the routine runs.
    black_box(());
}

/// On entry to this function, callgrind writes its counts to the next file and clears them.
// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
#[inline(never)]
fn dump_counts() {
    // A body of its own keeps it from being removed, or merged with another function.
    black_box(DUMP);
}

fn total(dump: &Path) -> Result<u64> {
    let text = fs::read_to_string(dump).with_context(|| format!("cannot read {dump:?}"))?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.with_context(|| format!("{dump:?} has no total"))?.parse()?)
}
