use crate::{
    Access, Buffer, BufferPool, CompletionQueueHandle, Context, Frozen, Memory, QueuePairBuilder,
    Region, Result, contract,
};
use std::fmt;
use std::sync::Arc;

/// The memory and the queue pairs that may work together. Clones share it.
///
/// A peer reaches only memory of the protection domain that its queue pair is in.
#[derive(Clone)]
#[doc(alias = "ibv_pd")]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::ProtectionDomain>,
    context: Context,
}

/// Tells protection domains apart, for as long as they live.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct DomainId(usize);

impl ProtectionDomain {
    pub(crate) fn new(context: Context, provider: Box<dyn contract::ProtectionDomain>) -> Self {
        Self(Arc::new(Inner { provider, context }))
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Starts building a reliable connected queue pair whose work completes on `cq`.
    pub fn rc_queue_pair(&self, cq: &CompletionQueueHandle) -> QueuePairBuilder {
        QueuePairBuilder::new(self.clone(), cq.clone())
    }

    /// Registers `count` buffers of `capacity` bytes each, at once.
    pub fn buffer_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        BufferPool::allocate(self, count, capacity)
    }

    /// Registers one empty buffer. For more than a few, a [pool](Self::buffer_pool) is far cheaper.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.buffer_pool(1, capacity)?.take()?)
    }

    /// Registers a read-only copy of `bytes`. `access` is empty or [`Access::REMOTE_READ`].
    ///
    /// To avoid the copy, fill [`Memory`] in place and [freeze it](Memory::into_frozen).
    pub fn frozen(&self, bytes: &[u8], access: Access) -> Result<Frozen> {
        let mut memory = self.alloc_memory(bytes.len())?;
        memory.copy_from_slice(bytes);
        Ok(memory.into_frozen(self, access)?)
    }

    /// Registers `length` zeroed bytes that requests, and peers as `access` allows, may change.
    pub fn region(&self, length: usize, access: Access) -> Result<Region> {
        Ok(self.alloc_memory(length)?.into_region(self, access)?)
    }

    /// Maps `length` zeroed bytes that suit this device, and does not register them yet.
    pub fn alloc_memory(&self, length: usize) -> Result<Memory> {
        Memory::zeroed(self, length)
    }

    pub(crate) fn provider(&self) -> &dyn contract::ProtectionDomain {
        &*self.0.provider
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> DomainId {
        DomainId(Arc::as_ptr(&self.0).addr())
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(self.context()).finish()
    }
}
