//! A mock of a tool's peer, on loopback.

use crate::link::{Link, Role};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

/// A link whose peer has said this and will say no more, and the peer's end of it.
pub fn link_hearing(bytes: &[u8]) -> (Link, TcpStream) {
    static LISTENER: LazyLock<TcpListener> =
        LazyLock::new(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let ours = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
    let (mut peer, _) = LISTENER.accept().unwrap();
    peer.write_all(bytes).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    (Link::new(ours, Role::Client, Duration::from_secs(10)).unwrap(), peer)
}

/// What `talk` says to a peer that says nothing.
pub fn said_by(talk: impl FnOnce(Link)) -> Vec<u8> {
    let ((link, mut peer), mut said) = (link_hearing(&[]), Vec::new());
    talk(link);
    peer.read_to_end(&mut said).unwrap();
    said
}
