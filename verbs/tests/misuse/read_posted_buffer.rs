use rdma_verbs::{Buffer, QueuePair};

pub fn misuse(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    qp.post_recv(buffer, 0).unwrap();
    buffer[0]
}

fn main() {}
