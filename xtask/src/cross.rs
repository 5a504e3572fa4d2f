//! `cargo xtask cross`: runs the suites for aarch64 under qemu-user, or checks the code for musl.

use std::ffi::OsString;
use std::process::Command;
use std::{env, iter};

use anyhow::Result;
use clap::Subcommand;

use crate::cargo::{self, Folders};
use crate::{apt, conda};

/// The oldest Rust that the crates support.
const RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

const EMULATOR: &str = "qemu-aarch64";

/// The cases that qemu-user cannot run, by parts of their names.
const LEFT_OUT: [(&str, &str); 5] = [
    ("it has no seccomp", "/bounced no_system_call only_unix_sockets membarrier_refused"),
    (
        "it wipes no page on a fork",
        "/fork/ forked_child killed_peer_is_a_disconnect thousand_connections test_port_goes_down",
    ),
    (
        "its own mappings spoil the count",
        "/drop_all share_mappings connections_for_ever without_a_trace vanishing_senders",
    ),
    ("it ignores the advice that tests memory", "unusable_memory"),
    ("it opens the program by a path that the case may hide", "killed_process_leaves_no_file"),
];

#[derive(Subcommand)]
pub enum Target {
    /// Check the ABI, and run the conformance and shm suites on shm0, under qemu-user
    Aarch64 {
        /// Arguments for every test program, such as a name filter
        #[arg(last = true)]
        test_arguments: Vec<OsString>,
    },
    /// Check that the published crates compile for musl
    Musl,
}

pub fn run(target: &Target) -> Result<()> {
    match target {
        Target::Aarch64 { test_arguments } => test_aarch64(test_arguments),
        Target::Musl => {
            let check = "check --all-features --package rdma-verbs --package rdma-verbs-tools";
            cargo::run(&mut cargo_for("x86_64-unknown-linux-musl", check)?)
        }
    }
}

fn test_aarch64(arguments: &[OsString]) -> Result<()> {
    apt::install(&[
        "gcc-aarch64-linux-gnu",
        "libc6-dev-arm64-cross",
        "libibverbs-dev",
        "qemu-user",
    ])?;
    let test = "test --no-fail-fast --package rdma-verbs-sys --package rdma-verbs-tests \
                --test headers --test conformance --test shm";
    let mut test = cargo_for("aarch64-unknown-linux-gnu", test)?;
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR)
        .env("CC", "aarch64-linux-gnu-gcc")
        .env("RDMA_VERBS_TEST_EMULATOR", EMULATOR)
        .env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu");
    test.args(["--", "--skip", "roce/"]);
    for (reason, cases) in LEFT_OUT {
        eprintln!("xtask: leaving out for {EMULATOR}, as {reason}: {cases}");
        test.args(cases.split(' ').flat_map(|case| ["--skip", case]));
    }
    cargo::run(test.args(arguments))
}

/// Cargo for `target`. It compiles the standard library, as conda-forge has that for few targets.
fn cargo_for(target: &str, arguments: &str) -> Result<Command> {
    let rust = conda::install_together(&["rust", "rust-src"], RUST, "lib/rustlib/src")?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(iter::once(rust.join("bin")).chain(env::split_paths(&path)))?;
    let Folders { workspace_root, target_directory } = Folders::find()?;
    let mut cargo = Command::new(rust.join("bin/cargo"));
    cargo.current_dir(workspace_root).env("PATH", path).env("RUSTC_BOOTSTRAP", "1");
    // It leads to the running toolchain, whose libraries have the same names.
    cargo.env_remove("LD_LIBRARY_PATH");
    cargo.args(arguments.split(' ')).args(["-Zbuild-std", "--target", target]);
    cargo.env("CARGO_TARGET_DIR", target_directory.join("cross"));
    // Emulation is slow, and a release build takes many minutes.
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo.args(["--config", "profile.dev.package.rdma-verbs-tests.opt-level=0"]);
    Ok(cargo)
}
