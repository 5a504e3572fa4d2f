//! Protection domains.

use super::context::Context;
use super::file::CommandFile;
use super::handle::Handle;
use crate::contract::Result;
use rdma_verbs_sys::uverbs::{AllocPd, DeallocPd};
use std::sync::Arc;

/// A protection domain.
pub(crate) struct ProtectionDomain {
    pub(super) handle: Handle,
    context: Arc<Context>,
}

impl ProtectionDomain {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let file = context.file();
        let reply = file.call("alloc_pd", &AllocPd::default())?;
        let handle = Handle::new(file, reply.pd_handle, |file, pd_handle| {
            file.call("dealloc_pd", &DeallocPd { pd_handle })
        });
        Ok(Self { handle, context: Arc::clone(context) })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn file(&self) -> &Arc<CommandFile> {
        &self.handle.file
    }
}
