//! Completion channels.
#![allow(unsafe_code)]

use super::file::CommandFile;
use crate::contract::{self, Error, Result};
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::uverbs::{CompEventDesc, CreateCompChannel};
use rustix::fs::{OFlags, fcntl_setfl};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use zerocopy::IntoBytes;

/// A completion channel. The kernel makes its descriptor close-on-exec.
pub(crate) struct CompletionChannel {
    fd: OwnedFd,
    file: Arc<CommandFile>,
}

impl CompletionChannel {
    pub(crate) fn new(file: &Arc<CommandFile>) -> Result<Self> {
        const VERB: &str = "create_comp_channel";
        let reply = file.call(VERB, &CreateCompChannel::default())?;
        // SAFETY: the kernel has just made this descriptor, and nothing else knows of it.
        let fd = unsafe { OwnedFd::from_raw_fd(reply.fd.cast_signed()) };
        fcntl_setfl(&fd, OFlags::NONBLOCK).map_err(|errno| Error::os(VERB, errno))?;
        Ok(Self { fd, file: Arc::clone(file) })
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl contract::CompletionChannel for CompletionChannel {
    fn take_event(&self) -> Result<Option<u64>> {
        const VERB: &str = "get_cq_event";
        // A child that read here would take the parent's wake-up.
        self.file.check_process(VERB)?;
        let mut event = CompEventDesc::default();
        match rustix::io::read(&self.fd, event.as_mut_bytes()) {
            Ok(_) => Ok(Some(event.cq_handle)),
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(Error::os(VERB, errno)),
        }
    }
}
