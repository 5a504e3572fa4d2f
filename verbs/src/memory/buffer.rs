#![allow(unsafe_code)]

use super::pool::{MAX_CAPACITY, Store};
use super::{Role, Span};
use crate::domain::DomainId;
use crate::raw::{LocalKey, Sge};
use crate::{Error, ErrorKind};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, io, slice};

/// Registered memory with one owner: like a `Vec<u8>` whose capacity is fixed.
///
/// A send or a write takes its [`len`](slice::len) bytes. A receive or a read may fill its whole
/// [capacity](Self::capacity), and sets the length to what arrived. Dropping it, on any thread,
/// returns it to its pool.
pub struct Buffer(NonNull<Header>);

/// A buffer's facts, on a cache line of their own. Whoever holds the buffer owns its header.
#[repr(align(64))]
pub(super) struct Header {
    pub(super) start: *mut u8,
    pub(super) length: u32,
    pub(super) capacity: u32,
    pub(super) key: LocalKey,
    pub(super) domain: DomainId,
    pub(super) store: *const Store,
    /// The next free buffer, while this one is free.
    pub(super) next: *mut Header,
}

// SAFETY: a buffer owns its header and its bytes alone, and returns to its pool atomically.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` only reads.
unsafe impl Sync for Buffer {}

/// Bytes that do not fit a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{needed} bytes do not fit a buffer whose capacity is {capacity}")]
#[non_exhaustive]
pub struct BufferFull {
    /// The length that was asked for.
    pub needed: usize,
    /// The buffer's capacity.
    pub capacity: usize,
}

impl From<BufferFull> for Error {
    fn from(error: BufferFull) -> Self {
        Self::new(ErrorKind::LimitExceeded, "fill_buffer", error)
    }
}

impl Buffer {
    /// # Safety
    ///
    /// The header has just been taken off its pool's free list.
    #[inline(always)]
    pub(super) unsafe fn from_header(header: NonNull<Header>) -> Self {
        Self(header)
    }

    /// The most bytes that it holds.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.header().capacity as usize
    }

    /// Makes it empty.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.set_filled(0);
    }

    /// Sets the length without writing anything.
    ///
    /// Bytes that this uncovers hold what the buffer's last user left there, so overwrite them
    /// before you send them. [`resize`](Self::resize) does that for you.
    #[inline(always)]
    pub fn set_len(&mut self, length: usize) -> Result<(), BufferFull> {
        if length > self.capacity() {
            return Err(BufferFull { needed: length, capacity: self.capacity() });
        }
        self.set_filled(length);
        Ok(())
    }

    /// Sets the length, and fills any new bytes with `value`.
    #[inline]
    pub fn resize(&mut self, length: usize, value: u8) -> Result<(), BufferFull> {
        let kept = self.len().min(length);
        self.set_len(length)?;
        self[kept..].fill(value);
        Ok(())
    }

    /// Appends all of `bytes`, or nothing.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), BufferFull> {
        let end = self.len();
        self.set_len(end + bytes.len())?;
        self[end..].copy_from_slice(bytes);
        Ok(())
    }

    /// Its [`len`](slice::len) bytes as a piece of a [raw](crate::raw) request.
    pub fn sge(&self) -> Sge {
        let header = self.header();
        Sge::new(header.start, header.length, header.key)
    }

    /// Sets the length, to at most the capacity whatever a device reports, and returns it.
    #[inline(always)]
    pub(super) fn set_filled(&mut self, length: usize) -> usize {
        let length = length.min(self.capacity());
        // SAFETY: the header is ours alone.
        unsafe { self.0.as_mut().length = length as u32 };
        length
    }

    #[inline(always)]
    pub(super) fn span(&self, role: Role) -> Span {
        let header = self.header();
        let length = match role {
            Role::Source => header.length,
            Role::Sink => header.capacity,
        };
        // SAFETY: the pool checked the capacity, which bounds the length. Saying so spares a
        // receive its own check.
        unsafe { std::hint::assert_unchecked(length as usize <= MAX_CAPACITY) };
        Span {
            address: header.start.expose_provenance() as u64,
            length: length as usize,
            key: header.key,
            domain: header.domain,
            peers_may_write: false,
        }
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the header is ours alone, and its store lives until every buffer is back.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the header is ours, and this is its last use.
        unsafe { Store::give_back(self.0) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        let header = self.header();
        // SAFETY: the bytes are mapped, and so initialised. No request holds them while the program
        // holds the buffer, and no peer has rights to them.
        unsafe { slice::from_raw_parts(header.start, header.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        let header = self.header();
        // SAFETY: as for `deref`, and the buffers of a pool do not overlap.
        unsafe { slice::from_raw_parts_mut(header.start, header.length as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fitting = bytes.len().min(self.capacity() - self.len());
        self.extend_from_slice(&bytes[..fitting]).map_err(io::Error::other)?;
        Ok(fitting)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}
