use rdma_verbs::{CompletionQueueHandle, ProtectionDomain, QueueLimits, raw};

pub fn misuse(pd: &ProtectionDomain, own: &raw::CompletionQueueHandle, cq: &CompletionQueueHandle) {
    let _ = raw::QueuePair::create_rc(pd, own, cq, QueueLimits::default());
}

fn main() {}
