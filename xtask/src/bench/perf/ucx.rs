//! `ucx_perftest` on shared memory or TCP, in each of the ways that may be its fastest.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xshell::{Shell, cmd};

use super::work::{Test, Work};
use crate::{apt, conda};

const TRANSPORTS: &str = "posix,sysv,cma";
const TIME_LIMIT_SECONDS: &str = "60";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Release {
    CondaForge,
    Debian,
}

impl Release {
    pub const ALL: [Self; 2] = [Self::CondaForge, Self::Debian];

    fn version(self) -> &'static str {
        match self {
            Self::CondaForge => "1.22",
            Self::Debian => "1.13",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Contender {
    release: Release,
    /// The name of the test, and any flags.
    test: &'static str,
    /// Variables of the environment, as `NAME=VALUE` with spaces between.
    tuning: Option<&'static str>,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UCX {} {}", self.release.version(), self.test)?;
        self.tuning.map_or(Ok(()), |tuning| write!(f, " {tuning}"))
    }
}

/// The tests of UCP that do the work.
fn tests(work: Work) -> &'static [&'static str] {
    match work.test {
        Test::SendLatency => &["tag_lat", "ucp_am_lat"],
        Test::Send => &["tag_bw", "ucp_am_bw"],
        Test::Write => &["ucp_put_bw"],
        Test::Read => &["ucp_get -O 32"],
    }
}

/// Each test, on TCP over loopback.
pub fn on_tcp(work: Work) -> impl Iterator<Item = Contender> {
    let tuning = Some("UCX_TLS=tcp UCX_NET_DEVICES=lo");
    tests(work).iter().map(move |test| Contender { release: Release::CondaForge, test, tuning })
}

/// Each test, with its defaults and with the setting that may beat them.
pub fn contenders(work: Work, release: Release) -> impl Iterator<Item = Contender> {
    let tests = tests(work);
    let tuning = match work.test {
        // Two pipelined copies instead of a system call.
        Test::SendLatency | Test::Send if work.is_large() => Some("UCX_RNDV_THRESH=inf"),
        Test::Send if work.is_tiny() => Some("UCX_MM_FIFO_SIZE=1024"),
        // A copy into mapped memory, where 1.22 would choose a system call.
        Test::Write | Test::Read if release == Release::CondaForge && work.size >= 4096 => {
            Some("UCX_TLS=posix,sysv")
        }
        _ => None,
    };
    let tunings = [None].into_iter().chain(tuning.map(Some));
    tunings
        .flat_map(move |tuning| tests.iter().map(move |test| Contender { release, test, tuning }))
}

/// A send on UCT, the layer beneath UCP, which has no receives to post and match.
pub fn bare(work: Work, release: Release) -> Contender {
    let test = match work.is_latency() {
        true => "am_lat -x posix -d memory",
        false => "am_bw -x posix -d memory",
    };
    Contender { release, test, tuning: None }
}

pub struct Ucx {
    conda_prefix: PathBuf,
}

impl Ucx {
    /// Installs whichever release is missing.
    pub fn install() -> Result<Self> {
        apt::install(&["ucx-utils"])?;
        let (sh, version) = (Shell::new()?, Release::CondaForge.version());
        let ucx = Self { conda_prefix: conda::install("ucx", version, "bin/ucx_perftest")? };
        for release in Release::ALL {
            let (info, version) = (ucx.program(release, "ucx_info"), release.version());
            let found = cmd!(sh, "{info} -v").read()?;
            ensure!(found.contains(&format!(" {version}.")), "{info:?} is not {version}: {found}");
        }
        Ok(ucx)
    }

    /// The mean nanoseconds of a message. A latency is one way.
    pub fn time(
        &self,
        contender: Contender,
        size: usize,
        count: u64,
        [near, far]: &[String; 2],
    ) -> Result<f64> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let settings = format!("-t {} -s {size} -n {count} -w {} -f -v", contender.test, count / 4);
        let end = |core: &str| {
            let mut command = Command::new("timeout");
            command.arg(TIME_LIMIT_SECONDS).arg(self.program(contender.release, "ucx_perftest"));
            command.args(["-p", &port.to_string(), "-c", core]).env("UCX_TLS", TRANSPORTS);
            command.args(settings.split(' '));
            // Both only shorten the start: no drivers of adapters, and no patching of libc's code.
            command.env("UCX_MODULES", "cma");
            if contender.release == Release::CondaForge {
                command.env("UCX_MEM_MMAP_HOOK_MODE", "reloc");
            }
            let tuning = contender.tuning.unwrap_or_default().split(' ');
            command.envs(tuning.filter_map(|variable| variable.split_once('=')));
            command
        };
        let mut server = Server::start(end(far), port)?;
        let output = end(near).arg("127.0.0.1").output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "its client ended with {}:\n{text}", output.status);
        server.finish()?;
        nanos_per_message(&text).with_context(|| format!("it printed no result:\n{text}"))
    }

    fn program(&self, release: Release, name: &str) -> PathBuf {
        match release {
            Release::CondaForge => self.conda_prefix.join("bin").join(name),
            Release::Debian => PathBuf::from("/usr/bin").join(name),
        }
    }
}

/// Ended when dropped.
struct Server {
    child: Child,
    output: io::PipeReader,
}

impl Server {
    /// Waits until it listens. A trial connection would be taken for its client.
    fn start(mut command: Command, port: u16) -> Result<Self> {
        let (output, writer) = io::pipe()?;
        let child =
            command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);
        let mut server = Self { child, output };
        let listening = format!(":{port:04X} 00000000:0000 0A");
        while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
            if server.child.try_wait()?.is_some() {
                server.finish()?;
                bail!("its server ended without listening");
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(server)
    }

    fn finish(&mut self) -> Result<()> {
        let mut text = String::new();
        self.output.read_to_string(&mut text)?;
        let status = self.child.wait()?;
        ensure!(status.success(), "its server ended with {status}:\n{text}");
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            // `timeout` passes this signal on.
            let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

/// The rate has more digits than the time, and counts both messages of a round trip.
fn nanos_per_message(output: &str) -> Option<f64> {
    let mut lines = output.lines().skip_while(|line| !line.starts_with("iterations,"));
    let column = lines.next()?.split(',').position(|title| title == "overall_mr")?;
    let rate: f64 = lines.find_map(|line| line.split(',').nth(column)?.parse().ok())?;
    (rate > 0.0).then(|| 1e9 / rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overall_rate_gives_the_time() {
        let titles = "a warning\niterations,overall_lat,avg_mr,overall_mr\n";
        assert_eq!(nanos_per_message(&format!("{titles}9,0.200,1,5000000\n")), Some(200.0));
        assert_eq!(nanos_per_message(titles), None);
    }
}
