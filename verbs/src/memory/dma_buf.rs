use super::registered::remote_part;
use super::{OutOfRange, Region, RemoteRegion, Span, checked_range};
use crate::raw::{MemoryRegion, Sge};
use crate::{Access, NativeHandle, ProtectionDomain, Result};
use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::sync::Arc;

/// Registered memory of another device, such as a GPU: a source or a sink for any number of requests
/// at once. Clones and slices share it.
///
/// The CPU gets no access here. Order your own use of the memory by the requests' completions.
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn run(mut qp: QueuePair, exported: std::os::fd::OwnedFd, to: RemoteRegion) -> Result<()> {
/// let tensor = DmaBuf::new(qp.pd(), &exported, 0, 1 << 30, Access::RELAXED_ORDERING)?;
/// qp.post_write(tensor.slice(..4096)?, to, 0)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct DmaBuf {
    registration: Arc<Registration>,
    offset: usize,
    length: usize,
}

struct Registration {
    whole: Span,
    region: MemoryRegion,
}

impl DmaBuf {
    /// Registers `length` bytes from `offset` of a dma-buf, for requests and for peers as `access`
    /// allows. The descriptor may be closed afterwards.
    pub fn new(
        pd: &ProtectionDomain,
        fd: impl AsFd,
        offset: u64,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let access = Region::rights(access)?;
        let region = MemoryRegion::register_dma_buf(pd, fd, offset, length, offset, access)?;
        let registration = Arc::new(Registration { whole: Span::of(&region), region });
        Ok(Self { registration, offset: 0, length })
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether the range is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A handle to a range of this one. It costs one atomic increment.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, OutOfRange> {
        let range = checked_range(range, self.length)?;
        Ok(Self { offset: self.offset + range.start, length: range.len(), ..self.clone() })
    }

    /// Points this handle at any range of the whole registration, for free.
    #[inline]
    pub fn select(&mut self, range: impl RangeBounds<usize>) -> Result<(), OutOfRange> {
        let range = checked_range(range, self.registration.whole.length)?;
        (self.offset, self.length) = (range.start, range.len());
        Ok(())
    }

    /// Where this handle's range starts in the whole registration.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// What a peer needs in order to reach this range. The key in it opens the whole registration.
    pub fn remote(&self) -> Result<RemoteRegion> {
        remote_part(&self.registration.region, self.offset, self.length)
    }

    /// This range, if it is under 4 GiB, as a piece of a [raw](crate::raw) request.
    pub fn sge(&self) -> Result<Sge, OutOfRange> {
        self.registration.region.sge(self.offset..self.offset + self.length)
    }

    /// See [`MemoryRegion::native_handle`].
    pub fn native_handle(&self) -> NativeHandle {
        self.registration.region.native_handle()
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Span {
        let whole = self.registration.whole;
        Span { address: whole.address + self.offset as u64, length: self.length, ..whole }
    }
}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DmaBuf").field("offset", &self.offset).field("len", &self.length).finish()
    }
}
