//! Stand-ins on the TCP stream of an iWARP connection.

use crate::Result;
use nix::sys::socket::{setsockopt, sockopt};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::thread;

/// The frame that opens a stream in either direction: a key, two bytes of flags, and counted data.
fn read_handshake(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 20];
    stream.read_exact(&mut frame)?;
    let length = u16::from_be_bytes([frame[18], frame[19]]);
    stream.take(length.into()).read_to_end(&mut frame)?;
    Ok(frame)
}

/// Copies until either end closes, and then closes the other.
fn pump(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}

/// Accepts one connection on this machine's `address`, and sends all that comes back to its sender.
/// A queue pair that connects there is connected to itself.
pub fn mirror(address: IpAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind((address, 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || -> io::Result<()> {
        let (mut stream, _) = listener.accept()?;
        let mut handshake = read_handshake(&mut stream)?;
        handshake[..16].copy_from_slice(b"MPA ID Rep Frame");
        stream.write_all(&handshake)?;
        pump(&stream, &stream);
        Ok(())
    });
    Ok(address)
}

/// More than the sockets on the way to a closed [`Dam`] take.
pub(crate) const FLOOD_BYTES: usize = 1 << 18;

/// Passes one connection on to a listener. After the handshake, it holds back what the connecting
/// side sends until it is dropped.
pub(crate) struct Dam {
    pub(crate) address: SocketAddr,
    _closed: Sender<()>,
}

impl Dam {
    pub(crate) fn before(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((server.ip(), 0))?;
        // The sender's buffer is sized by the segment.
        setsockopt(&listener, sockopt::TcpMaxSeg, &1400)?;
        setsockopt(&listener, sockopt::RcvBuf, &16_384)?;
        let (closed, opened) = mpsc::channel();
        let dam = Self { address: listener.local_addr()?, _closed: closed };
        thread::spawn(move || -> io::Result<()> {
            let (mut near, _) = listener.accept()?;
            let mut far = TcpStream::connect(server)?;
            far.write_all(&read_handshake(&mut near)?)?;
            thread::scope(|scope| {
                scope.spawn(|| pump(&far, &near));
                let _ = opened.recv();
                pump(&near, &far);
            });
            Ok(())
        });
        Ok(dam)
    }
}
