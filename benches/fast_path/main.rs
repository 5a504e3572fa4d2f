//! The cost of posting and polling on rxe, beside libibverbs. `docs/performance.md` has the method.

mod case;
mod count;
mod peer;
mod raw;
mod ring;
mod safe;
mod side;
mod time;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::case::Contender;
use crate::safe::{Kept, Pooled, Safe};

fn main() -> Result<()> {
    let folder = env::var_os("RDMA_VERBS_BENCH_DIR").map(PathBuf::from);
    let folder = folder.context("this needs rxe and a peer; run `cargo xtask bench fast-path`")?;
    match env::args().nth(1).as_deref() {
        Some("count") => count::supervise(&folder),
        Some(count::UNDER_CALLGRIND) => count::run(&mut contenders(&folder)?, &folder),
        _ => {
            time::run(&mut contenders(&folder)?, &folder);
            Ok(())
        }
    }
}

/// Our levels, and each build of `peer.c` in the folder's `peers`.
fn contenders(folder: &Path) -> Result<Vec<Contender>> {
    let mut contenders = vec![
        Contender::new("raw", raw::Raw::open)?,
        Contender::new("safe", Safe::<Kept>::open)?,
        Contender::new("safe_pooled", Safe::<Pooled>::open)?,
    ];
    for entry in folder.join("peers").read_dir()? {
        let library = entry?.path();
        let name = library.file_stem().unwrap_or_default().to_string_lossy();
        contenders.push(Contender::new(&name, || peer::Peer::open(&library))?);
    }
    Ok(contenders)
}
