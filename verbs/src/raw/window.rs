#![allow(unsafe_code)]

use super::{
    Binding, MemoryRegion, RemoteAddress, SendOperation, SendQueue, SendRequest, WindowType,
};
use crate::limits::invalid;
use crate::memory::checked_range;
use crate::{Access, Features, ProtectionDomain, RemoteKey, RemoteRegion, Result, contract};
use std::fmt;
use std::ops::RangeBounds;

/// A key to part of a registration, which is granted and revoked by work requests. Dropping it
/// revokes it; do that before the registration or the queue pair that bound it ends.
///
/// rxe does not enforce a window's range: there its key opens the whole registration. And its
/// kernel crashes if anyone invalidates a type 2 window that is not bound, which any connected peer
/// that knows or guesses the key can ask for. So on rxe, make type 2 windows only among trusted peers.
#[doc(alias = "ibv_mw")]
pub struct MemoryWindow {
    _provider: Box<dyn contract::Window>,
    key: RemoteKey,
    kind: WindowType,
    pd: ProtectionDomain,
}

impl MemoryWindow {
    /// Makes a window that opens nothing yet.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        pd.context().require("alloc_mw", Features::MEMORY_WINDOWS)?;
        let provider = pd.provider().alloc_window(kind)?;
        Ok(Self { key: provider.first_key(), _provider: provider, kind, pd: pd.clone() })
    }

    /// The key of its latest binding.
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// How it is granted and revoked.
    pub fn kind(&self) -> WindowType {
        self.kind
    }

    fn check_binding(
        &self,
        queue: &SendQueue,
        region: &MemoryRegion,
        access: Access,
    ) -> Result<()> {
        let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let problem = if [region.pd(), queue.handle().pd()].iter().any(|pd| pd.id() != self.pd.id())
        {
            "the window, the registration and the queue pair must be of one protection domain"
        } else if !region.access().contains(Access::WINDOW_BIND) {
            "the registration lacks WINDOW_BIND"
        } else if writes && !region.access().contains(Access::LOCAL_WRITE) {
            "access lets peers write, but the registration lacks LOCAL_WRITE"
        } else if !(Access::REMOTE_ALL | Access::ZERO_BASED).contains(access) {
            "access may hold only the remote rights and ZERO_BASED"
        } else if access.contains(Access::ZERO_BASED) && self.kind == WindowType::One {
            "only a type 2 window can be ZERO_BASED"
        } else {
            return Ok(());
        };
        Err(invalid("bind_mw", problem))
    }
}

impl SendQueue {
    /// Posts a signalled request that opens `range` of `region` under a new key of `window`.
    ///
    /// A send that is posted after it can carry the result to the peer.
    ///
    /// # Safety
    ///
    /// If `access` lets peers write, no Rust reference to any of `region` exists while it is bound.
    #[doc(alias = "ibv_bind_mw", alias = "ibv_inc_rkey")]
    pub unsafe fn post_bind(
        &mut self,
        id: u64,
        window: &mut MemoryWindow,
        region: &MemoryRegion,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<RemoteRegion> {
        window.check_binding(self, region, access)?;
        let range = checked_range(range, region.length())?;
        let binding = Binding {
            window: window.key,
            new_key: RemoteKey(window.key.0 & !0xff | window.key.0.wrapping_add(1) & 0xff),
            region: region.local_key(),
            access,
            address: region.address() + range.start as u64,
            length: range.len() as u64,
        };
        // SAFETY: it has no pieces, and the caller vouches for what it opens.
        unsafe { self.post(SendRequest::new(id, SendOperation::Bind(binding), &[])) }?;
        window.key = binding.new_key;
        let address = if access.contains(Access::ZERO_BASED) { 0 } else { binding.address };
        Ok(RemoteRegion::from_parts(RemoteAddress { address, key: window.key }, binding.length))
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWindow").field("kind", &self.kind).field("key", &self.key).finish()
    }
}
