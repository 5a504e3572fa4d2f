//! One boot of QEMU.
//!
//! QEMU dies with this process, and every file between the two is unnamed, so nothing is left
//! behind however a run ends.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::console::Console;

/// A boot takes seconds; this leaves room for a busy host.
const BOOT_LIMIT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

const KERNEL_OPTIONS: &[&str] = &[
    "console=ttyS0 loglevel=5",
    // Any oops ends QEMU at once.
    "oops=panic panic=-1",
    // supervise.sh starts the second CPU.
    "maxcpus=1",
    // These checks mistake a busy host for a broken machine.
    "no_timer_check nowatchdog",
    // These only cost time.
    "mitigations=off cryptomgr.notests",
];

/// What to boot.
pub struct Machine<'a> {
    pub image: &'a Path,
    pub initramfs: &'a File,
    /// Mount tags, and the folders that the guest may write to.
    pub shares: &'a [(String, PathBuf)],
    /// Counted from the start of the command.
    pub time_limit: Duration,
}

/// How a boot ended.
pub enum Stop {
    BeforeCommand,
    DuringCommand,
    TimeLimit,
    Exited(u8),
}

/// What a boot left.
pub struct Boot {
    pub stop: Stop,
    pub stdout: Vec<u8>,
    pub console: Console,
}

impl Machine<'_> {
    /// Boots, and passes the command's output on as it comes.
    pub fn boot(&self) -> Result<Boot> {
        let mut console = Spool::new()?;
        let mut ports = [Spool::new()?, Spool::new()?, Spool::new()?];
        let child = self.qemu(&console, &ports).spawn();
        let qemu = Qemu(child.context("cannot start QEMU through setpriv")?);
        let stop = self.watch(qemu, &mut ports)?;

        console.read_new()?;
        let [stdout, ..] = ports;
        Ok(Boot {
            stop,
            stdout: stdout.seen,
            console: Console(String::from_utf8_lossy(&console.seen).into_owned()),
        })
    }

    fn watch(&self, mut qemu: Qemu, [stdout, stderr, report]: &mut [Spool; 3]) -> Result<Stop> {
        let booted = Instant::now();
        let mut started = None;
        loop {
            // An end is looked for first, so that the output read after it is complete.
            let exit = qemu.0.try_wait()?;
            report.read_new()?;
            pass_on(stdout.read_new()?, io::stdout())?;
            pass_on(stderr.read_new()?, io::stderr())?;

            if let Some(rest) = str::from_utf8(&report.seen)?.strip_prefix("started\n") {
                started.get_or_insert_with(Instant::now);
                if let Some(status) = rest.strip_suffix('\n') {
                    return Ok(Stop::Exited(status.parse()?));
                }
            }
            if let Some(status) = exit {
                ensure!(status.success(), "QEMU failed ({status})");
            }
            match started {
                None if exit.is_some() || booted.elapsed() > BOOT_LIMIT => {
                    return Ok(Stop::BeforeCommand);
                }
                Some(_) if exit.is_some() => return Ok(Stop::DuringCommand),
                Some(start) if start.elapsed() > self.time_limit => return Ok(Stop::TimeLimit),
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn qemu(&self, console: &Spool, ports: &[Spool]) -> Command {
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", "qemu-system-x86_64"]);
        qemu.stdin(Stdio::null());
        qemu.args(if has_kvm() {
            ["-accel", "kvm", "-cpu", "host"]
        } else {
            ["-accel", "tcg,thread=multi", "-cpu", "max"]
        });
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        qemu.args(["-nic", "none", "-display", "none", "-smp", "2", "-m", "4G"]);
        qemu.arg("-kernel").arg(self.image);
        qemu.args(["-initrd", &path_of(self.initramfs)]);
        qemu.args(["-append", &KERNEL_OPTIONS.join(" ")]);
        qemu.args(["-serial", &format!("file:{}", path_of(&console.file))]);

        // Without ioeventfd, a write has reached its file when it returns in the guest.
        qemu.args(["-device", "virtio-serial-pci,ioeventfd=off"]);
        for (number, port) in (1..).zip(ports) {
            let file = format!("file,id=port{number},path={}", path_of(&port.file));
            let device = format!("virtserialport,nr={number},chardev=port{number}");
            qemu.args(["-chardev", &file, "-device", &device]);
        }

        qemu.arg("-virtfs");
        qemu.arg(export("host", Path::new("/"), "readonly=on"));
        for (tag, folder) in self.shares {
            qemu.arg("-virtfs").arg(export(tag, folder, "readonly=off"));
        }
        qemu
    }
}

/// `/dev/kvm` can exist on a processor that cannot virtualise.
fn has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = cpu.split_whitespace();
    flags.any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().write(true).open("/dev/kvm").is_ok()
}

/// The `-virtfs` value for `folder`. QEMU reads a doubled comma as a comma.
fn export(tag: &str, folder: &Path, access: &str) -> OsString {
    let options = format!("local,mount_tag={tag},security_model=none,multidevs=remap,{access}");
    let parts = folder.as_os_str().as_bytes().split(|&byte| byte == b',');
    let path = parts.collect::<Vec<_>>().join(&b",,"[..]);
    OsString::from_vec([options.as_bytes(), b",path=", &path].concat())
}

/// The path by which QEMU opens one of this process's unnamed files.
fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

fn pass_on(bytes: &[u8], mut stream: impl Write) -> Result<()> {
    let written = stream.write_all(bytes).and_then(|()| stream.flush());
    written.context("cannot pass on the command's output")
}

/// A file that QEMU appends to. Unlike a pipe it is never full, so no output waits inside QEMU.
struct Spool {
    file: File,
    seen: Vec<u8>,
}

impl Spool {
    fn new() -> Result<Self> {
        let file = tempfile::tempfile()?;
        let seen = Vec::new();
        Ok(Self { file, seen })
    }

    fn read_new(&mut self) -> Result<&[u8]> {
        let old = self.seen.len();
        self.file.read_to_end(&mut self.seen)?;
        Ok(&self.seen[old..])
    }
}

/// Stops QEMU when dropped.
struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
