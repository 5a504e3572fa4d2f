#![allow(unsafe_code)]

use super::fences::Fences;
use super::host::Host;
use super::layout::{Door, FOREIGN};
use super::qp::{SENDER_TIMEOUT, stuck_sender};
use super::{arena, lock};
use crate::contract::{self, Access, Error, ErrorKind, LocalKey, RemoteKey, Result};
use crate::soft::{Object, Ticket, Use};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use std::sync::Arc;
use std::time::Instant;

pub(super) struct Registration {
    host: Arc<Host>,
    domain: u32,
    keys: (LocalKey, RemoteKey),
    /// `None` once the registration has ended.
    ticket: Option<Ticket>,
}

impl Registration {
    pub(super) fn new(
        host: &Arc<Host>,
        domain: u32,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        host.check_process("reg_mr")?;
        let ticket = host.quota.take("reg_mr", Object::Registration)?;
        fault_in(start, length, access)?;
        let place = arena::locate(start.addr(), length).unwrap_or(FOREIGN);
        let range = (start.expose_provenance() as u64, length as u64);
        let keys = lock(&host.keys).issue(&host.device.keys, domain, access, range, place);
        Ok(Self { host: host.clone(), domain, keys, ticket: Some(ticket) })
    }

    fn end(&mut self) -> Result<()> {
        let host = &self.host;
        host.check_process("dereg_mr")?;
        let Some(_ticket) = self.ticket.take() else { return Ok(()) };
        let entry = host.device.keys.entry(self.keys.0.0);
        entry.revoke();
        let (lent, received) = (entry.was_used(Use::Peer), entry.was_used(Use::Receive));
        lock(&host.keys).recycle(self.keys.0);
        if !lent && !received {
            return Ok(());
        }
        let qps = host.qps(|qp| qp.domain == self.domain);
        for qp in qps.iter().filter(|qp| received && qp.recv.has_outstanding()) {
            qp.block.change_door(|door| Some(door.with(Door::STRICT)));
        }
        Fences::heavy();
        let deadline = Instant::now() + SENDER_TIMEOUT;
        if qps.iter().all(|qp| qp.await_sender(deadline)) {
            Ok(())
        } else {
            Err(stuck_sender("dereg_mr"))
        }
    }
}

/// Does what pinning would: finds memory that is missing or read-only now, not in a later copy.
fn fault_in(start: *mut u8, length: usize, access: Access) -> Result<()> {
    let advice = if access.contains(Access::LOCAL_WRITE) {
        Advice::LinuxPopulateWrite
    } else {
        Advice::LinuxPopulateRead
    };
    // SAFETY: it only reads a value.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let skipped = start.addr() % page_size;
    let first_page = start.wrapping_sub(skipped).cast();
    // SAFETY: this advice changes no byte.
    let populate = |length| unsafe { madvise(first_page, length, advice) };
    match populate(length.saturating_add(skipped)) {
        // Before Linux 5.14 the advice is unknown, even for no bytes.
        Err(Errno::INVAL) if populate(0).is_err() => Ok(()),
        Err(_) => Err(Error::os("reg_mr", Errno::FAULT).explain(
            ErrorKind::InvalidArgument,
            format_args!("the {length} bytes at {start:p} are partly unmapped, or read-only though access has LOCAL_WRITE"),
        )),
        Ok(()) => Ok(()),
    }
}

impl contract::Registration for Registration {
    fn local_key(&self) -> LocalKey {
        self.keys.0
    }

    fn remote_key(&self) -> RemoteKey {
        self.keys.1
    }

    fn deregister(mut self: Box<Self>) -> Result<()> {
        self.end()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
