//! Builds a static `verbs` in two folders, compares the two, and runs it in an empty root.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::PINGPONG;
use super::repository::Repository;
use crate::{apt, cargo};

/// The namespace has a loopback interface alone, so a name lookup asks nobody.
const ENTER_ROOT: &str = r#"PATH=$PATH:/usr/sbin; ip link set lo up && exec chroot "$@""#;

pub fn check(repository: &Repository, outside: &Path) -> Result<()> {
    apt::install(&["iproute2"])?;
    let sh = Shell::new()?;
    let host = cmd!(sh, "rustc --print host-tuple").read()?;
    let root = sh.create_dir(outside.join("root"))?;
    let build = |folder: &str| -> Result<_> {
        let folder = outside.join(folder);
        repository.check_out(&folder)?;
        // With a target named, the flag spares the macros, which cannot be static.
        let mut build = cargo::command("build --release --locked --package rdma-verbs-tools");
        build.args(["--target", &host, "--target-dir", "target"]).current_dir(&folder);
        cargo::run(build.env("RUSTFLAGS", "-C target-feature=+crt-static"))?;
        Ok(folder.join(format!("target/{host}/release/verbs")))
    };
    let (first, second) = (build("first")?, build("the/second/one")?);
    let bytes = fs::read(&first)?;
    ensure!(bytes == fs::read(second)?, "the builds in two folders differ");
    println!("-- two folders give the same {} bytes", bytes.len());
    sh.copy_file(first, &root)?;
    run_in(&sh, &root)
}

fn run_in(sh: &Shell, root: &Path) -> Result<()> {
    let verbs = |arguments: &[&str]| {
        println!("-- in an empty root: verbs {}", arguments.join(" "));
        let enter = cmd!(sh, "unshare --map-root-user --net sh -c {ENTER_ROOT} sh {root} /verbs");
        enter.args(arguments).quiet()
    };
    let perf = ["perf", "write", "bw", "--loopback", "--iters", "100", "--verify"];
    for arguments in [&["devinfo"][..], &["doctor"], &PINGPONG, &perf] {
        verbs(arguments).run()?;
    }
    let lookup = verbs(&["pingpong", "server.invalid"]).ignore_status().output()?;
    let complaint = String::from_utf8_lossy(&lookup.stderr);
    print!("{complaint}");
    let is_clear = lookup.status.code() == Some(1) && complaint.contains("cannot resolve");
    ensure!(is_clear, "a failed name lookup does not explain itself ({})", lookup.status);
    Ok(())
}
