//! Completion queues.

use super::file::{CommandFile, DriverReply};
use super::handle::Handle;
use crate::contract::{self, CqRequest, Result};
use rdma_verbs_sys::uverbs::{CreateCq, DestroyCq, ReqNotifyCq, ResizeCq};
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// The control end of a completion queue.
pub(crate) struct CompletionQueue {
    pub(super) handle: Handle,
}

impl CompletionQueue {
    pub(crate) fn new<Out: DriverReply>(
        file: &Arc<CommandFile>,
        request: &CqRequest<'_>,
    ) -> Result<(Self, Out)> {
        let command = CreateCq {
            user_handle: request.token,
            cqe: request.capacity,
            comp_vector: request.vector,
            comp_channel: request.channel.map_or(-1, |channel| channel.as_fd().as_raw_fd()),
            ..Default::default()
        };
        let (reply, driver) = file.call_driver("create_cq", &command)?;
        let handle = Handle::new(file, reply.cq_handle, |file, cq_handle| {
            file.call("destroy_cq", &DestroyCq { cq_handle, ..Default::default() }).map(drop)
        });
        Ok((Self { handle }, driver))
    }

    pub(crate) fn file(&self) -> &CommandFile {
        &self.handle.file
    }

    /// Has the driver make a ring of another capacity, and gives what it says of that.
    pub(crate) fn replace_ring<Out: DriverReply>(&self, cqe: u32) -> Result<Out> {
        let request = ResizeCq { cq_handle: self.handle.id, cqe, ..Default::default() };
        self.file().call_driver("resize_cq", &request).map(|(_, driver)| driver)
    }
}

impl AsRef<Self> for CompletionQueue {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl contract::CompletionQueue for CompletionQueue {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        let request =
            ReqNotifyCq { cq_handle: self.handle.id, solicited_only: solicited_only.into() };
        self.handle.file.call("req_notify_cq", &request)
    }
}
