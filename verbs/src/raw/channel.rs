use super::QUIET;
use crate::gate::Gate;
use crate::wait::Deadline;
use crate::{Context, Result, contract};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// Where [armed](super::CompletionQueueHandle::arm) completion queues announce work.
///
/// Its descriptor is readable while an event waits. Events need no acknowledgement.
#[derive(Clone)]
#[doc(alias = "ibv_comp_channel")]
pub struct CompletionChannel(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::CompletionChannel>,
    gate: Gate,
    context: Context,
}

impl CompletionChannel {
    /// Makes a channel.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create(context: &Context) -> Result<Self> {
        let provider = context.provider().create_channel()?;
        let gate = context.gate(QUIET)?;
        Ok(Self(Arc::new(Inner { provider, gate, context: context.clone() })))
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Takes an event if one waits, and gives its queue's [token](super::CqOptions::token).
    pub fn try_event(&self) -> Result<Option<u64>> {
        self.provider().take_event()
    }

    /// Waits for an event, and gives its queue's token. `None` means that the timeout passed.
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<u64>> {
        self.0.gate.check_process("get_cq_event")?;
        Deadline::after(timeout.into())
            .until_taken("get_cq_event", self.as_fd(), || self.try_event())
    }

    pub(super) fn provider(&self) -> &dyn contract::CompletionChannel {
        &*self.0.provider
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.provider().as_fd()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionChannel").field(&self.as_fd()).finish()
    }
}
