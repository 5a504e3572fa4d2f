//! The thread of `shm0` answers each message on its socket once, whatever that holds.

use crate::input::damaged;
use crate::mocks::shm::{BLOCK, Host, call, receive};
use rdma_verbs::QueuePair;
use rustix::net::{self, SendFlags};

thread_local! {
    static TARGET: (QueuePair, Vec<u8>) = {
        let host = Host::open();
        let qp = host.queue_pair();
        let request = host.request_about(&qp);
        (qp, request)
    };
}

pub fn check(bytes: &[u8]) -> bool {
    TARGET.with(|(qp, request)| {
        let line = call("", qp.number() / BLOCK);
        for damage in bytes.chunks(request.len() + 1).take(8) {
            net::send(&line, &damaged(request, damage), SendFlags::NOSIGNAL).unwrap();
            assert!(!receive(&line).is_empty(), "it has hung up");
        }
        net::send(&line, request, SendFlags::NOSIGNAL).unwrap();
        assert!(receive(&line).len() > request.len(), "it no longer describes its queue pair");
    });
    true
}
