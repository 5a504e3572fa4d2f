//! Runs cargo on the workspace.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// `cargo` at the workspace's root, with the space-separated `arguments`.
pub fn command(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    cargo.args(arguments.split(' ')).stdin(Stdio::null());
    cargo
}

/// Runs `cargo`, which must succeed.
pub fn run(cargo: &mut Command) -> Result<()> {
    run_and_record(cargo, &mut Vec::new())
}

/// Like [`run`], and adds the standard output to `record` as it shows it.
pub fn run_and_record(cargo: &mut Command, record: &mut Vec<u8>) -> Result<()> {
    for_each_line(cargo, |line| {
        record.extend(line);
        Ok(io::stdout().write_all(line)?)
    })
}

/// Where cargo keeps things.
#[derive(Deserialize)]
pub struct Folders {
    pub workspace_root: PathBuf,
    pub target_directory: PathBuf,
}

impl Folders {
    pub fn find() -> Result<Self> {
        let output = command("metadata --no-deps --format-version 1").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).context("cannot read cargo's metadata")
    }
}

/// Builds targets of the device suite, optimised. It always names the same packages, as others would
/// choose other features and compile the library again.
pub fn device_suite(targets: &str) -> Command {
    let mut build = command(&format!("build --release {targets}"));
    for package in ["tests", "tools", "examples", "c"] {
        build.args(["--package", &format!("rdma-verbs-{package}")]);
    }
    build
}

/// A test or bench program that cargo built.
pub struct Harness {
    pub executable: PathBuf,
    /// Its package's folder, where cargo would start it.
    pub folder: PathBuf,
}

/// Runs a `cargo test` or `cargo bench` command as far as the build, and lists its programs.
pub fn build_harnesses(cargo: &mut Command) -> Result<Vec<Harness>> {
    list_harnesses(cargo.arg("--no-run"))
}

/// Runs a command that only builds, and lists the test programs among what it built.
pub fn list_harnesses(cargo: &mut Command) -> Result<Vec<Harness>> {
    #[derive(Deserialize)]
    struct Artifact {
        executable: PathBuf,
        manifest_path: PathBuf,
        profile: Profile,
    }
    #[derive(Deserialize)]
    struct Profile {
        test: bool,
    }

    let mut harnesses = Vec::new();
    cargo.arg("--message-format=json-render-diagnostics");
    for_each_line(cargo, |line| {
        if let Ok(artifact) = serde_json::from_slice::<Artifact>(line)
            && artifact.profile.test
        {
            harnesses.push(Harness {
                executable: artifact.executable,
                folder: artifact.manifest_path.with_file_name(""),
            });
        }
        Ok(())
    })?;
    harnesses.sort_by(|a, b| a.executable.cmp(&b.executable));
    Ok(harnesses)
}

fn for_each_line(cargo: &mut Command, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let child = cargo.stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {:?}", cargo.get_program()))?;
    let mut stdout = BufReader::new(child.stdout.take().context("cargo has no output")?);
    let mut line = Vec::new();
    while stdout.read_until(b'\n', &mut line)? > 0 {
        take(&line)?;
        line.clear();
    }
    let status = child.wait()?;
    let words = iter::once(cargo.get_program()).chain(cargo.get_args());
    let words: Vec<_> = words.map(OsStr::to_string_lossy).collect();
    ensure!(status.success(), "`{}` failed ({status})", words.join(" "));
    Ok(())
}
