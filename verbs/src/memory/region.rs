#![allow(unsafe_code)]

use super::OutOfRange;
use super::registered::{View, shared_methods};
use crate::contract::copy_shared;
use crate::limits::invalid;
use crate::{Access, Result};

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Registered memory that threads, requests and peers may all change at any time.
///
/// So it never lends a slice: bytes are copied in and out, and words are loaded and stored. A copy
/// that races with a change sees some mix of old and new bytes. Clones and slices share the memory.
///
/// ```no_run
/// # fn run(pd: rdma_verbs::ProtectionDomain) -> rdma_verbs::Result<()> {
/// let region = pd.region(4096, rdma_verbs::Access::REMOTE_READ)?;
/// region.write(8, b"value")?;
/// region.store(0, 1)?; // a version word, published after the value
/// let descriptor = region.remote()?.to_bytes(); // for the peer
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Region(pub(super) View);

impl Region {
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

    /// The first byte. Whatever uses it must expect the bytes to change.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start()
    }

    /// Fills `into` with the bytes from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), OutOfRange> {
        self.0.read(offset, into)
    }

    /// Copies `bytes` in at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), OutOfRange> {
        let to = self.0.locate(offset, bytes.len())?;
        // SAFETY: the range is mapped writable, and no reference, so not `bytes`, points into a region.
        unsafe { copy_shared(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes).expect("the lengths are equal");
        bytes
    }

    /// Loads the aligned word at `offset`, in host order. Later reads are ordered after it.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.word("load", offset)?.load(Ordering::Acquire))
    }

    /// Stores the aligned word at `offset`, in host order. Earlier writes are ordered before it.
    ///
    /// Most devices' atomics are not atomic against this store.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.word("store", offset)?.store(value, Ordering::Release);
        Ok(())
    }

    shared_methods!();

    #[inline(always)]
    pub(crate) fn span(&self) -> super::Span {
        self.0.span()
    }

    pub(super) fn rights(access: Access) -> Result<Access> {
        if Access::all().contains(access) {
            return Ok(access | Access::LOCAL_WRITE);
        }
        Err(invalid("reg_mr", format_args!("access has unknown bits: {access:?}")))
    }

    #[inline]
    fn word(&self, verb: &'static str, offset: usize) -> Result<&AtomicU64> {
        let word = self.0.locate(offset, size_of::<u64>())?.cast::<AtomicU64>();
        if !word.is_aligned() {
            return Err(invalid(
                verb,
                format_args!(
                    "offset {offset} is at address {word:p}, which is not a multiple of 8"
                ),
            ));
        }
        // SAFETY: the word is mapped and aligned, and every access to a region is atomic.
        Ok(unsafe { &*word })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("offset", &self.offset()).field("len", &self.len()).finish()
    }
}
