//! A user's project, outside the checkout. Its program is the README's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{PINGPONG, on_shm, quick_cargo};
use crate::cargo;

pub struct Consumer {
    folder: PathBuf,
    target: PathBuf,
}

impl Consumer {
    pub fn create(checkout: &Path, folder: &Path, target: &Path) -> Result<Self> {
        let readme = fs::read_to_string(checkout.join("README.md"))?;
        let block = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
        let (program, _) = block.context("README.md has no Rust program")?;
        fs::create_dir_all(folder.join("src"))?;
        fs::write(folder.join("src/main.rs"), program)?;
        // So that no new release of a dependency changes the result.
        fs::copy(checkout.join("Cargo.lock"), folder.join("Cargo.lock"))?;
        Ok(Self { folder: folder.into(), target: target.into() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Runs it and `verbs` on these packages, which lie in its folder and stand in for crates.io's.
    pub fn run_on_packages(&self, packages: &[&str]) -> Result<()> {
        let version = env!("CARGO_PKG_VERSION");
        let patches = packages.iter().map(|name| format!("{name} = {{ path = \"{name}\" }}\n"));
        self.depend_on(&format!(
            "{{ version = \"{version}\", features = [\"serde\", \"tokio\"] }}\n\
             [workspace]\nmembers = [\"rdma-verbs-tools\"]\n\
             [patch.crates-io]\n{}",
            patches.filter(|patch| !patch.starts_with("rdma-verbs-tools ")).collect::<String>()
        ))?;
        // One command, as a second would choose other features and compile the library again.
        let build = "build --package consumer --package rdma-verbs-tools";
        cargo::run(&mut quick_cargo(build, &self.folder, &self.target))?;
        self.run_built("consumer", &[])?;
        self.run_built("verbs", &PINGPONG)
    }

    /// Runs it on the crates in a repository. No other build leaves out the default features.
    pub fn run_on_git(&self, url: &str) -> Result<()> {
        self.depend_on(&format!("{{ git = \"{url}\", default-features = false }}\n[workspace]"))?;
        cargo::run(&mut quick_cargo("build", &self.folder, &self.target))?;
        self.run_built("consumer", &[])
    }

    /// `rest` is the manifest from the dependency's source on.
    fn depend_on(&self, rest: &str) -> Result<()> {
        let start = "[package]\nname = \"consumer\"\nedition = \"2024\"\n[dependencies]";
        Ok(fs::write(self.folder.join("Cargo.toml"), format!("{start}\nrdma-verbs = {rest}\n"))?)
    }

    fn run_built(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut program = Command::new(self.target.join("debug").join(program));
        cargo::run(on_shm(&mut program).args(arguments))
    }
}
