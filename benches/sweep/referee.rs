//! Starts the two ends, each on a core of its own, and kills them when the client has its result.

use crate::game::Game;
use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const SELF: Pid = Pid::from_raw(0);
const ROCE_SERVER: &str = "127.0.0.2";
const ROCE_CLIENT: &str = "127.0.0.3";

pub fn run(provider: &str, game: &str, program: &[&str]) -> Result<()> {
    let address = match provider {
        "shm" => "127.0.0.1",
        "roce" => ROCE_SERVER,
        "rxe" | "system" => "192.0.2.1",
        "siw" => "198.51.100.1",
        _ => bail!("there is no provider {provider:?}"),
    };
    let end = |port: &str, roce_address| {
        let mut command = Command::new("env");
        command.args(program).args([game, address, port]);
        match provider {
            "roce" => command.env("RDMA_VERBS_ROCE", roce_address),
            "system" => command.env("RDMA_VERBS_PROVIDER", provider),
            _ => &mut command,
        };
        command
    };
    // Each of siw's connections counts as a file.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let allowed = sched_getaffinity(SELF)?;
    let cores: Vec<_> =
        (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
    let cores = cores.first_chunk::<2>().context("it needs two cores")?;

    let Game { size, queue_pairs, threads, .. } = game.parse()?;
    let limit = Duration::from_secs((30 + size / 2_000_000 + queue_pairs / 20) as u64);

    pin(&cores[1..])?;
    let mut server = End::start(end("0", ROCE_SERVER))?;
    let port = server.line(limit).context("the server did not start")?;
    pin(&cores[..threads.min(2)])?;
    let mut client = End::start(end(&port, ROCE_CLIENT))?;
    println!("{}", client.line(limit).context("the client failed")?);
    // First, or it would report the end of its connections.
    drop(server);
    Ok(())
}

/// It is killed when dropped.
struct End(Child);

impl End {
    fn start(mut command: Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::piped()).spawn()?))
    }

    fn line(&mut self, limit: Duration) -> Result<String> {
        let output = self.0.stdout.as_mut().context("it is piped")?;
        let mut watched = [PollFd::new(output.as_fd(), PollFlags::POLLIN)];
        ensure!(
            poll(&mut watched, PollTimeout::try_from(limit)?)? > 0,
            "it was silent for {limit:?}"
        );
        Ok(BufReader::new(output).lines().next().context("it ended")??)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn pin(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|core| set.set(*core))?;
    Ok(sched_setaffinity(SELF, &set)?)
}
