//! A shared receive queue's limit, which the driver goes on reporting after its event.

use crate::contract::{self, Result};
use crate::soft::lock;
use crate::uverbs;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

/// The limits whose events have not been taken, by their queues' tokens.
static LIMITS: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

fn limits() -> MutexGuard<'static, BTreeMap<u64, u32>> {
    lock(&LIMITS)
}

/// Remembers the limit that `set` gives the driver.
pub(crate) fn track_limit(token: u64, limit: u32, set: impl FnOnce() -> Result<()>) -> Result<()> {
    // Locked first, as the event may be taken at once.
    let mut limits = limits();
    set()?;
    limits.insert(token, limit);
    Ok(())
}

pub(crate) fn tracked_limit(token: u64) -> u32 {
    limits().get(&token).copied().unwrap_or(0)
}

pub(crate) fn forget_limit(token: u64) {
    limits().remove(&token);
}

pub(crate) struct SharedRecvQueue {
    pub(super) queue: uverbs::SharedRecvQueue,
    pub(super) token: u64,
}

impl AsRef<uverbs::SharedRecvQueue> for SharedRecvQueue {
    fn as_ref(&self) -> &uverbs::SharedRecvQueue {
        &self.queue
    }
}

impl contract::SharedRecvQueue for SharedRecvQueue {
    fn set_limit(&self, limit: u32) -> Result<()> {
        self.queue.file().check_process("modify_srq")?;
        track_limit(self.token, limit, || self.queue.set_limit(limit))
    }

    fn limit(&self) -> Result<u32> {
        self.queue.file().check_process("query_srq")?;
        Ok(tracked_limit(self.token))
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        Box::new(self.queue).destroy().inspect(|()| forget_limit(self.token))
    }
}
