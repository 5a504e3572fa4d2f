//! The cost of posting and polling on rxe and siw, beside libibverbs. `docs/performance.md` has the method.

mod case;
mod count;
mod path;
mod peer;
mod queues;
mod raw;
mod ring;
mod safe;
mod side;
mod time;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::case::{Contender, Field};
use crate::path::{PATHS, shape};
use crate::queues::{Datagram, Plain, Queues, Shared};
use crate::safe::{Kept, Pooled, Safe};

fn main() -> Result<()> {
    let folder = env::var_os("RDMA_VERBS_BENCH_DIR").map(PathBuf::from);
    let folder =
        folder.context("this needs rxe, siw and a peer; run `cargo xtask bench fast-path`")?;
    match env::args().nth(1).as_deref() {
        Some("count") => count::supervise(&folder),
        Some(count::UNDER_CALLGRIND) => count::run(contenders(&folder), &folder),
        _ => time::run(contenders(&folder), &folder),
    }
}

/// For each path, our levels and each build of `peer.c` in the folder's `peers` that it supports.
///
/// A path is opened when its turn comes, and stays open. siw's start threads, after which the C
/// library's `write` costs the peer more, so those come last.
fn contenders(folder: &Path) -> impl Iterator<Item = Result<Field>> {
    let on_path = move |path: &'static path::Path| {
        let mut contenders = match path.shape {
            // The run on our own C library repeats only the peers.
            _ if env::var_os("RDMA_VERBS_BENCH_PEERS_ONLY").is_some() => Vec::new(),
            shape::PLAIN => levels::<{ shape::PLAIN }, Plain>(path)?,
            shape::SHARED => levels::<{ shape::SHARED }, Shared>(path)?,
            _ => levels::<{ shape::DATAGRAM }, Datagram>(path)?,
        };
        for entry in folder.join("peers").read_dir()? {
            let library = entry?.path();
            let name = library.file_stem().unwrap_or_default().to_string_lossy();
            // rdma-core has none of the extended calls for siw, and `system` makes none.
            if !(path.is_siw()? || path.is_system) || name == "ibv_post_send+ibv_poll_cq" {
                contenders.push(Contender::new(path, &name, || peer::Peer::open(&library, path))?);
            }
        }
        Ok((path, contenders.leak()))
    };
    let wanted = env::var("RDMA_VERBS_BENCH_PATHS").unwrap_or_default();
    let is_wanted = move |path: &&path::Path| {
        wanted.is_empty() || wanted.split(',').any(|name| name == path.name)
    };
    PATHS.iter().filter(is_wanted).map(on_path)
}

fn levels<const SHAPE: u8, Q: Queues + 'static>(path: &path::Path) -> Result<Vec<Contender>> {
    Ok(vec![
        Contender::new(path, "raw", || raw::Raw::<SHAPE>::open(path))?,
        Contender::new(path, "safe", || Safe::<Q, Kept>::open(path))?,
        Contender::new(path, "safe_pooled", || Safe::<Q, Pooled>::open(path))?,
    ])
}
