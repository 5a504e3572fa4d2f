use crate::lock;
use crate::service::{Uc, Ud};
use crate::{
    Access, Buffer, BufferPool, CompletionQueueHandle, Context, Frozen, Memory, QueueLimits,
    QueuePairBuilder, Region, Result, SharedRecvQueue, contract,
};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

/// The memory and the queue pairs that may work together. Clones share it.
///
/// A peer reaches only memory of the protection domain that its queue pair is in.
#[derive(Clone)]
#[doc(alias = "ibv_pd")]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    provider: Box<dyn contract::ProtectionDomain>,
    open_queue_pairs: OpenQueuePairs,
    context: Context,
}

/// Counts the queue pairs through which peers can reach a domain's memory.
#[derive(Clone, Default)]
pub(crate) struct OpenQueuePairs(Arc<Mutex<usize>>);

impl OpenQueuePairs {
    pub(crate) fn lock(&self) -> MutexGuard<'_, usize> {
        lock(&self.0)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Tells protection domains apart, for as long as they live.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct DomainId(usize);

impl ProtectionDomain {
    pub(crate) fn new(context: Context, provider: Box<dyn contract::ProtectionDomain>) -> Self {
        Self(Arc::new(Inner { provider, open_queue_pairs: OpenQueuePairs::default(), context }))
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Starts building a reliable connected queue pair whose work completes on `cq`.
    pub fn rc_queue_pair(&self, cq: &CompletionQueueHandle) -> QueuePairBuilder {
        QueuePairBuilder::new(self.clone(), cq.clone())
    }

    /// Starts building an unreliable connected queue pair whose work completes on `cq`.
    pub fn uc_queue_pair(&self, cq: &CompletionQueueHandle) -> QueuePairBuilder<Uc> {
        QueuePairBuilder::new(self.clone(), cq.clone())
    }

    /// Starts building a datagram queue pair whose work completes on `cq`.
    ///
    /// ```
    /// # use rdma_verbs::*;
    /// # let context = Context::open("shm0")?;
    /// # let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(256)?);
    /// let (mut client, mut server) = (pd.ud_queue_pair(&cq).build()?, pd.ud_queue_pair(&cq).build()?);
    /// server.post_recv(pd.buffer(4)?, 0)?;
    /// client.post_send_to(Inline(b"ping"), &client.destination(&server.endpoint()?)?, 0)?;
    ///
    /// for _ in 0..2 {
    ///     let completion = cq.wait_one(std::time::Duration::from_secs(5))?;
    ///     if let Some(sender) = completion.sender() {
    ///         assert_eq!(completion.bytes(), b"ping");
    ///         server.post_send_to(Inline(b"pong"), &server.reply_to(&sender)?, 0)?;
    ///     }
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn ud_queue_pair(&self, cq: &CompletionQueueHandle) -> QueuePairBuilder<Ud> {
        QueuePairBuilder::new(self.clone(), cq.clone())
    }

    /// Makes a queue of `depth` receives for reliable connections, which complete on `cq`.
    ///
    /// [`SharedRecvQueue::new`] makes one for another service, or for longer scatter lists than 2.
    pub fn shared_recv_queue(
        &self,
        cq: &CompletionQueueHandle,
        depth: u32,
    ) -> Result<SharedRecvQueue> {
        SharedRecvQueue::new(self, cq, depth, QueueLimits::default().recv_pieces)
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

    /// Its `ibv_pd`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider().native()
    }

    pub(crate) fn open_queue_pairs(&self) -> &OpenQueuePairs {
        &self.0.open_queue_pairs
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
