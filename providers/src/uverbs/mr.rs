//! Memory regions.
#![allow(unsafe_code)]

use super::file::{CommandFile, DriverReply};
use super::handle::Handle;
use super::memlock::Budget;
use super::pd::ProtectionDomain;
use crate::contract::{Access, Error, ErrorKind, LocalKey, Registration, RemoteKey, Result};
use rdma_verbs_sys::uverbs::{DeregMr, RegMr, ReregMr, rereg_flags};
use zerocopy::{Immutable, IntoBytes};

/// Memory that the kernel has pinned.
pub(crate) struct MemoryRegion {
    handle: Handle,
    local_key: LocalKey,
    remote_key: RemoteKey,
}

impl MemoryRegion {
    /// Registers memory, whose first byte requests then address as `iova`.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the device and its peers may use the memory as `access` allows.
    /// `driver_in` holds no address.
    pub(crate) unsafe fn new<Out: DriverReply>(
        pd: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        iova: u64,
        access: Access,
        driver_in: &(impl IntoBytes + Immutable),
    ) -> Result<(Self, Out)> {
        let address = start.expose_provenance() as u64;
        let request = RegMr {
            start: address,
            length: length as u64,
            hca_va: iova,
            pd_handle: pd.handle.id,
            access_flags: access.bits(),
            ..Default::default()
        };
        // SAFETY: the caller lends the memory for as long as the region exists.
        let (reply, driver) = unsafe { pd.file().call_unchecked("reg_mr", &request, driver_in) }
            .map_err(|error| {
                explain(error, pd.file().driver_id, address, request.length, access)
            })?;
        let region = Self {
            handle: Handle::new(pd.file(), reply.mr_handle, |file, mr_handle| {
                file.call("dereg_mr", &DeregMr { mr_handle })
            }),
            local_key: LocalKey(reply.lkey),
            remote_key: RemoteKey(reply.rkey),
        };
        Ok((region, driver))
    }

    /// Whether the driver has [`change`](Self::change). No capability flag says so, but the kernel
    /// finds fault with an empty request only if it could have passed it on.
    pub(crate) fn can_reregister(file: &CommandFile) -> bool {
        // SAFETY: the request changes nothing.
        let outcome = unsafe { file.call_unchecked::<_, ()>("rereg_mr", &ReregMr::default(), &()) };
        outcome.is_err_and(|error| error.errno() == libc::EINVAL)
    }

    /// Moves it to `pd`, with other rights.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn change(&mut self, pd: &ProtectionDomain, access: Access) -> Result<()> {
        let request = ReregMr {
            mr_handle: self.handle.id,
            flags: rereg_flags::PD | rereg_flags::ACCESS,
            pd_handle: pd.handle.id,
            access_flags: access.bits(),
            ..Default::default()
        };
        // SAFETY: the caller lends the memory on the new terms.
        let outcome = unsafe { self.handle.file.call_unchecked("rereg_mr", &request, &()) };
        let (reply, ()) = outcome.map_err(|error| match error.errno() {
            libc::EACCES if error.kind() != ErrorKind::Forked => error
                .context("memory that was registered read-only cannot be made writable in place"),
            _ => error,
        })?;
        (self.local_key, self.remote_key) = (LocalKey(reply.lkey), RemoteKey(reply.rkey));
        Ok(())
    }
}

impl Registration for MemoryRegion {
    fn local_key(&self) -> LocalKey {
        self.local_key
    }

    fn remote_key(&self) -> RemoteKey {
        self.remote_key
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.handle.destroy()
    }
}

pub(crate) fn explain(error: Error, driver: u32, start: u64, length: u64, access: Access) -> Error {
    match error.errno() {
        libc::ENOMEM | libc::EPERM => Budget::of_this_process(driver).explain(error, start, length),
        libc::EFAULT => {
            let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
            let cause = if access.intersects(writes) {
                "unmapped, read-only, or of a file that cannot stay pinned for writing; register \
                 read-only memory without write or atomic access"
            } else {
                "unmapped or unreadable"
            };
            let explanation = format!("some of the {length} bytes at {start:#x} are {cause}");
            error.explain(ErrorKind::InvalidArgument, explanation)
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rdma_verbs_sys::Errno;

    #[test]
    fn a_fault_blames_read_only_memory_only_if_writes_were_asked_for() {
        let message =
            |access| explain(Error::os("reg_mr", Errno::FAULT), 0, 0x1000, 64, access).to_string();
        assert!(
            message(Access::LOCAL_WRITE).contains("64 bytes at 0x1000 are unmapped, read-only")
        );
        assert!(message(Access::REMOTE_READ).contains("are unmapped or unreadable"));
    }
}
