//! How a tool's two ends find each other.

use crate::link::{Link, Role};
use crate::numbers::number;
use crate::{loopback, output};
use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Rendezvous {
    /// The server's name or address; without it, be the server
    #[arg(value_parser = host)]
    host: Option<String>,
    /// The TCP port that the two ends meet on
    #[arg(short, long, default_value_t = 18515, value_parser = number(1..=u16::MAX))]
    port: u16,
    /// Run both ends on this machine, as two processes
    #[arg(long, conflicts_with_all = ["host", "port"])]
    pub loopback: bool,
    /// How long to wait for a server to start, or for a silent peer
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = number(1..=u32::MAX))]
    timeout: u32,
}

impl Rendezvous {
    /// Whether the command line says who the other end is.
    pub fn names_a_peer(&self) -> bool {
        self.host.is_some() || self.loopback
    }

    /// Meets the peer, and runs this end of the tool.
    pub fn run(&self, end: impl FnOnce(Link) -> Result<()>) -> Result<()> {
        self.run_within(None, end)
    }

    /// Like [`run`](Self::run), with a limit to a server's wait for its client.
    pub fn run_within(
        &self,
        limit: Option<Duration>,
        end: impl FnOnce(Link) -> Result<()>,
    ) -> Result<()> {
        let timeout = Duration::from_secs(self.timeout.into());
        let start = |stream, role| end(Link::new(stream, role, timeout)?);
        match &self.host {
            Some(host) => start(connect(host, self.port, timeout)?, Role::Client),
            None if self.loopback => loopback::run(start),
            None => start(accept(self.port, limit)?, Role::Server),
        }
    }
}

/// Takes the brackets off an IPv6 address.
fn host(text: &str) -> Result<String, &'static str> {
    if text.contains("]:") || text.matches(':').count() == 1 {
        return Err("give the port with -p");
    }
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    Ok(bare.unwrap_or(text).into())
}

fn accept(port: u16, limit: Option<Duration>) -> Result<TcpStream> {
    let listener = match listen(Ipv6Addr::UNSPECIFIED.into(), port) {
        Err(error) if error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => {
            listen(Ipv4Addr::UNSPECIFIED.into(), port)
        }
        result => result,
    };
    let listener = listener.with_context(|| format!("cannot listen on port {port} (see -p)"))?;
    output::status(format_args!("waiting for a client on port {port}"));
    listener.set_read_timeout(limit)?;
    match listener.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("no client came to port {port} within {:?}", limit.unwrap_or_default())
        }
        accepted => Ok(accepted.context("cannot accept a client")?.0.into()),
    }
}

fn listen(address: IpAddr, port: u16) -> io::Result<Socket> {
    let address = SocketAddr::new(address, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1)?;
    Ok(socket)
}

/// Keeps trying until `timeout`, so that either end may start first.
fn connect(host: &str, port: u16, timeout: Duration) -> Result<TcpStream> {
    let addresses = (host, port).to_socket_addrs();
    let addresses = addresses.with_context(|| format!("cannot resolve {host:?}"))?;
    let addresses = addresses.as_slice();
    // An address that swallows packets must leave time for the others.
    let share = timeout / addresses.len().max(1) as u32;
    let start = Instant::now();
    let mut waiting = false;
    loop {
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for address in addresses {
            match connect_once(address, share) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        if start.elapsed() >= timeout {
            return Err(failure).context(format!(
                "no server answered on {host:?} port {port} within {timeout:?} (see --timeout)"
            ));
        }
        if !std::mem::replace(&mut waiting, true) {
            output::status(format_args!("waiting for a server on {host:?} port {port}"));
        }
        thread::sleep(RETRY_PAUSE);
    }
}

fn connect_once(address: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(address, timeout)?;
    // With no listener, TCP connects a socket to itself if it happens to get that very port.
    if stream.local_addr()? == *address {
        return Err(Errno::ECONNREFUSED.into());
    }
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_lose_their_brackets() {
        for (typed, meant) in [("[::1]", "::1"), ("fe80::1%eth0", "fe80::1%eth0"), ("a.b", "a.b")] {
            assert_eq!(host(typed).unwrap(), meant);
        }
        for with_port in ["[::1]:80", "a.b:80"] {
            assert!(host(with_port).unwrap_err().contains("-p"));
        }
    }
}
