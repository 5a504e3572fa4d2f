use rdma_verbs::{Frozen, QueuePair};

pub fn misuse(qp: &mut QueuePair, frozen: Frozen) {
    let _ = qp.post_recv(frozen, 0);
}

fn main() {}
