#![allow(unsafe_code)]

use super::{LocalKey, RemoteAddress, Sge};
use crate::limits::{at_most, invalid, not_zero};
use crate::memory::checked_range;
use crate::{
    Access, Features, OutOfRange, ProtectionDomain, RemoteKey, RemoteRegion, Result, contract,
};
use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::AsFd;

/// Memory of the caller's that the device may use. Dropping it ends the registration.
#[doc(alias = "ibv_mr")]
pub struct MemoryRegion {
    provider: Box<dyn contract::Registration>,
    address: u64,
    length: usize,
    local_key: LocalKey,
    remote_key: RemoteKey,
    access: Access,
    pd: ProtectionDomain,
}

impl MemoryRegion {
    /// Registers `length` bytes from `start`. Zero bytes are refused, on every device.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until the registration has ended and every request that names it
    /// has completed. If `access` lets peers write it, no Rust reference to it exists meanwhile.
    /// Unless [deregistration is a barrier](Features::DEREGISTER_IS_BARRIER), a peer that had rights
    /// keeps them until its queue pair here has closed.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(
        pd: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { Self::register_at(pd, start, length, start.expose_provenance() as u64, access) }
    }

    /// Like [`register`](Self::register), but pieces and peers address the first byte as `address`,
    /// which has the same offset in its page as `start`. Only kernel devices take another address.
    ///
    /// # Safety
    ///
    /// As there.
    #[doc(alias = "ibv_reg_mr_iova")]
    pub unsafe fn register_at(
        pd: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        const VERB: &str = "reg_mr";
        let access = check(VERB, pd, length, address, access)?;
        // SAFETY: the caller's contract covers the provider's.
        let provider = unsafe {
            if address == start.expose_provenance() as u64 {
                pd.provider().register(start, length, access)
            } else {
                pd.provider().register_at(start, length, address, access)
            }
        }?;
        Ok(Self::new(pd, provider, address, length, access))
    }

    /// Registers `length` bytes from `offset` of a dma-buf, such as memory of a GPU. Pieces and peers
    /// address the first byte as `address`, which has the same offset in its page as `offset`.
    ///
    /// The descriptor may be closed afterwards.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dma_buf(
        pd: &ProtectionDomain,
        fd: impl AsFd,
        offset: u64,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        const VERB: &str = "reg_dmabuf_mr";
        pd.context().require(VERB, Features::DMA_BUF)?;
        let access = check(VERB, pd, length, address, access)?;
        let range = contract::DmaBufRange { fd: fd.as_fd(), offset, length, address };
        Ok(Self::new(pd, pd.provider().register_dma_buf(range, access)?, address, length, access))
    }

    fn new(
        pd: &ProtectionDomain,
        provider: Box<dyn contract::Registration>,
        address: u64,
        length: usize,
        access: Access,
    ) -> Self {
        let (local_key, remote_key) = (provider.local_key(), provider.remote_key());
        Self { provider, address, length, local_key, remote_key, access, pd: pd.clone() }
    }

    /// Gives it other rights, in the same protection domain or another of its context. The keys may
    /// change. For another range, register anew.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), with the new rights. No request that names it is in flight.
    #[doc(alias = "ibv_rereg_mr")]
    pub unsafe fn reregister(&mut self, pd: &ProtectionDomain, access: Access) -> Result<()> {
        const VERB: &str = "rereg_mr";
        self.pd.context().require(VERB, Features::REREGISTER)?;
        self.pd.context().check_owns(VERB, "protection domain", pd.context())?;
        let access = check_access(VERB, pd, access)?;
        // SAFETY: the caller's contract covers the provider's.
        unsafe { self.provider.reregister(pd.provider(), access) }?;
        (self.local_key, self.remote_key) = (self.provider.local_key(), self.provider.remote_key());
        (self.access, self.pd) = (access, pd.clone());
        Ok(())
    }

    /// Ends the registration and, unlike dropping it, reports a failure.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(self) -> Result<()> {
        self.provider.deregister()
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    #[inline]
    pub fn length(&self) -> usize {
        self.length
    }

    /// The key for local requests.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.local_key
    }

    /// The key for peers.
    #[inline]
    pub fn remote_key(&self) -> RemoteKey {
        self.remote_key
    }

    /// The rights that it was registered with, less a flag that the device ignores.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Its `ibv_mr`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.provider.native()
    }

    /// Its protection domain.
    #[inline]
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// A range of it, of less than 4 GiB, as a piece of a request.
    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge, OutOfRange> {
        let range = checked_range(range, self.length)?;
        let length = checked_range(..range.len(), u32::MAX as usize)?.end as u32;
        Ok(Sge { address: self.address + range.start as u64, length, key: self.local_key })
    }

    /// What a peer needs in order to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::from_parts(
            RemoteAddress { address: self.address, key: self.remote_key },
            self.length as u64,
        )
    }
}

/// Checks a new registration, and returns the flags that the device gets.
fn check(
    verb: &'static str,
    pd: &ProtectionDomain,
    length: usize,
    address: u64,
    access: Access,
) -> Result<Access> {
    not_zero(verb, "length", length)?;
    let max_mr_size = pd.context().attributes().max_mr_size;
    at_most(verb, ("length", length as u64), ("the device's max_mr_size", max_mr_size))?;
    if address.checked_add(length as u64).is_none() {
        let message =
            format_args!("{length} bytes from {address:#x} pass the end of the addresses");
        return Err(invalid(verb, message));
    }
    check_access(verb, pd, access)
}

fn check_access(verb: &'static str, pd: &ProtectionDomain, access: Access) -> Result<Access> {
    if access.contains(Access::ON_DEMAND) {
        pd.context().require(verb, Features::ON_DEMAND_PAGING)?;
    }
    if access.intersects(Access::FLUSH_ALL) {
        pd.context().require(verb, Features::FLUSH)?;
    }
    if access.contains(Access::ZERO_BASED) {
        return Err(invalid(verb, "access has ZERO_BASED, which only a window can have"));
    }
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        let message = "access has REMOTE_WRITE or REMOTE_ATOMIC, which need LOCAL_WRITE too";
        return Err(invalid(verb, message));
    }
    // Strict ordering is one of the orders that the flag allows.
    let is_strict = !pd.context().has(Features::RELAXED_ORDERING);
    Ok(if is_strict { access - Access::RELAXED_ORDERING } else { access })
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion")
            .field("address", &format_args!("{:#x}", self.address))
            .field("length", &self.length)
            .field("access", &self.access)
            .finish()
    }
}
