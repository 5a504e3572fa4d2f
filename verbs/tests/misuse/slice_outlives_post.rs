use rdma_verbs::{Buffer, QueuePair};

pub fn misuse(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    let bytes: &[u8] = &buffer;
    qp.post_recv(buffer, 0).unwrap();
    bytes[0]
}

fn main() {}
