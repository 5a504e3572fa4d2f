//! The `system` provider on a fake libibverbs: what an adapter has and the guest's devices lack.
//!
//! The conformance suite tests the rest, with `RDMA_VERBS_PROVIDER=system`.
#![allow(unsafe_code)]

mod fake;
mod loading;
mod memory;
mod posting;

use rdma_verbs::{CompletionQueue, Context, QueuePair};
use rdma_verbs_tests::Result;

/// A queue pair that is connected to itself.
fn looped(context: &Context) -> Result<(QueuePair, CompletionQueue)> {
    let cq = context.create_cq(16)?;
    let qp = context.alloc_pd()?.rc_queue_pair(&cq).depth(8).build()?;
    qp.connect(&qp.endpoint()?)?;
    Ok((qp, cq))
}
