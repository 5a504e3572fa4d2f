//! No answer of netlink's makes a request panic or wait.

use crate::input::damaged;
use rdma_verbs_sys::nldev::Socket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use zerocopy::IntoBytes;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// One of those that answer a socket's first request.
fn message(kind: u32, body: &[u8]) -> Vec<u8> {
    [[16 + body.len() as u32, kind, 1, 0].as_bytes(), body].concat()
}

/// A reply that suits every request, and an end. The numbers are those of `rdma_netlink.h`.
static ANSWER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let contexts = attribute(86, &attribute(87, &attribute(28, &[1; 4])));
    let texts = [2, 51, 70].map(|kind| attribute(kind, b"name\0"));
    let numbers = [(1, 4), (6, 8), (14, 1), (66, 1), (71, 8), (72, 8), (73, 4)];
    let numbers = numbers.map(|(kind, width)| attribute(kind, &[1; 8][..width]));
    let reply = [contexts, texts.concat(), numbers.concat()].concat();
    [message(5 << 10, &reply), message(3, &[0; 4])].concat()
});

pub fn check(bytes: &[u8]) -> bool {
    let [request, cut, damage @ ..] = bytes else { return false };
    let (answer, (ours, kernel)) = (damaged(&ANSWER, damage), UnixDatagram::pair().unwrap());
    ours.set_nonblocking(true).unwrap();
    let (first, second) = answer.split_at(answer.len().min(4 * usize::from(*cut)));
    for datagram in [first, second] {
        kernel.send(datagram).unwrap();
    }
    let mut socket = Socket::from(OwnedFd::from(ours));
    let outcome = match request % 6 {
        0 => socket.devices().map(|found| assert!(found.len() <= answer.len() / 16)),
        1 => socket.uverbs_node(0).map(|node| assert!(node.major < 1 << 12)),
        2 => socket.interface(0, 1).map(|name| assert!(!name.unwrap_or_default().contains('\0'))),
        3 => socket.devices_are_shared().map(drop),
        4 => socket.context_owners(0).map(|owners| assert!(owners.len() <= answer.len() / 4)),
        _ => socket.add_link(c"name", c"driver", c"interface"),
    };
    assert!(second != *ANSWER || outcome.is_ok(), "{outcome:?}");
    outcome.is_ok()
}
