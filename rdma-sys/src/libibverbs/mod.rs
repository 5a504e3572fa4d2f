//! The layouts and values of libibverbs' public header, for whoever calls that library or stands in
//! for it. Fields keep their C names.
#![allow(unsafe_code, missing_docs)]

mod declare;
pub(crate) mod device;
pub(crate) mod queues;
pub(crate) mod work;

pub use declare::{Gid, Operands};
pub use {device::*, queues::*, work::*};

/// A pointer to a function, or to something that only one side looks at.
pub type Opaque = *const std::ffi::c_void;

/// The types of the pointers that lead from a struct to other objects.
///
/// # Safety
///
/// Each but `Piece` has the layout of a pointer, and null is one of its values.
pub unsafe trait Pointers: Copy {
    type Device: Copy;
    type Pd: Copy;
    type Mr: Copy;
    type Mw: Copy;
    type Ah: Copy;
    type Channel: Copy;
    type Cq: Copy;
    type Srq: Copy;
    /// What a scatter list is made of.
    type Piece: Copy;
}

/// Plain pointers, as a caller of the library has them.
#[derive(Clone, Copy)]
pub enum Plain {}

// SAFETY: they are pointers.
unsafe impl Pointers for Plain {
    type Device = *mut Device;
    type Pd = *mut Pd;
    type Mr = *mut Mr;
    type Mw = *mut Mw;
    type Ah = *mut Ah;
    type Channel = *mut Channel;
    type Cq = *mut Cq;
    type Srq = *mut Srq;
    type Piece = ();
}
