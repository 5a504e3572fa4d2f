#![allow(unsafe_code)]

use super::registered::{View, shared_methods};
use crate::limits::invalid;
use crate::{Access, ProtectionDomain, Result};
use memmap2::{Mmap, MmapRaw};
use std::ops::Deref;
use std::{fmt, slice};

/// Registered bytes that nobody can change: a `&[u8]` to the program, and a source for any number
/// of requests at once. Clones and slices share the memory.
///
/// ```no_run
/// # fn run(pd: rdma_verbs::ProtectionDomain, mut qp: rdma_verbs::QueuePair) -> rdma_verbs::Result<()> {
/// let text = pd.frozen(b"hello, world", rdma_verbs::Access::empty())?;
/// qp.post_send(text.slice(..5)?, 0)?;
/// assert_eq!(&text[7..], b"world");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Frozen(pub(super) View);

impl Frozen {
    /// Registers a read-only mapping. `access` is empty or [`Access::REMOTE_READ`].
    pub fn from_mapping(pd: &ProtectionDomain, mapping: Mmap, access: Access) -> Result<Self> {
        let access = Self::rights(access)?;
        View::register(pd, MmapRaw::from(mapping).into(), false, access)
            .map(Self)
            .map_err(|(error, _)| error)
    }

    shared_methods!();

    pub(super) fn rights(access: Access) -> Result<Access> {
        if Access::REMOTE_READ.contains(access - Access::TUNING) {
            return Ok(access);
        }
        Err(invalid(
            "reg_mr",
            format_args!(
                "access is {access:?}, but read-only memory grants at most REMOTE_READ; use a region"
            ),
        ))
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the view keeps the range mapped, and no registration of it allows a write.
        unsafe { slice::from_raw_parts(self.0.start(), self.0.length()) }
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("offset", &self.offset()).field("len", &self.len()).finish()
    }
}
