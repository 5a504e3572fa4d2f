//! Completion channels.
#![allow(unsafe_code)]

use super::events::EventFile;
use super::file::CommandFile;
use crate::contract::{self, Result};
use rdma_verbs_sys::uverbs::{CompEventDesc, CreateCompChannel};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A completion channel.
pub(super) struct CompletionChannel(EventFile);

impl CompletionChannel {
    pub(super) fn new(file: &Arc<CommandFile>) -> Result<Self> {
        const VERB: &str = "create_comp_channel";
        let reply = file.call(VERB, &CreateCompChannel::default())?;
        // SAFETY: the command has just made the descriptor.
        unsafe { EventFile::adopt(VERB, file, reply.fd) }.map(Self)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl contract::CompletionChannel for CompletionChannel {
    fn take_event(&self) -> Result<Option<u64>> {
        Ok(self.0.take("get_cq_event")?.map(|event: CompEventDesc| event.cq_handle))
    }
}
