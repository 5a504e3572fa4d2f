//! Bytes to move, and memory that shows where they landed.

use crate::{PATIENCE, Result, has};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, Buffer, Features, Memory, ProtectionDomain, Region, RemoteRegion};
use std::ops::Deref;
use std::thread;
use std::time::{Duration, Instant};

/// What [`Guarded`] memory holds wherever nothing was put.
pub const FILLER: u8 = 0xa5;

const GUARD: usize = 64;

/// `length` bytes that depend only on `seed`.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A full buffer with a copy of `bytes`.
pub fn buffer_of(pd: &ProtectionDomain, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = pd.buffer(bytes.len())?;
    buffer.extend_from_slice(bytes)?;
    Ok(buffer)
}

/// Like `assert_eq!`, but shows the first difference instead of every byte.
#[track_caller]
pub fn assert_bytes(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let mut pairs = actual.iter().zip(expected).enumerate();
        let (at, (found, wanted)) = pairs.find(|(_, (a, b))| a != b).expect("they differ");
        panic!("byte {at} of {} is {found:#04x}, not {wanted:#04x}", actual.len());
    }
}

/// A range in the middle of a larger registration, so that a stray byte lands where it is seen.
pub struct Guarded {
    inner: Region,
    whole: Region,
    /// A write to it may complete before it has landed, so checks wait for the bytes.
    lands_late: bool,
}

impl Guarded {
    /// `length` bytes of filler, open to peers.
    pub fn blank(pd: &ProtectionDomain, length: usize) -> Result<Self> {
        Self::granting(pd, length, Access::REMOTE_ALL)
    }

    /// `length` bytes of filler, with these rights.
    pub fn granting(pd: &ProtectionDomain, length: usize, access: Access) -> Result<Self> {
        Self::within(pd, pd.alloc_memory(length + 2 * GUARD)?, access)
    }

    /// Like [`blank`](Self::blank), in a mapping that the library did not make.
    pub fn foreign(pd: &ProtectionDomain, length: usize) -> Result<Self> {
        Self::within(pd, MmapMut::map_anon(length + 2 * GUARD)?.into(), Access::REMOTE_ALL)
    }

    fn within(pd: &ProtectionDomain, mut memory: Memory, access: Access) -> Result<Self> {
        memory.fill(FILLER);
        let whole = memory.into_region(pd, access).map_err(|rejected| rejected.error)?;
        let lands_late = !has(pd, Features::ORDERED_COMPLETIONS);
        Ok(Self { inner: whole.slice(GUARD..whole.len() - GUARD)?, whole, lands_late })
    }

    /// A copy of `bytes`, open to peers.
    pub fn holding(pd: &ProtectionDomain, bytes: &[u8]) -> Result<Self> {
        let guarded = Self::blank(pd, bytes.len())?;
        guarded.write(0, bytes)?;
        Ok(guarded)
    }

    /// The range, as a scatter list of one piece.
    pub fn all(&self) -> &[Region] {
        std::slice::from_ref(&self.inner)
    }

    /// The range, as a peer names it.
    #[track_caller]
    pub fn target(&self) -> RemoteRegion {
        self.inner.remote().expect("the memory is open to peers")
    }

    /// Checks that the range starts with `bytes`, and that all else is filler.
    #[track_caller]
    pub fn assert_holds(&self, bytes: &[u8]) {
        self.assert_holds_at(&[(0, bytes)]);
    }

    /// Checks that the range has these bytes at these offsets, and that all else is filler.
    #[track_caller]
    pub fn assert_holds_at(&self, parts: &[(usize, &[u8])]) {
        let mut expected = vec![FILLER; self.whole.len()];
        for (offset, bytes) in parts {
            expected[GUARD..][..self.len()][*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        let deadline = Instant::now() + PATIENCE;
        let mut actual = self.whole.to_vec();
        while self.lands_late && actual != expected && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
            actual = self.whole.to_vec();
        }
        assert_bytes(&actual, &expected);
    }

    /// Checks that it is filler throughout.
    #[track_caller]
    pub fn assert_untouched(&self) {
        self.assert_holds_at(&[]);
    }

    /// Checks the bytes around the range only.
    #[track_caller]
    pub fn assert_guards_intact(&self) {
        self.assert_holds(&self.to_vec());
    }
}

impl Deref for Guarded {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.inner
    }
}
