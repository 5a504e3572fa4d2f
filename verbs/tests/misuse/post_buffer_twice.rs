use rdma_verbs::{Buffer, QueuePair};

pub fn misuse(qp: &mut QueuePair, buffer: Buffer) {
    qp.post_recv(buffer, 0).unwrap();
    qp.post_recv(buffer, 1).unwrap();
}

fn main() {}
