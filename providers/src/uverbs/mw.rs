//! Memory windows.

use super::handle::Handle;
use super::pd::ProtectionDomain;
use crate::contract::{self, RemoteKey, Result, WindowType};
use rdma_verbs_sys::uverbs::{AllocMw, DeallocMw};

/// A memory window, which send requests bind.
pub(crate) struct Window {
    _handle: Handle,
    first_key: RemoteKey,
}

impl Window {
    pub(crate) fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let request =
            AllocMw { pd_handle: pd.handle.id, mw_type: kind as u8, ..Default::default() };
        let reply = pd.file().call("alloc_mw", &request)?;
        let handle = Handle::new(pd.file(), reply.mw_handle, |file, mw_handle| {
            file.call("dealloc_mw", &DeallocMw { mw_handle })
        });
        Ok(Self { _handle: handle, first_key: RemoteKey(reply.rkey) })
    }
}

impl contract::Window for Window {
    fn first_key(&self) -> RemoteKey {
        self.first_key
    }
}
