#![allow(unsafe_code)]

use super::OutOfRange;
use super::registered::{View, shared_methods};
use crate::limits::invalid;
use crate::{Access, Error, Frozen, ProtectionDomain, Result};
use memmap2::{MmapOptions, MmapRaw};
use std::fmt;
use std::fs::File;

/// A file, mapped read-only and registered: a source for any number of requests at once, straight
/// from the page cache. Clones and slices share it.
///
/// Other programs may change a file, so this never lends a slice. As with any mapping, a process
/// gets SIGBUS if it reads bytes that the file has been cut short of. Before Linux 6.2, a kernel
/// device takes a copy of the pages when they are registered.
///
/// ```
/// # use rdma_verbs::*;
/// # let pd = Context::open("shm0")?.alloc_pd()?;
/// let program = MappedFile::new(&pd, &std::fs::File::open("/proc/self/exe")?, Access::REMOTE_READ)?;
/// let mut magic = [0; 4];
/// program.read(0, &mut magic)?;
/// assert_eq!(&magic, b"\x7fELF");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct MappedFile(pub(super) View);

impl MappedFile {
    /// Maps all of `file`. `access` is empty or [`Access::REMOTE_READ`].
    pub fn new(pd: &ProtectionDomain, file: &File, access: Access) -> Result<Self> {
        const VERB: &str = "map_file";
        let access = Self::rights(access)?;
        let mapping = MmapOptions::new().map_raw_read_only(file).map_err(|cause| {
            Error::os(VERB, cause)
                .context("only a regular file that is open for reading can be mapped")
        })?;
        if mapping.len() == 0 {
            return Err(invalid(VERB, "the file is empty"));
        }
        let register = |mapping: MmapRaw| {
            View::register(pd, mapping.into(), false, access).map(Self).map_err(|(error, _)| error)
        };
        match register(mapping) {
            // Before Linux 6.2 the kernel pins only what it could write to, so it needs copies.
            Err(error) if error.errno() == libc::EFAULT => {
                // SAFETY: it becomes a raw mapping at once, which lends no slice.
                let private = unsafe { MmapOptions::new().map_copy_read_only(file) };
                register(private.map_err(|cause| Error::os(VERB, cause))?.into())
            }
            outcome => outcome,
        }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.length()
    }

    /// Whether the range is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `into` with the bytes from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), OutOfRange> {
        self.0.read(offset, into)
    }

    shared_methods!();

    fn rights(access: Access) -> Result<Access> {
        Frozen::rights(access)
    }
}

impl fmt::Debug for MappedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappedFile")
            .field("offset", &self.offset())
            .field("len", &self.len())
            .finish()
    }
}
