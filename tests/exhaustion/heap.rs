//! Fails one large allocation. Rust aborts when a small one fails, so those are left alone.

use crate::counter::refuse_allocations;
use crate::sweep::{Refusal, Shortage};
use rdma_verbs_tests::*;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

/// With queues this deep, all that grows with a depth is large.
pub const DEPTH: u32 = 16_384;
const LARGE: usize = DEPTH as usize * size_of::<u32>();

/// The large allocations to let through first. It is negative between shortages.
static LEFT: AtomicI64 = AtomicI64::new(-1);
static HAS_REFUSED: AtomicBool = AtomicBool::new(false);

pub struct LargeAllocations;

impl Shortage for LargeAllocations {
    const NAME: &str = "heap";

    fn prepare() -> Result<Self> {
        refuse_allocations(|size| {
            let refuses = size >= LARGE && LEFT.fetch_sub(1, SeqCst) == 0;
            HAS_REFUSED.fetch_or(refuses, SeqCst);
            refuses
        });
        Ok(Self)
    }

    fn begin(&self, n: u32) -> Result<()> {
        HAS_REFUSED.store(false, SeqCst);
        LEFT.store(n.into(), SeqCst);
        Ok(())
    }

    fn end(&self) {
        LEFT.store(-1, SeqCst);
    }

    fn refusal(&self, _: bool) -> Option<Refusal> {
        let phrases = &["cannot allocate", "bytes", "ask for less"];
        HAS_REFUSED.load(SeqCst).then(|| Refusal { what: "an allocation".into(), phrases })
    }
}
