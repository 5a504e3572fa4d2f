//! Moving bytes as a device does: into and out of memory that others may be using.
#![allow(unsafe_code)]

use crate::contract::copy_shared;
use crate::soft::{Rights, Violation};
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

/// The memory at an address of this process.
#[inline(always)]
pub(super) fn at(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T: Copy>(T);

/// Volatile, so that the compiler makes exactly these accesses and assumes nothing of the bytes.
#[inline(always)]
unsafe fn copy_both_ends<T: Copy>(from: *const u8, to: *mut u8, length: usize) {
    let last = length - size_of::<T>();
    // SAFETY: the caller vouches for `length` bytes, which are at least one `T`.
    unsafe {
        let ends = [0, last].map(|offset| from.add(offset).cast::<Unaligned<T>>().read_volatile());
        to.cast::<Unaligned<T>>().write_volatile(ends[0]);
        to.add(last).cast::<Unaligned<T>>().write_volatile(ends[1]);
    }
}

/// Like [`copy_shared`], without the call for the commonest short lengths.
///
/// # Safety
///
/// Both ranges are valid for `length` bytes.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges, and each length suits its word.
    unsafe {
        match length {
            8 => to
                .cast::<Unaligned<u64>>()
                .write_volatile(from.cast::<Unaligned<u64>>().read_volatile()),
            9..=16 => copy_both_ends::<u64>(from, to, length),
            17..=32 => copy_both_ends::<u128>(from, to, length),
            _ => copy_shared(from, to, length),
        }
    }
}

/// Copies so that the end lands last and once, as programs poll the end of a write.
///
/// # Safety
///
/// Both ranges are valid for `length` bytes, which is not zero.
#[inline(always)]
pub(super) unsafe fn place(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges, and the word is checked to be aligned.
    unsafe {
        if length >= 8 && to.add(length).cast::<u64>().is_aligned() {
            let body = length - 8;
            let end = from.add(body).cast::<Unaligned<u64>>().read_volatile().0;
            if body > 0 {
                copy(from, to, body);
            }
            AtomicU64::from_ptr(to.add(body).cast()).store(end, Ordering::Release);
        } else {
            let body = length - 1;
            let end = from.add(body).read_volatile();
            copy(from, to, body);
            AtomicU8::from_ptr(to.add(body)).store(end, Ordering::Release);
        }
    }
}

/// Starts taking a cache line from other cores, so that a later store to it does not stall.
#[inline(always)]
pub(super) fn prefetch_to_write<T>(line: &T) {
    // SAFETY: a prefetch changes nothing, and processors without it skip it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
    };
    // SAFETY: a prefetch changes nothing.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
    };
    let _ = line;
}

/// One access to a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// A send's bytes go to a receive.
    Deliver,
    Write,
    Read,
    FetchAdd {
        add: u64,
    },
    CompareSwap {
        expected: u64,
        new: u64,
    },
    /// A write of one aligned word, which lands as one.
    Store,
}

impl Action {
    #[inline(always)]
    pub(super) fn needs(self) -> Rights {
        match self {
            Self::Deliver => Rights::LOCAL_WRITE,
            Self::Write | Self::Store => Rights::REMOTE_WRITE,
            Self::Read => Rights::REMOTE_READ,
            Self::FetchAdd { .. } | Self::CompareSwap { .. } => Rights::REMOTE_ATOMIC,
        }
    }

    /// The rule that it breaks without those rights.
    #[inline(always)]
    pub(super) fn violation(self) -> Violation {
        if self == Self::Deliver { Violation::ReceiveKey } else { Violation::RemoteKey }
    }

    /// Whether bytes go to the peer. Otherwise they come from it.
    #[inline(always)]
    pub(super) fn is_outgoing(self) -> bool {
        matches!(self, Self::Deliver | Self::Write | Self::Store)
    }

    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd { .. } | Self::CompareSwap { .. } | Self::Store)
    }

    /// # Safety
    ///
    /// Both ranges are valid for `length` bytes, which is not zero. For an atomic that is 8, and
    /// `target` is aligned.
    #[inline(always)]
    pub(super) unsafe fn perform(self, requester: *mut u8, target: *mut u8, length: usize) {
        // SAFETY: the caller vouches for the ranges and the alignment.
        unsafe {
            let old = match self {
                Self::Deliver => return copy(requester, target, length),
                Self::Write | Self::Store => return place(requester, target, length),
                Self::Read => {
                    // A read must not pass the queue's earlier writes.
                    fence(Ordering::SeqCst);
                    copy(target, requester, length);
                    return fence(Ordering::Acquire);
                }
                Self::FetchAdd { add } => {
                    AtomicU64::from_ptr(target.cast()).fetch_add(add, Ordering::SeqCst)
                }
                Self::CompareSwap { expected, new } => {
                    let swap = AtomicU64::from_ptr(target.cast()).compare_exchange(
                        expected,
                        new,
                        Ordering::SeqCst,
                        Ordering::SeqCst,
                    );
                    swap.unwrap_or_else(|found| found)
                }
            };
            requester.cast::<Unaligned<u64>>().write_volatile(Unaligned(old));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_length_and_alignment_is_copied_exactly() {
        let source: Vec<u8> = (1..=80).collect();
        for (length, offset) in
            (1..=64).flat_map(|length| (0..9).map(move |offset| (length, offset)))
        {
            for function in [copy, place] {
                let mut sink = [0; 80];
                // SAFETY: both arrays hold the range.
                unsafe { function(source.as_ptr(), sink.as_mut_ptr().add(offset), length) };
                let mut expected = [0; 80];
                expected[offset..][..length].copy_from_slice(&source[..length]);
                assert_eq!(sink, expected);
            }
        }
    }
}
