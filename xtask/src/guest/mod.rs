//! Runs a command on real rxe and siw, in a QEMU guest that sees the host's files.

mod console;
mod initramfs;
mod kernel;
mod machine;
mod script;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};

pub use self::kernel::Kernel;
use self::machine::{Boot, Machine, Stop};
pub use self::script::Script;
use crate::apt;

/// What preparing and booting a guest takes.
const PACKAGES: &[&str] = &[
    "busybox-static",
    "gcc",
    "iproute2",
    "kmod",
    "libelf1",
    "make",
    "qemu-system-x86",
    "xz-utils",
];

/// How long a command may run unless told otherwise.
pub const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(600);

const BOOT_ATTEMPTS: usize = 4;

/// A guest's settings. Each [`run`](Self::run) is a fresh boot.
pub struct Guest {
    kernel: Kernel,
    time_limit: Duration,
    shares: Vec<PathBuf>,
    variables: Vec<OsString>,
}

/// What came of a command.
pub struct Outcome {
    /// How it ended.
    pub end: End,
    /// Its standard output, which has also been shown.
    pub stdout: Vec<u8>,
}

/// How a command ended.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    /// With this status, which for a signal is 128 plus its number.
    Exited(u8),
    /// At this time limit.
    TimedOut(Duration),
    /// With an oops, a BUG or a panic of the kernel, or with the machine stopping.
    Crashed,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "the command exited with status {status}"),
            Self::TimedOut(limit) => write!(f, "the command reached its time limit of {limit:?}"),
            Self::Crashed => write!(f, "the guest's kernel failed or stopped"),
        }
    }
}

/// Installs the packages that a guest needs.
pub fn install() -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the guest runs the host's programs, so the host must be x86-64 Linux"
    );
    apt::install(PACKAGES)
}

impl Guest {
    /// A guest with the host's `PATH` and `HOME`, that keeps none of its writes.
    pub fn new(kernel: Kernel) -> Self {
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        path.push(":/usr/sbin:/sbin");
        let guest = Self {
            kernel,
            time_limit: DEFAULT_TIME_LIMIT,
            shares: Vec::new(),
            variables: Vec::new(),
        };
        let home = env::home_dir().unwrap_or_else(|| "/root".into());
        guest.env("PATH", path).env("HOME", home)
    }

    /// Limits the command's time. The boot does not count.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Lets writes under `folder` reach the host. The folder is created if need be.
    pub fn share(mut self, folder: impl Into<PathBuf>) -> Self {
        self.shares.push(folder.into());
        self
    }

    /// Sets an environment variable for the command.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut variable = OsString::from(format!("{name}="));
        variable.push(value);
        self.variables.push(variable);
        self
    }

    /// Runs `argv` in the current folder, showing its output as it comes.
    ///
    /// An error means that no guest could run it. If the emulator's own known fault strikes, the
    /// command starts over in a new boot, and the outcome is the last boot's.
    pub fn run(&self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Outcome> {
        let shares = self.tagged_shares()?;
        let mut mounts = Script::default();
        for (tag, folder) in &shares {
            mounts.line("share", [tag.as_ref(), folder.as_os_str()]);
        }
        let mut command = Script::default();
        command.code("set -e");
        command.line("cd", [env::current_dir()?]);
        command.line("export", &self.variables);
        command.line("exec", argv);

        install()?;
        let kernel = self.kernel.prepare()?;
        let boot = boot_reliably(&Machine {
            image: &kernel.image(),
            initramfs: &initramfs::pack(&kernel, &mounts, &command)?,
            shares: &shares,
            time_limit: self.time_limit,
        })?;
        self.conclude(boot)
    }

    fn tagged_shares(&self) -> Result<Vec<(String, PathBuf)>> {
        let tagged = self.shares.iter().enumerate().map(|(index, folder)| {
            let real = fs::create_dir_all(folder).and_then(|()| fs::canonicalize(folder));
            let real = real.with_context(|| format!("cannot share the folder {folder:?}"))?;
            ensure!(real.parent().is_some(), "cannot share the root folder");
            Ok((format!("share{index}"), real))
        });
        tagged.collect()
    }

    fn conclude(&self, boot: Boot) -> Result<Outcome> {
        let log = self.kernel.cache()?.join("console.log");
        fs::write(&log, &boot.console.0)?;
        let evidence = format!("from {}:\n{}", log.display(), boot.console.excerpt());
        let end = match boot.stop {
            Stop::BeforeCommand => bail!("the guest does not boot; {evidence}"),
            Stop::DuringCommand => End::Crashed,
            _ if boot.console.has_fault() => End::Crashed,
            Stop::TimeLimit => End::TimedOut(self.time_limit),
            Stop::Exited(status) => End::Exited(status),
        };
        if !matches!(end, End::Exited(_)) {
            eprintln!("xtask: {end}; {evidence}");
        }
        let stdout = boot.stdout;
        Ok(Outcome { end, stdout })
    }
}

/// Boots again after the failures that say nothing about the command.
fn boot_reliably(machine: &Machine<'_>) -> Result<Boot> {
    for _ in 1..BOOT_ATTEMPTS {
        let boot = machine.boot()?;
        if boot.console.has_stale_breakpoint() {
            eprintln!("xtask: the emulator ran stale code (int3 oops); starting over");
        } else if matches!(boot.stop, Stop::BeforeCommand) {
            eprintln!("xtask: the boot failed; starting over");
        } else {
            return Ok(boot);
        }
    }
    machine.boot()
}
