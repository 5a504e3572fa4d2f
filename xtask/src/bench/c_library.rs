//! The builds of `peer.c` once more, now on our own `libibverbs.so.1`.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{ffi::OsString, fs};

use anyhow::{Context, Result};

use super::fast_path::{Costs, read_json};
use super::report::{Report, Row};
use crate::capi;
use crate::guest::Script;

/// How many times fewer instructions than on rdma-core a cycle on rxe should take.
const CYCLE_TARGET: f64 = 1.5;

/// Our rows, and the build of the peer that each of them runs.
const BUILDS: [(&str, &str); 2] =
    [("c", "ibv_post_send+ibv_poll_cq"), ("c_extended", "ibv_wr_send+ibv_start_poll")];

pub struct CLibrary(PathBuf);

impl CLibrary {
    /// Builds the libraries, and adds the count to `script`. `work` holds the peers.
    pub fn add_to(script: &mut Script, bench: &Path, work: &Path) -> Result<Self> {
        let folder = work.join("c-library");
        fs::create_dir_all(folder.join("peers"))?;
        for (_, build) in BUILDS {
            let peer = format!("peers/{build}.so");
            symlink(work.join(&peer), folder.join(&peer))?;
        }
        let setting =
            |name: &str, value: &Path| OsString::from_iter([name.as_ref(), value.as_os_str()]);
        let words = [
            setting("LD_LIBRARY_PATH=", &capi::build()?),
            setting("RDMA_VERBS_BENCH_DIR=", &folder),
            "RDMA_VERBS_BENCH_PEERS_ONLY=1".into(),
            bench.into(),
            "count".into(),
        ];
        script.line("env", words.iter().map(OsString::as_os_str));
        Ok(Self(folder))
    }

    /// Sets each build against the cheapest on rdma-core, case by case.
    pub fn report(&self, on_rdma_core: &[Costs]) -> Result<Report> {
        let mut rows = Vec::new();
        for (ours, theirs) in
            read_json::<Vec<Costs>>(&self.0.join("counts.json"))?.iter().zip(on_rdma_core)
        {
            let Costs { path, case, sides } = ours;
            // No provider of ours is beneath that path.
            if path == "system" {
                continue;
            }
            let (peer_name, peer) =
                theirs.cheapest_peer().with_context(|| format!("{case} lacks a peer"))?;
            for (level, build) in BUILDS {
                let Some(cost) = sides.get(build) else { continue };
                let name = format!("{path}/{level}/{case}");
                let target = (name == "rxe/c/cycle").then_some(CYCLE_TARGET);
                rows.push(
                    Row::cost(name, *cost, (peer_name, peer), "instructions").with_target(target),
                );
            }
        }
        Ok(Report(rows))
    }
}
