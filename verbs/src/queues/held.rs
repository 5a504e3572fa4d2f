//! A completion's payload, in a form that the compiler can keep in registers.
//!
//! Dropping a [`Payload`] takes its address. One such drop, even on a path that only a panic
//! takes, puts the whole completion on the stack, with every field computed whether it is read or
//! not. Here the drop is a single call that takes the payload's words by value.
#![allow(unsafe_code)]

use crate::Payload;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::{fmt, ptr};

/// Any bytes, with their provenance.
type Word = MaybeUninit<*const ()>;

/// Owns a [`Payload`].
#[repr(C)]
pub(super) struct Held(Word, Word, Word, Word);

const _: () = assert!(align_of::<Held>() == align_of::<Payload>());

// SAFETY: it is a payload, which is `Send` and `Sync`.
unsafe impl Send for Held where Payload: Send {}
// SAFETY: as above.
unsafe impl Sync for Held where Payload: Sync {}

impl Held {
    #[inline(always)]
    pub(super) fn new(payload: Payload) -> Self {
        // SAFETY: words hold any bytes.
        unsafe { mem::transmute::<Payload, Self>(payload) }
    }

    #[inline(always)]
    pub(super) fn into_inner(self) -> Payload {
        // SAFETY: the words came from a payload, and are not dropped here.
        unsafe { mem::transmute::<Self, Payload>(self) }
    }

    /// The same payload, moved word by word.
    #[inline(always)]
    pub(super) fn moved(self) -> Self {
        let old = ManuallyDrop::new(self);
        Self(old.0, old.1, old.2, old.3)
    }
}

impl Deref for Held {
    type Target = Payload;

    #[inline(always)]
    fn deref(&self) -> &Payload {
        // SAFETY: the words are a payload, and as aligned.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(**self, Payload::None) {
            // SAFETY: this is the last use of the words.
            unsafe { drop_words(self.0, self.1, self.2, self.3) }
        }
    }
}

/// # Safety
///
/// The words are those of a [`Held`] that is not used again.
#[inline(never)]
unsafe fn drop_words(a: Word, b: Word, c: Word, d: Word) {
    let held = ManuallyDrop::new(Held(a, b, c, d));
    // SAFETY: `held` drops nothing, so either arm is the payload's only owner.
    unsafe {
        match &**held {
            Payload::Buffer(buffer) => drop(ptr::read(buffer)),
            _ => drop_other(a, b, c, d),
        }
    }
}

/// Apart, so that a buffer's drop needs no stack frame. Its contract is that of [`drop_words`].
#[inline(never)]
unsafe fn drop_other(a: Word, b: Word, c: Word, d: Word) {
    drop(Held(a, b, c, d).into_inner());
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Payload::fmt(self, f)
    }
}
