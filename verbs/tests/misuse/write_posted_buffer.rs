use rdma_verbs::{Buffer, QueuePair};

pub fn misuse(qp: &mut QueuePair, mut buffer: Buffer) {
    qp.post_send(buffer, 0).unwrap();
    buffer[0] = 1;
}

fn main() {}
