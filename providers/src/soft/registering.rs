//! The checks of memory that is being registered.
#![allow(unsafe_code)]

use crate::contract::{Access, Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

pub(crate) fn window_is_bound(verb: &'static str) -> Error {
    let explanation = "a memory window is bound to the registration; invalidate or drop it first";
    Error::os(verb, Errno::BUSY).explain(ErrorKind::InvalidState, explanation)
}

pub(crate) fn check_access(verb: &'static str, access: Access) -> Result<()> {
    if access.contains(Access::FLUSH_PERSISTENT) {
        let message = "access has FLUSH_PERSISTENT, but the device knows no persistent memory";
        return Err(Error::new(ErrorKind::InvalidArgument, verb, message));
    }
    Ok(())
}

/// Does what pinning would: finds memory that is missing or read-only now, not in a later copy.
pub(crate) fn fault_in(
    verb: &'static str,
    start: *mut u8,
    length: usize,
    access: Access,
) -> Result<()> {
    let advice = if access.contains(Access::LOCAL_WRITE) {
        Advice::LinuxPopulateWrite
    } else {
        Advice::LinuxPopulateRead
    };
    let skipped = start.addr() % crate::os::page_size();
    let first_page = start.wrapping_sub(skipped).cast();
    // SAFETY: this advice changes no byte.
    let populate = |length| unsafe { madvise(first_page, length, advice) };
    match populate(length.saturating_add(skipped)) {
        // Before Linux 5.14 the advice is unknown, even for no bytes.
        Err(Errno::INVAL) if populate(0).is_err() => Ok(()),
        Err(_) => Err(Error::os(verb, Errno::FAULT).explain(
            ErrorKind::InvalidArgument,
            format_args!("the {length} bytes at {start:p} are partly unmapped, or read-only though access has LOCAL_WRITE"),
        )),
        Ok(()) => Ok(()),
    }
}
