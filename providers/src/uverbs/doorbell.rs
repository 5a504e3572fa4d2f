//! Tells a software driver that its send ring has work.

use super::file::CommandFile;
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::uverbs as abi;
use std::sync::Arc;

/// The doorbell of one queue pair. It keeps the command descriptor open.
pub struct Doorbell {
    bell: abi::Doorbell,
    file: Arc<CommandFile>,
}

impl Doorbell {
    pub(super) fn new(file: &Arc<CommandFile>, qp_handle: u32) -> Self {
        Self { bell: abi::Doorbell::new(Arc::clone(&file.fd), qp_handle), file: Arc::clone(file) }
    }

    /// Rings with one `write`. The error is an errno.
    #[inline(always)]
    pub fn ring(&mut self) -> Result<(), i32> {
        match self.bell.ring() {
            Ok(()) => Ok(()),
            Err(errno) => self.recover(errno),
        }
    }

    #[cold]
    #[inline(never)]
    fn recover(&self, errno: Errno) -> Result<(), i32> {
        let mut outcome = Err(errno);
        while outcome == Err(Errno::INTR) {
            outcome = self.bell.ring();
        }
        // `write` stops working once a server drops its privileges, but the ioctl goes on.
        if outcome == Err(Errno::ACCESS) && !self.file.is_inherited() {
            outcome = self.bell.ring_by(self.file.encoding);
        }
        outcome.map_err(Errno::raw_os_error)
    }
}
