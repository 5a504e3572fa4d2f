//! Ownership of libibverbs' objects, and its ways of reporting a failure.

use super::{Driver, Library};
use crate::contract::{Error, ErrorKind, Result};
use crate::process::Process;
use nix::errno::Errno;
use rdma_verbs_sys::libibverbs::{self as abi, Opaque};
use rustix::fs::{OFlags, fcntl_setfl};
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, mem, ptr};

/// An open `ibv_context`. A forked child leaves it alone.
pub(super) struct Session {
    pub(super) library: Library,
    pub(super) context: *mut abi::Context,
    pub(super) driver: Driver,
    pub(super) owner: Process,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    /// The library, unless this is a forked child.
    pub(super) fn enter(&self, verb: &'static str) -> Result<&Library> {
        self.owner.check(verb).map(|()| &self.library)
    }

    /// Runs a call that returns 0 for success.
    pub(super) fn call(
        &self,
        verb: &'static str,
        call: impl FnOnce(&Library) -> c_int,
    ) -> Result<()> {
        match call(self.enter(verb)?) {
            0 => Ok(()),
            code => Err(failure(verb, errno_of(code))),
        }
    }

    /// Runs a call that takes an event, and says whether there was one.
    pub(super) fn take(
        &self,
        verb: &'static str,
        call: impl FnOnce(&Library) -> c_int,
    ) -> Result<bool> {
        match self.call(verb, call) {
            Err(error) if error.errno() == libc::EAGAIN => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// The context's own functions, which the header's inline ones call.
    pub(super) fn table(&self) -> &abi::Ops {
        // SAFETY: the context is open, and its table is filled in once.
        unsafe { &(*self.context).ops }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: every object keeps the session, and so is gone or leaked.
        let _ = self.call("close_device", |ibv| unsafe { (ibv.ibv_close_device)(self.context) });
    }
}

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Destroys its object when dropped, except in a forked child.
pub(super) struct Object<T> {
    pub(super) pointer: *mut T,
    pub(super) session: Arc<Session>,
    destroy: Option<Destroy<T>>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    ///
    /// `create` gives null or a new object, which `destroy` takes.
    pub(super) unsafe fn new(
        session: &Arc<Session>,
        verb: &'static str,
        create: impl FnOnce(&Library) -> *mut T,
        destroy: Destroy<T>,
    ) -> Result<Self> {
        let library = session.enter(verb)?;
        let pointer = made(verb, || create(library))?;
        Ok(Self { pointer, session: Arc::clone(session), destroy: Some(destroy) })
    }

    /// Destroys the object, and tells how that went. One that refuses is leaked.
    pub(super) fn destroy(&mut self, verb: &'static str) -> Result<()> {
        let Some(destroy) = self.destroy.take() else { return Ok(()) };
        // SAFETY: this runs once. Events were acknowledged as they were taken, so it cannot hang.
        self.session.call(verb, |_| unsafe { destroy(self.pointer) })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        let _ = self.destroy("destroy");
    }
}

/// Runs a call that returns null for a failure.
pub(super) fn made<T>(verb: &'static str, create: impl FnOnce() -> *mut T) -> Result<*mut T> {
    Errno::clear();
    let pointer = create();
    if pointer.is_null() { Err(failure(verb, errno_of(-1))) } else { Ok(pointer) }
}

/// Plug-ins return an errno, its negative, or -1 with the reason in `errno`.
pub(super) fn errno_of(code: c_int) -> i32 {
    match if code == -1 { Errno::last_raw() } else { code } {
        0 => libc::EIO,
        errno => errno.saturating_abs(),
    }
}

pub(super) fn failure(verb: &'static str, errno: i32) -> Error {
    Error::os(verb, io::Error::from_raw_os_error(errno))
}

/// A slot of one of the context's tables, as the function that it holds.
///
/// # Safety
///
/// `F` is the slot's type.
pub(super) unsafe fn function<F: Copy>(verb: &'static str, slot: Opaque) -> Result<F> {
    const { assert!(size_of::<F>() == size_of::<Opaque>()) };
    if slot.is_null() {
        return Err(Error::new(ErrorKind::Unsupported, verb, "the device's plug-in lacks it"));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&slot) })
}

/// A token as an object's context word. So an event brings it back without any lookup.
pub(super) fn context_word(verb: &'static str, token: u64) -> Result<Opaque> {
    usize::try_from(token).map(ptr::without_provenance).map_err(|_| {
        let message = format_args!("token is {token}, but libibverbs keeps only a pointer's bits");
        Error::new(ErrorKind::LimitExceeded, verb, message)
    })
}

/// libibverbs' event descriptors block, and ours must not.
pub(super) fn stop_blocking(verb: &'static str, fd: BorrowedFd<'_>) -> Result<()> {
    fcntl_setfl(fd, OFlags::NONBLOCK).map_err(|errno| Error::os(verb, errno))
}
