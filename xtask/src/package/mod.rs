//! `cargo xtask package`: gets the published crates in each way that a user can, and runs them.

mod archives;
mod binaries;
mod consumer;
mod repository;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::Args;

use self::consumer::Consumer;
use self::repository::Repository;
use crate::cargo::{self, Folders};

/// What shows that a `verbs` program works, between two processes.
const PINGPONG: [&str; 5] = ["pingpong", "--loopback", "--iters", "10", "--chk"];

#[derive(Args, Default)]
pub struct Options {
    /// Instead build a static `verbs` in two folders, compare the two, and run it in an empty root
    #[arg(long)]
    binaries: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let Folders { workspace_root, target_directory } = Folders::find()?;
    let work = target_directory.join("package-check");
    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    let repository = Repository::snapshot(&workspace_root, &work.join("rdma-verbs.git"))?;
    if options.binaries {
        return binaries::check(&repository, outside);
    }

    let consumer = Consumer::create(&workspace_root, &outside.join("consumer"), &work)?;
    println!("-- from the packages");
    let packages = archives::unpack(&work, consumer.folder())?;
    consumer.run_on_packages(&packages)?;
    println!("-- from {}", repository.url());
    consumer.run_on_git(&repository.url())?;
    println!("-- installed from {}", repository.url());
    let mut install = quick_cargo("install --debug --locked rdma-verbs-tools", outside, &work);
    cargo::run(install.args(["--git", &repository.url(), "--root"]).arg(outside))?;
    cargo::run(on_shm(&mut Command::new(outside.join("bin/verbs"))).args(PINGPONG))
}

/// Cargo in `folder`. These builds share their dependencies, and make nothing for a debugger.
fn quick_cargo(arguments: &str, folder: &Path, target: &Path) -> Command {
    let mut cargo = cargo::command(arguments);
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", target);
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    cargo
}

/// The result must not depend on the machine's adapters.
fn on_shm(command: &mut Command) -> &mut Command {
    command.env("RDMA_VERBS_DEVICE", "shm0")
}
