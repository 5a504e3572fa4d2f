//! `cargo xtask bench`: each suite prints tables and writes them to `target/bench`.

mod c_library;
mod control;
mod control_scale;
mod fast_path;
mod median;
mod perf;
mod pingpong;
mod report;
mod roce;
mod shm;
mod sweep;
mod wake;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::cargo::{self, Folders};

#[derive(Subcommand)]
pub enum Suite {
    /// Posting, polling and the pingpong on rxe in a guest, beside libibverbs
    FastPath(fast_path::Options),
    /// The shm0 device, natively beside UCX, and in a guest beside rxe
    Shm(perf::Options),
    /// The roce device, natively beside UCX on TCP and bare UDP, and in a guest beside rxe
    Roce(perf::Options),
    /// The tokio interface beside a hand-written epoll loop
    Async(wake::Options),
    /// Listing, opening, registering and connecting on rxe and siw in a guest, beside rdma-core
    Control(control::Options),
    /// What each queue pair and each registration costs among few and among many
    Scale(control_scale::Options),
    /// Every provider through every interface, over sizes, queue pairs and threads
    Sweep(sweep::Options),
}

pub fn run(suite: &Suite) -> Result<ExitCode> {
    let targets_met = match suite {
        Suite::FastPath(options) => fast_path::run(options, &Folders::find()?)?,
        Suite::Async(options) => wake::run(options, &Folders::find()?)?,
        Suite::Control(options) => control::run(options, &Folders::find()?)?,
        Suite::Scale(options) => control_scale::run(options, &Folders::find()?)?,
        Suite::Roce(options) => roce::run(options, &Folders::find()?)?,
        Suite::Shm(options) => shm::run(options, &Folders::find()?)?,
        Suite::Sweep(options) => sweep::run(options, &Folders::find()?)?,
    };
    Ok(if targets_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Builds a program of `benches/`.
fn build(name: &str) -> Result<PathBuf> {
    let arguments = format!("bench --package rdma-verbs-benches --bench {name}");
    let bench = cargo::build_harnesses(&mut cargo::command(&arguments))?.pop();
    Ok(bench.context("cargo built no bench")?.executable)
}

impl Folders {
    fn results(&self) -> PathBuf {
        self.target_directory.join("bench")
    }
}
