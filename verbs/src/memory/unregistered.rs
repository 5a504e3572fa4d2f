#![allow(unsafe_code)]

use super::registered::View;
use super::{Buffer, BufferPool, Frozen, Region};
use crate::contract::Mapping;
use crate::limits::not_zero;
use crate::{Access, Error, ProtectionDomain, Rejected, Result};
use memmap2::{MmapMut, MmapRaw};
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

/// A mapping that the program owns alone and that no device knows: an ordinary `&mut [u8]`.
///
/// It comes from [`ProtectionDomain::alloc_memory`] or from a mapping of your own, such as a file
/// or huge pages. It turns into any of the three registered kinds, and back, without a copy.
///
/// ```
/// use rdma_verbs::memmap2::MmapMut;
/// use rdma_verbs::{Access, Context, Memory};
///
/// let pd = Context::open_default()?.alloc_pd()?;
/// let mut memory = Memory::from(MmapMut::map_anon(1 << 20)?);
/// memory.fill(7);
/// let frozen = memory.into_frozen(&pd, Access::REMOTE_READ)?;
/// let mut memory = frozen.into_memory()?;
/// memory.fill(8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Memory(pub(super) Mapping);

impl Memory {
    pub(crate) fn zeroed(pd: &ProtectionDomain, length: usize) -> Result<Self> {
        not_zero("alloc_memory", "length", length)?;
        let mapping = pd.provider().allocate(length);
        mapping.map(Self).map_err(|error| error.context(format_args!("cannot map {length} bytes")))
    }

    /// Registers it as one buffer, which starts out full.
    pub fn into_buffer(self, pd: &ProtectionDomain) -> Result<Buffer, Rejected<Self, Error>> {
        let length = self.len();
        let mut buffer = self.into_pool(pd, length)?.take().expect("a new pool has a buffer");
        buffer.set_filled(length);
        Ok(buffer)
    }

    /// Registers it, and cuts it into as many buffers of `capacity` bytes as fit.
    pub fn into_pool(
        self,
        pd: &ProtectionDomain,
        capacity: usize,
    ) -> Result<BufferPool, Rejected<Self, Error>> {
        BufferPool::carve(pd, self, capacity, capacity)
    }

    /// Registers it as read-only. `access` is empty or [`Access::REMOTE_READ`].
    pub fn into_frozen(
        self,
        pd: &ProtectionDomain,
        access: Access,
    ) -> Result<Frozen, Rejected<Self, Error>> {
        match Frozen::rights(access) {
            Ok(access) => self.register(pd, access).map(Frozen),
            Err(error) => Err(Rejected { error, memory: self }),
        }
    }

    /// Registers it as memory that requests, and peers as `access` allows, may change.
    pub fn into_region(
        self,
        pd: &ProtectionDomain,
        access: Access,
    ) -> Result<Region, Rejected<Self, Error>> {
        match Region::rights(access) {
            Ok(access) => self.register(pd, access).map(Region),
            Err(error) => Err(Rejected { error, memory: self }),
        }
    }

    pub(super) fn register(
        self,
        pd: &ProtectionDomain,
        access: Access,
    ) -> Result<View, Rejected<Self, Error>> {
        View::register(pd, self.0, true, access)
            .map_err(|(error, mapping)| Rejected { error, memory: Self(mapping) })
    }
}

impl From<MmapMut> for Memory {
    fn from(mapping: MmapMut) -> Self {
        Self(MmapRaw::from(mapping).into())
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, as it was the `MmapMut`'s, and no device can reach it.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and a `Memory` is always mapped writable.
        unsafe { slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len()).finish()
    }
}
