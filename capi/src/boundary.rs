//! C's ways of reporting a failure, and the guard that keeps panics and cancellation apart from it.

use nix::errno::Errno;
use rdma_verbs::{Error, ErrorKind, PostError, Result};
use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::{env, ptr, slice};

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// Whether failures are explained on standard error.
pub fn explains() -> bool {
    static WANTED: LazyLock<bool> = LazyLock::new(|| {
        env::var_os("RDMA_VERBS_LOG").is_some_and(|value| !value.is_empty() && value != "0")
    });
    *WANTED
}

pub fn explain(message: impl Display) {
    if explains() {
        // One write, so that the lines of two threads do not mix.
        let _ = io::stderr().write_all(format!("rdma-verbs: {message}\n").as_bytes());
    }
}

pub fn failure(verb: &'static str, errno: Errno, explanation: impl Display) -> Error {
    Error::os(verb, errno).explain(ErrorKind::Other, explanation)
}

pub fn invalid(verb: &'static str, message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, verb, message)
}

pub fn unsupported(verb: &'static str, what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, verb, format_args!("this library does not support {what}"))
}

/// Refuses the bits of a mask that are not `known`.
pub fn only_bits(verb: &'static str, name: &str, mask: u64, known: u32) -> Result<()> {
    match mask & !u64::from(known) {
        0 => Ok(()),
        others => Err(unsupported(verb, format_args!("the bits {others:#x} of {name}"))),
    }
}

/// Narrows a C argument.
pub fn narrow<T: TryFrom<i64>>(verb: &'static str, name: &str, value: impl Into<i64>) -> Result<T> {
    let value = value.into();
    T::try_from(value).map_err(|_| invalid(verb, format_args!("{name} cannot be {value}")))
}

/// Sets `errno` and returns it.
pub fn set_errno(errno: c_int) -> c_int {
    Errno::set_raw(errno);
    errno
}

/// Runs a control verb. An error is an errno, and is in `errno` too.
///
/// Cancelling a thread unwinds it, which Rust's frames do not allow, so that has to wait.
pub fn guard<T>(verb: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let explained = || verb().inspect_err(|error| explain(error)).map_err(|error| error.errno());
    let outcome = catch_unwind(AssertUnwindSafe(explained)).unwrap_or(Err(libc::EIO));
    pthread_setcancelstate(state, &mut 0);
    outcome.map_err(set_errno)
}

/// Runs a verb of the data path, at no cost unless it panics.
#[inline(always)]
pub fn guard_data_path(after_panic: c_int, verb: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(verb)).unwrap_or(after_panic)
}

/// The errno of a refused post.
#[cold]
pub fn refusal(error: PostError) -> c_int {
    // Programs post until the queue is full, so that is no news and has to be quick.
    if let PostError::QueueFull { .. } = error {
        return set_errno(libc::ENOMEM);
    }
    zero_or_errno(|| Err(error.into()))
}

pub fn zero_or_errno(verb: impl FnOnce() -> Result<()>) -> c_int {
    guard(verb).err().unwrap_or(0)
}

pub fn zero_or_minus_one(verb: impl FnOnce() -> Result<()>) -> c_int {
    guard(verb).map_or(-1, |()| 0)
}

pub fn or_null<T>(verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(verb).unwrap_or(ptr::null_mut())
}

/// A C array, whose pointer may be null if it is empty.
///
/// # Safety
///
/// `start` points to `count` values that stay unchanged while the result is in use.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

/// Gives C a list that ends in null and that `free` releases, and its length.
pub fn null_terminated<T>(items: &[*mut T], count: Option<&mut c_int>) -> Result<*mut *mut T> {
    // SAFETY: it takes any sizes.
    let list = unsafe { libc::calloc(items.len() + 1, size_of::<*mut T>()) }.cast::<*mut T>();
    if list.is_null() {
        return Err(Error::os("calloc", Errno::ENOMEM));
    }
    // SAFETY: the new block has room for them.
    unsafe { list.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    if let Some(count) = count {
        *count = items.len() as c_int;
    }
    Ok(list)
}

/// Fills a struct of the caller's, whose header may be older or newer than ours.
///
/// # Safety
///
/// `to` has room for `size` bytes.
pub unsafe fn write_sized<T>(value: &T, to: *mut u8, size: usize) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        to.write_bytes(0, size);
        to.copy_from_nonoverlapping(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

/// Fills a C string's array, and cuts off what does not fit.
pub fn text<const N: usize>(text: &str) -> [u8; N] {
    let (mut array, length) = ([0; N], text.len().min(N - 1));
    array[..length].copy_from_slice(&text.as_bytes()[..length]);
    array
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_errno() {
        assert_eq!(zero_or_minus_one(|| panic!("a bug")), -1);
        assert_eq!(Errno::last(), Errno::EIO);
        assert_eq!(guard_data_path(-7, || panic!("a bug")), -7);
    }
}
