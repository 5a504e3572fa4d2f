//! Bare UDP between two threads on loopback: no headers, no checksum of its own, no recovery.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Result, anyhow};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::unistd::{Pid, alarm};

use crate::{mean_nanos, pin};

/// The payload of RoCE's largest packet.
const SEGMENT: usize = 4096;
/// As many of them as one datagram holds.
const BURST: usize = 15 * SEGMENT;
/// What `roce` asks for.
const SOCKET_BUFFER: usize = 4 << 20;
/// A lost datagram would leave both threads spinning, so a signal ends the process after this.
const SECONDS: u32 = 60;

fn pair() -> Result<[UdpSocket; 2]> {
    let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
    let (near, far) = (bind()?, bind()?);
    for (own, other) in [(&near, &far), (&far, &near)] {
        own.connect(other.local_addr()?)?;
        own.set_nonblocking(true)?;
    }
    Ok([near, far])
}

/// Polls, as the programs that it is compared with do.
fn spin(mut call: impl FnMut() -> std::io::Result<usize>) -> usize {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            done => return done.expect("loopback works"),
        }
    }
}

/// Times `step`, while another core runs `serve` once for each.
fn beside(
    count: usize,
    [near, far]: [usize; 2],
    step: impl FnMut(),
    mut serve: impl FnMut() + Send,
) -> Result<f64> {
    alarm::set(SECONDS);
    pin(Pid::this(), far)?;
    thread::scope(|scope| {
        let server = scope.spawn(move || (0..2 * count).for_each(|_| serve()));
        pin(Pid::this(), near)?;
        let nanos = mean_nanos(count, step);
        server.join().map(|()| nanos).map_err(|_| anyhow!("the server failed"))
    })
}

pub fn one_way(count: usize, cores: [usize; 2], bytes: usize) -> Result<f64> {
    let ([near, far], mut here, mut there) = (pair()?, vec![1; bytes], vec![0; bytes]);
    let ask = || {
        spin(|| near.send(&here));
        spin(|| near.recv(&mut here));
    };
    let answer = || {
        spin(|| far.recv(&mut there));
        spin(|| far.send(&there));
    };
    Ok(beside(count, cores, ask, answer)? / 2.0)
}

/// Segmentation offload at both ends, straight from one buffer to the other. A shared count of the
/// bytes taken keeps the sender from overrunning the socket.
pub fn stream(count: usize, cores: [usize; 2], bytes: usize) -> Result<f64> {
    let ([near, far], source, mut sink) = (pair()?, vec![1; bytes], vec![0; bytes]);
    setsockopt(&near, sockopt::UdpGsoSegment, &(SEGMENT as _))?;
    setsockopt(&far, sockopt::UdpGroSegment, &true)?;
    setsockopt(&far, sockopt::RcvBuf, &SOCKET_BUFFER)?;
    // No more than one message is still under way when the clock stops.
    let window = (getsockopt(&far, sockopt::RcvBuf)? / 2).min(bytes);
    let (taken, mut sent) = (AtomicUsize::new(0), 0);
    let send = || {
        for burst in source.chunks(BURST) {
            while sent + burst.len() > taken.load(Ordering::Relaxed) + window {}
            sent += spin(|| near.send(burst));
        }
    };
    let receive = || {
        let mut filled = 0;
        while filled < bytes {
            let length = spin(|| far.recv(&mut sink[filled..]));
            taken.fetch_add(length, Ordering::Relaxed);
            filled += length;
        }
    };
    beside(count, cores, send, receive)
}
