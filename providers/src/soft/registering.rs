//! The checks of memory that is being registered.
#![allow(unsafe_code)]

use super::{Object, Quota, Ticket};
use crate::contract::{Access, Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use std::ptr;

/// Memory that has passed the checks, and its place among the device's registrations.
pub(crate) struct Admission {
    /// Its address and its length.
    pub(crate) range: (u64, u64),
    /// `None` once the registration has ended.
    ticket: Option<Ticket>,
}

impl Admission {
    pub(crate) fn new(
        quota: &Quota,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let ticket = Some(quota.take("reg_mr", Object::Registration)?);
        let admission = Self { range: (start.expose_provenance() as u64, length as u64), ticket };
        admission.check("reg_mr", access)?;
        Ok(admission)
    }

    /// Checks that the memory can have these rights.
    pub(crate) fn check(&self, verb: &'static str, access: Access) -> Result<()> {
        check_access(verb, access)?;
        let start = ptr::with_exposed_provenance_mut(self.range.0 as usize);
        fault_in(verb, start, self.range.1 as usize, access)
    }

    /// Gives up its place, unless it has already.
    pub(crate) fn end(&mut self) -> Option<Ticket> {
        self.ticket.take()
    }
}

pub(crate) fn window_is_bound(verb: &'static str) -> Error {
    let explanation = "a memory window is bound to the registration; invalidate or drop it first";
    Error::os(verb, Errno::BUSY).explain(ErrorKind::InvalidState, explanation)
}

fn check_access(verb: &'static str, access: Access) -> Result<()> {
    if access.contains(Access::FLUSH_PERSISTENT) {
        let message = "access has FLUSH_PERSISTENT, but the device knows no persistent memory";
        return Err(Error::new(ErrorKind::InvalidArgument, verb, message));
    }
    Ok(())
}

/// Does what pinning would: finds memory that is missing or read-only now, not in a later copy.
fn fault_in(verb: &'static str, start: *mut u8, length: usize, access: Access) -> Result<()> {
    let advice = if access.contains(Access::LOCAL_WRITE) {
        Advice::LinuxPopulateWrite
    } else {
        Advice::LinuxPopulateRead
    };
    let skipped = start.addr() % crate::os::page_size();
    let first_page = start.wrapping_sub(skipped).cast();
    // SAFETY: this advice changes no byte.
    let populate = |length| unsafe { madvise(first_page, length, advice) };
    let span = length.saturating_add(skipped);
    // SAFETY: with this flag, Linux only checks the range.
    let is_mapped = || unsafe { msync(first_page, span, MsyncFlags::ASYNC) }.is_ok();
    match populate(span) {
        // Before Linux 5.14 the advice is unknown, even for no bytes.
        Err(Errno::INVAL) if populate(0).is_err() => Ok(()),
        // It is also the answer for a hole in the range.
        Err(Errno::NOMEM) if is_mapped() => Err(Error::os(verb, Errno::NOMEM)
            .context(format_args!("there is no memory to back {length} bytes"))),
        Err(_) => Err(Error::os(verb, Errno::FAULT).explain(
            ErrorKind::InvalidArgument,
            format_args!("the {length} bytes at {start:p} are partly unmapped, or read-only though access has LOCAL_WRITE"),
        )),
        Ok(()) => Ok(()),
    }
}
