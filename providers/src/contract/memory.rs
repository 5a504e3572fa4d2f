//! Memory that a program and a device share.
#![allow(unsafe_code)]

use memmap2::{MmapMut, MmapRaw};
use std::ffi::c_void;
use std::ops::Deref;
use std::{io, ptr};

/// Mapped memory, and whatever its provider must release with it.
pub struct Mapping {
    // First, so that a provider forgets the address before it can be mapped again.
    _lease: Option<Box<dyn Send + Sync>>,
    raw: MmapRaw,
}

impl Mapping {
    /// Private zeroed memory.
    pub fn anonymous(length: usize) -> io::Result<Self> {
        MmapMut::map_anon(length).map(|mapping| MmapRaw::from(mapping).into())
    }

    pub(crate) fn leased(raw: MmapRaw, lease: impl Send + Sync + 'static) -> Self {
        Self { _lease: Some(Box::new(lease)), raw }
    }
}

impl From<MmapRaw> for Mapping {
    fn from(raw: MmapRaw) -> Self {
        Self { _lease: None, raw }
    }
}

impl Deref for Mapping {
    type Target = MmapRaw;

    #[inline]
    fn deref(&self) -> &MmapRaw {
        &self.raw
    }
}

/// Copies to or from memory that others may change meanwhile. The ranges may overlap.
///
/// The compiler may assume that nothing races with a `memmove` that it can see. Called through a
/// pointer that it cannot see, the copy is foreign code, and all that it can do to the memory is
/// what relaxed atomic accesses to its aligned words could do.
///
/// # Safety
///
/// Both ranges are valid for `length` bytes.
#[inline(always)]
pub unsafe fn copy_shared(from: *const u8, to: *mut u8, length: usize) {
    type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMMOVE: Memmove = libc::memmove;
    // SAFETY: the static is readable, and the caller vouches for the ranges.
    unsafe { ptr::read_volatile(&raw const MEMMOVE)(to.cast(), from.cast(), length) };
}
