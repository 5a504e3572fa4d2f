//! Starting programs, and judging how they ended.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rdma_verbs::{Device, Provider};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, fs, thread};
use tempfile::NamedTempFile;

/// A program of this workspace, by its path in the profile's target folder.
pub fn built(path: &str) -> Result<Command> {
    let test = env::current_exe()?;
    let program = test.ancestors().nth(2).context("no target folder")?.join(path);
    ensure!(program.exists(), "{program:?} is missing; build with `--workspace --bins --examples`");
    Ok(Command::new(program))
}

/// `verbs` with the space-separated `arguments`.
pub fn verbs(arguments: &str) -> Result<Command> {
    let mut command = built("verbs")?;
    command.args(arguments.split_whitespace());
    Ok(command)
}

/// A program of this machine, from a space-separated command line.
pub fn system(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("a program"));
    command.args(words);
    command
}

/// Runs a program to its end.
pub fn run(command: Command) -> Result<Ended> {
    Running::start(command)?.wait()
}

/// Polls `probe` until it gives a value, for at most a minute.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Whether the port is listened on, in the network namespace of a process.
pub fn listens_for_tcp(process: Pid, port: u16) -> Result<bool> {
    let port = format!(":{port:04X}");
    let table = |name| fs::read_to_string(format!("/proc/{process}/net/{name}"));
    let sockets = table("tcp")? + &table("tcp6")?;
    Ok(sockets.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&port) && fields[3] == "0A"
    }))
}

/// Whether the device's connection manager has a listener on the port.
pub fn listens_for_rdma(device: &Device, port: u16) -> Result<bool> {
    let (table, marks) = if device.provider() == Some(Provider::Shm) {
        (fs::read_to_string("/proc/net/unix")?, [" 00010000 ".into(), format!("/port/{port}")])
    } else {
        (run(system("rdma resource show cm_id"))?.stdout, ["LISTEN".into(), format!(":{port}")])
    };
    Ok(table.lines().any(|line| marks.iter().all(|mark| line.contains(mark))))
}

/// Who plays one end of a pingpong.
#[derive(Clone, Copy, Debug)]
pub enum Tool {
    /// `verbs pingpong`.
    Ours,
    /// rdma-core's.
    C,
    /// rdma-core's, without `-g`.
    CWithoutGid,
}

/// A device and a TCP port for one pingpong.
pub struct Table<'a> {
    /// The device of both ends.
    pub device: &'a Device,
    /// Where the server listens.
    pub port: u16,
    /// As `--transport` names it.
    pub transport: &'static str,
}

impl<'a> Table<'a> {
    /// For RC, on a free port.
    pub fn new(device: &'a Device) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        Ok(Self { device, port, transport: "rc" })
    }

    /// The index that the library would choose.
    pub fn gid_index(&self) -> Result<u32> {
        Ok(self.device.open()?.select_gid(1, None)?.index)
    }

    /// Starts one end.
    pub fn start(&self, tool: Tool, arguments: &str) -> Result<Running> {
        let arguments = format!("-d {} -p {} {arguments}", self.device.name(), self.port);
        let transport = self.transport;
        let c_tool =
            |gid: &str| system(&format!("stdbuf -oL ibv_{transport}_pingpong {gid} {arguments}"));
        Running::start(match tool {
            Tool::Ours => verbs(&format!("pingpong --transport {transport} {arguments}"))?,
            Tool::C => c_tool(&format!("-g {}", self.gid_index()?)),
            Tool::CWithoutGid => c_tool(""),
        })
    }

    /// Starts a server, and waits until it listens.
    pub fn serve(&self, tool: Tool, arguments: &str) -> Result<Running> {
        let mut server = self.start(tool, arguments)?;
        self.await_listener(&mut server)?;
        Ok(server)
    }

    /// Waits until the port is listened on, in the server's network namespace.
    pub fn await_listener(&self, server: &mut Running) -> Result<()> {
        eventually("the server to listen", || {
            ensure!(server.child.try_wait()?.is_none(), "the server ended: {:?}", server.wait()?);
            Ok(listens_for_tcp(server.pid(), self.port)?.then_some(()))
        })
    }
}

/// A program that is killed when this is dropped.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    /// Starts it, with its output kept.
    pub fn start(mut command: Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        let child = command.stdout(stdout.reopen()?).stderr(stderr.reopen()?).spawn();
        let child = child.with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { child, stdout, stderr })
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// Sends a signal, and does not wait for its effect.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// Waits until our pingpong is past its handshake, which is when it starts its watchdog.
    pub fn wait_until_playing(&self) -> Result<()> {
        let threads = format!("/proc/{}/task", self.pid());
        let is_watchdog = |thread: fs::DirEntry| {
            fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"watchdog\n")
        };
        eventually("the handshake", || {
            Ok(fs::read_dir(&threads)?.flatten().any(is_watchdog).then_some(()))
        })
    }

    /// What it has printed so far.
    pub fn output(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.stdout)?)
    }

    /// Waits until it has printed `text`.
    pub fn wait_for_output(&self, text: &str) -> Result<()> {
        eventually(text, || Ok(self.output()?.contains(text).then_some(())))
    }

    /// The first line of its output, once that is whole.
    pub fn first_line(&self) -> Result<Option<String>> {
        Ok(fs::read_to_string(&self.stdout)?.split_once('\n').map(|(line, _)| line.into()))
    }

    /// Waits for its end.
    pub fn wait(&mut self) -> Result<Ended> {
        let status = eventually("a program to end", || Ok(self.child.try_wait()?))?;
        let (stdout, stderr) =
            (fs::read_to_string(&self.stdout)?, fs::read_to_string(&self.stderr)?);
        Ok(Ended { status, stdout, stderr })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// What a program has left.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// Its output.
    pub stdout: String,
    /// Its complaints.
    pub stderr: String,
}

impl Ended {
    /// The output of a program that must have succeeded without a complaint.
    pub fn succeeded(self) -> Result<String> {
        ensure!(self.status.success() && self.stderr.is_empty(), "{self:#?}");
        Ok(self.stdout)
    }

    /// Requires status 1, no result, and one line of error that holds `reason`.
    pub fn failed_with(self, reason: &str) -> Result<()> {
        let explained = self.stderr.lines().count() == 1 && self.stderr.contains(reason);
        let failed = self.status.code() == Some(1) && !self.stdout.contains("iters in");
        ensure!(failed && explained, "expected a failure with {reason:?}: {self:#?}");
        Ok(())
    }
}
