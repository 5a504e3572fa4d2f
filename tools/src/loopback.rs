//! `--loopback`: this process is the client, and runs its own command line again as the server.

use crate::link::Role;
use crate::output;
use anyhow::{Context, Result, ensure};
use nix::sys::{prctl, signal::Signal};
use rdma_verbs::Device;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Command};
use std::{env, io};

/// Marks the server, whose standard input is its end of the connection.
const SERVER_VARIABLE: &str = "RDMA_VERBS_LOOPBACK_SERVER";

/// Runs `end` in both processes. Only the client's standard output is shown.
///
/// Each process keeps a copy of its socket until the other can no longer take its closing for the
/// failure, so only the first error is printed.
pub fn run(end: impl FnOnce(TcpStream, Role) -> Result<()>) -> Result<()> {
    if env::var_os(SERVER_VARIABLE).is_some() {
        // If the client is gone already, the closed connection ends this process instead.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        output::mute();
        return end(io::stdin().as_fd().try_clone_to_owned()?.into(), Role::Server);
    }
    let (near, far) = connected_pair().context("cannot connect over the loopback interface")?;
    let stream = near.try_clone()?;
    // Without /proc, only the name that started this program leads to it.
    let program =
        env::current_exe().or_else(|error| env::args_os().next().map(Into::into).ok_or(error))?;
    let mut server = Command::new(program)
        .args(env::args_os().skip(1))
        .env(SERVER_VARIABLE, "1")
        .envs(second_roce_address().map(|address| ("RDMA_VERBS_ROCE", address.to_string())))
        .stdin(OwnedFd::from(far))
        .spawn()
        .context("cannot start the server process")?;
    let result = end(stream, Role::Client);
    if result.is_err() {
        server.kill()?;
    }
    let status = server.wait()?;
    result?;
    ensure!(status.success(), "the server process failed ({status})");
    Ok(())
}

/// An address serves one process, so on `roce_lo` the server needs one of its own.
fn second_roce_address() -> Option<Ipv4Addr> {
    const NAME: &str = "roce_lo";
    let is_used = env::args_os().any(|word| word.as_encoded_bytes().ends_with(NAME.as_bytes()))
        || Device::find_default().is_ok_and(|device| device.name() == NAME);
    // A process id has at most 22 bits.
    is_used.then(|| Ipv4Addr::from_bits(Ipv4Addr::new(127, 128, 0, 0).to_bits() + process::id()))
}

fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        // Another program may have connected first.
        let (far, from) = listener.accept()?;
        if from == near.local_addr()? {
            return Ok((near, far));
        }
    }
}
