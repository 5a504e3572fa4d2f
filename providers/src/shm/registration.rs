#![allow(unsafe_code)]

use super::context::ProtectionDomain;
use super::host::Host;
use super::layout::FOREIGN;
use super::qp::stuck_sender;
use super::{arena, lock};
use crate::contract::{self, Access, LocalKey, RemoteKey, Result, downcast};
use crate::soft::{Admission, Use, window_is_bound};
use std::sync::Arc;

pub(super) struct Registration {
    host: Arc<Host>,
    domain: u32,
    memory: Admission,
    keys: (LocalKey, RemoteKey),
    /// A peer never left it when its rights changed, so its memory is never known to be free.
    is_stuck: bool,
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
        let memory = Admission::new(&host.quota, start, length, access)?;
        let place = arena::locate(start.addr(), length).unwrap_or(FOREIGN);
        let keys = lock(&host.keys).0.issue(&host.device.keys, domain, access, memory.range, place);
        Ok(Self { host: host.clone(), domain, memory, keys, is_stuck: false })
    }

    fn end(&mut self) -> Result<()> {
        let host = &self.host;
        host.check_process("dereg_mr")?;
        let Some(_ticket) = self.memory.end() else { return Ok(()) };
        let (key, table) = (self.keys.0, &host.device.keys);
        let (uses, has_window) = {
            let (keys, windows) = &mut *lock(&host.keys);
            table.entry(key.0).revoke();
            keys.recycle(key.0);
            (self.uses(), windows.is_any_bound_to(table, key))
        };
        self.await_users("dereg_mr", self.domain, uses)?;
        if self.is_stuck {
            Err(stuck_sender("dereg_mr"))
        } else if has_window {
            Err(window_is_bound("dereg_mr"))
        } else {
            Ok(())
        }
    }

    /// Whether a peer has used it, whether a receive has, and their one queue pair.
    fn uses(&self) -> ([bool; 2], Option<u32>) {
        let entry = self.host.device.keys.entry(self.keys.0.0);
        ([Use::Peer, Use::Receive].map(|by| entry.was_used(by)), entry.only_user())
    }

    fn await_users(
        &self,
        verb: &'static str,
        domain: u32,
        ([lent, received], only): ([bool; 2], Option<u32>),
    ) -> Result<()> {
        let is_unused = !lent && !received || self.host.await_senders(domain, only, received);
        if is_unused { Ok(()) } else { Err(stuck_sender(verb)) }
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

    unsafe fn reregister(
        &mut self,
        pd: &dyn contract::ProtectionDomain,
        access: Access,
    ) -> Result<()> {
        const VERB: &str = "rereg_mr";
        self.host.check_process(VERB)?;
        let domain = downcast::<ProtectionDomain>(VERB, pd)?.id;
        self.memory.check(VERB, access)?;
        {
            let ((keys, windows), table) = (&mut *lock(&self.host.keys), &self.host.device.keys);
            if windows.is_any_bound_to(table, self.keys.0) {
                return Err(window_is_bound(VERB));
            }
            keys.reissue(table, self.keys.0, domain, access);
        }
        let last = std::mem::replace(&mut self.domain, domain);
        self.await_users(VERB, last, self.uses()).inspect_err(|_| self.is_stuck = true)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
