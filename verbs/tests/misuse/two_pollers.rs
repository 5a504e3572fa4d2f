pub fn misuse(cq: &mut rdma_verbs::CompletionQueue) -> usize {
    cq.poll().chain(cq.poll()).count()
}

fn main() {}
