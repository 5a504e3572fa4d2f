//! A server and a client whose TCP connection passes through the test, which may change it.

use crate::verbs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::{Child, Output, Stdio};
use std::time::Duration;
use std::{fs, thread};

/// What the library says of a peer that shared memory cannot reach.
pub const OUT_OF_REACH: &str = "is on another machine";

/// Changes the byte at this offset of a stream.
pub type Change = fn(usize, u8) -> u8;

pub const UNCHANGED: Change = |_, byte| byte;

/// What the server (0) or the client (1) gets for the byte at an offset.
pub trait Relay: Fn(usize, usize, u8) -> Option<u8> + Copy + Send + 'static {}

impl<T: Fn(usize, usize, u8) -> Option<u8> + Copy + Send + 'static> Relay for T {}

/// Programs that are killed when this is dropped.
pub struct Pair(Vec<Child>);

impl Pair {
    /// Applies `change` in both directions.
    pub fn start(server: &str, client: &str, change: Change) -> Self {
        Self::relayed(server, client, move |_, offset, byte| Some(change(offset, byte)))
    }

    /// Ends each direction at the first byte that `pass` does not pass on.
    pub fn relayed(server: &str, client: &str, pass: impl Relay) -> Self {
        let port = |listener: &TcpListener| listener.local_addr().unwrap().port();
        let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let relay = listen();
        let server_port = port(&listen());
        let pair = Self(vec![
            spawn(&format!("{server} -p {server_port}")),
            spawn(&format!("{client} -p {} 127.0.0.1", port(&relay))),
        ]);
        let to_server = eventually(|| TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).ok());
        relay.set_nonblocking(true).unwrap();
        let (to_client, _) = eventually(|| relay.accept().ok());
        for (end, from, to) in [(1, &to_server, &to_client), (0, &to_client, &to_server)] {
            let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || forward(from, to, |offset, byte| pass(end, offset, byte)));
        }
        pair
    }

    /// Waits until both are past the handshake, and gives the server and the client.
    pub fn running(&mut self) -> &mut [Child] {
        for child in &self.0 {
            let is_watchdog = |thread: fs::DirEntry| {
                fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"watchdog\n")
            };
            let threads = || fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().flatten();
            eventually(|| threads().any(is_watchdog).then_some(()));
        }
        &mut self.0
    }

    /// How the server (0) or the client (1) ended.
    pub fn output(&mut self, index: usize) -> Output {
        let child = &mut self.0[index];
        let status = eventually(|| child.try_wait().unwrap());
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        child.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        child.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status, stdout, stderr }
    }

    pub fn outputs(mut self) -> [Output; 2] {
        [0, 1].map(|index| self.output(index))
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn spawn(arguments: &str) -> Child {
    verbs(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn forward(mut from: TcpStream, mut to: TcpStream, pass: impl Fn(usize, u8) -> Option<u8>) {
    let (mut buffer, mut offset) = ([0; 4096], 0);
    to.set_nodelay(true).unwrap();
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let passed = (offset..).zip(&buffer[..count]).map_while(|(at, byte)| pass(at, *byte));
        let passed: Vec<_> = passed.collect();
        offset += count;
        if to.write_all(&passed).is_err() || passed.len() < count {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// Polls `probe` until it gives a value, for about a minute.
fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let attempt = |_| probe().ok_or_else(|| thread::sleep(Duration::from_millis(5))).ok();
    (0..12_000).find_map(attempt).expect("gave up waiting")
}
