//! Starts the two ends, each on a core of its own, and kills the server when the client is done.

use crate::game::Game;
use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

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

    pin(&cores[1..])?;
    let mut server = end("0", ROCE_SERVER).stdout(Stdio::piped()).spawn()?;
    let mut client = || {
        let output = BufReader::new(server.stdout.take().context("it is piped")?);
        let port = output.lines().next().context("the server did not start")??;
        pin(&cores[..game.parse::<Game>()?.threads.min(2)])?;
        anyhow::Ok(end(&port, ROCE_CLIENT).status()?)
    };
    let status = client();
    server.kill()?;
    server.wait()?;
    ensure!(status?.success(), "the client failed");
    Ok(())
}

fn pin(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|core| set.set(*core))?;
    Ok(sched_setaffinity(SELF, &set)?)
}
