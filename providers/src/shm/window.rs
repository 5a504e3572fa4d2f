//! Memory windows, and the requests that bind and invalidate them.

use super::host::Host;
use super::lock;
use super::peer::Stop;
use super::qp::Qp;
use crate::contract::{self, Binding, RemoteKey, Result, WindowType};
use crate::soft::{Object, Refused, Revoked, Ticket, Violation};
use std::sync::Arc;

pub(super) struct Window {
    host: Arc<Host>,
    first_key: RemoteKey,
    _ticket: Ticket,
}

impl Window {
    pub(super) fn new(host: &Arc<Host>, domain: u32, kind: WindowType) -> Result<Self> {
        host.check_process("alloc_mw")?;
        let _ticket = host.quota.take("alloc_mw", Object::Window)?;
        let (keys, windows) = &mut *lock(&host.keys);
        Ok(Self { host: host.clone(), first_key: windows.add(keys, kind, domain), _ticket })
    }
}

impl contract::Window for Window {
    fn first_key(&self) -> RemoteKey {
        self.first_key
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if self.host.check_process("dealloc_mw").is_ok() {
            let revoked = {
                let (keys, windows) = &mut *lock(&self.host.keys);
                windows.remove(keys, &self.host.device.keys, self.first_key)
            };
            // If a peer is stuck, ending the registration finds that out.
            self.host.enforce(revoked);
        }
    }
}

impl Host {
    /// Whether every peer has stopped using the rights.
    fn enforce(&self, revoked: Revoked) -> bool {
        revoked.0.is_none_or(|domain| self.await_senders(domain, None, false))
    }
}

impl Qp {
    pub(super) fn bind(&self, binding: &Binding) -> Result<(), Stop> {
        let outcome = {
            let (keys, windows) = &mut *lock(&self.host.keys);
            windows.bind(keys, self.keys(), (self.domain, self.number), binding)
        };
        self.conclude(outcome, Violation::Binding)
    }

    pub(super) fn invalidate(&self, key: RemoteKey) -> Result<(), Stop> {
        let outcome = lock(&self.host.keys).1.invalidate(self.keys(), self.domain, key);
        self.conclude(outcome, Violation::Invalidation)
    }

    fn conclude(
        &self,
        outcome: Result<Revoked, Refused>,
        violation: Violation,
    ) -> Result<(), Stop> {
        let is_done = outcome.is_ok_and(|revoked| self.host.enforce(revoked));
        if is_done { Ok(()) } else { Err(Stop::Broke(violation)) }
    }
}
