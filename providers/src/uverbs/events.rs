//! The descriptors on which the kernel queues events.
#![allow(unsafe_code)]

use super::file::{CommandFile, DriverReply};
use crate::contract::{Error, Result};
use rdma_verbs_sys::Errno;
use rustix::fs::{OFlags, fcntl_setfl};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

/// A queue of events that never blocks. The kernel makes its descriptor close-on-exec.
pub(super) struct EventFile {
    fd: OwnedFd,
    file: Arc<CommandFile>,
}

impl EventFile {
    /// # Safety
    ///
    /// A command on `file` has just made `fd`, and nothing else knows of it.
    pub(super) unsafe fn adopt(
        verb: &'static str,
        file: &Arc<CommandFile>,
        fd: u32,
    ) -> Result<Self> {
        // SAFETY: the caller gives the descriptor up.
        let fd = unsafe { OwnedFd::from_raw_fd(fd.cast_signed()) };
        fcntl_setfl(&fd, OFlags::NONBLOCK).map_err(|errno| Error::os(verb, errno))?;
        Ok(Self { fd, file: Arc::clone(file) })
    }

    /// Takes one event, if one waits.
    pub(super) fn take<Event: DriverReply>(&self, verb: &'static str) -> Result<Option<Event>> {
        // A child that read here would take the parent's event.
        self.file.check_process(verb)?;
        let mut event = Event::new_zeroed();
        match rustix::io::read(&self.fd, event.as_mut_bytes()) {
            Ok(_) => Ok(Some(event)),
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(Error::os(verb, errno)),
        }
    }
}

impl AsFd for EventFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
