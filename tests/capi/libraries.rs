//! Runs programs on our libraries, and proves that those were the ones that they loaded.

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, alarm};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{Ended, Running, system};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};
use tempfile::TempDir;

pub const NAMES: [&str; 2] = ["libibverbs.so.1", "librdmacm.so.1"];

const NOBODY: u32 = 65534;

/// Where `cargo xtask capi` puts them.
pub fn folder() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(3).context("no target folder")?.join("capi/lib"))
}

pub fn are_built() -> bool {
    folder().is_ok_and(|folder| NAMES.iter().all(|name| folder.join(name).exists()))
}

/// A folder with the libraries, where programs may write.
pub struct Stage<'a> {
    folder: TempDir,
    pub device: &'a Device,
    /// `shm0` has to work for an ordinary user, who may not be able to reach the target folder.
    as_nobody: bool,
    minutes: u32,
}

impl<'a> Stage<'a> {
    pub fn new(device: &'a Device) -> Result<Self> {
        let as_nobody = device.provider() == Some(Provider::Shm) && Uid::effective().is_root();
        let stage = Self { folder: TempDir::new()?, device, as_nobody, minutes: 1 };
        fs::set_permissions(stage.path(), fs::Permissions::from_mode(0o1777))?;
        for name in NAMES {
            let (built, staged) = (folder()?.join(name), stage.path().join(name));
            let placed = if as_nobody {
                fs::copy(&built, staged).map(drop)
            } else {
                symlink(&built, staged)
            };
            placed.with_context(|| format!("cannot use {built:?}; run `cargo xtask capi`"))?;
        }
        Ok(stage)
    }

    /// For programs that take long under emulation. It lifts the case's own limit too.
    pub fn slow(device: &'a Device) -> Result<Self> {
        const MINUTES: u32 = 6;
        alarm::set(MINUTES * 60);
        Ok(Self { minutes: MINUTES, ..Self::new(device)? })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// From a space-separated command line. The loader logs what it starts to `loaded.PID`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = system(line);
        command.current_dir(self.path()).env("LD_LIBRARY_PATH", self.path());
        command.env("LD_DEBUG", "files").env("LD_DEBUG_OUTPUT", self.path().join("loaded"));
        command.env("RDMA_VERBS_DEVICE", self.device.name()).env("RDMA_VERBS_LOG", "1");
        if self.as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn start(&self, line: &str) -> Result<Running> {
        Running::start(self.command(line))
    }

    pub fn run(&self, line: &str) -> Result<Ended> {
        self.finish(self.start(line)?)
    }

    /// Waits for a program, which must succeed.
    pub fn finish(&self, mut program: Running) -> Result<Ended> {
        // Each wait lasts a minute.
        let early = (1..self.minutes).find_map(|_| program.wait().ok());
        let ended = early.map_or_else(|| program.wait(), Ok)?;
        ensure!(ended.status.success(), "{}\n{}{}", ended.status, ended.stdout, ended.stderr);
        self.check_loaded(program.pid().as_raw().cast_unsigned())?;
        Ok(ended)
    }

    pub fn check_loaded(&self, pid: u32) -> Result<()> {
        let log = fs::read_to_string(self.path().join(format!("loaded.{pid}")))?;
        let started =
            log.lines().filter_map(|line| Some(Path::new(line.split_once("calling init: ")?.1)));
        let ours: Vec<_> =
            started.filter(|path| NAMES.iter().any(|name| path.ends_with(name))).collect();
        let is_staged = |path: &&Path| path.starts_with(self.path());
        ensure!(!ours.is_empty() && ours.iter().all(is_staged), "the program loaded {ours:?}");
        Ok(())
    }
}
