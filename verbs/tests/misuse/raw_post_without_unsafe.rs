use rdma_verbs::raw::{QueuePair, SendRequest, Sge};

pub fn send(qp: &mut QueuePair, pieces: &[Sge]) {
    let _ = qp.post_send(SendRequest::send(0, pieces));
}

pub fn receive(qp: &mut QueuePair, pieces: &[Sge]) {
    let _ = qp.post_recv(0, pieces);
}

fn main() {}
