//! Mocks of `shm0`'s peers. They call only this process's sockets, and take only free names.

use rdma_verbs::{CompletionQueue, Context, ProtectionDomain, QueuePair};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use std::os::fd::{AsFd, OwnedFd};

/// The queue pair numbers that share a socket.
pub const BLOCK: u32 = 512;

fn name(prefix: &str, number: u32) -> SocketAddrUnix {
    let name = format!("rdma-verbs/{}/0/{prefix}{number}", rustix::process::geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

fn socket() -> OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

/// Listens as a port or a block that is free, and says which.
pub fn listen(prefix: &str) -> (OwnedFd, u32) {
    // Tests call low numbers to find nobody there.
    let (listener, mut numbers) = (socket(), fastrand::u32(20_000..30_000)..32_000);
    let number = numbers.find(|number| net::bind(&listener, &name(prefix, *number)).is_ok());
    net::listen(&listener, 16).unwrap();
    (listener, number.expect("one is free"))
}

/// Calls a port or a block.
pub fn call(prefix: &str, number: u32) -> OwnedFd {
    let line = socket();
    net::connect(&line, &name(prefix, number)).unwrap();
    line
}

/// The next message. It is empty once the other end has closed.
pub fn receive(line: impl AsFd) -> Vec<u8> {
    let mut message = vec![0; 1024];
    let (length, _) = net::recv(line, &mut message, RecvFlags::empty()).unwrap();
    message.truncate(length);
    message
}

/// An open `shm0`.
pub struct Host(ProtectionDomain, pub CompletionQueue);

impl Host {
    pub fn open() -> Self {
        let context = Context::open("shm0").unwrap();
        Self(context.alloc_pd().unwrap(), context.create_cq(16).unwrap())
    }

    pub fn queue_pair(&self) -> QueuePair {
        self.0.rc_queue_pair(&self.1).depth(2).build().unwrap()
    }

    /// Connects a new queue pair to one with this number.
    pub fn dial(&self, number: u32) -> rdma_verbs::Result<()> {
        let qp = self.queue_pair();
        let mut peer = qp.endpoint()?;
        peer.qp_number = number;
        qp.connect(&peer)
    }

    /// What a peer sends to ask about `qp`, learnt by having this host ask a mock.
    pub fn request_about(&self, qp: &QueuePair) -> Vec<u8> {
        let (listener, block) = listen("");
        let mock = std::thread::spawn(move || receive(net::accept(listener).unwrap()));
        self.dial(block * BLOCK).unwrap();
        let mut request = mock.join().unwrap();
        request[8..12].copy_from_slice(&qp.number().to_ne_bytes());
        request
    }
}
