//! Memory windows: the rules for binding and invalidating them.
//!
//! A window is bound exactly while its entry in the key table stands, so that a peer can
//! invalidate it there.

use super::keys::{ANY_QP, Terms};
use super::{KeyAllocator, KeyTable, Rights, Use};
use crate::contract::{Access, Binding, LocalKey, RemoteKey, WindowType};
use std::collections::HashMap;

/// The bits of a window's key that a binding chooses.
const TAG: u32 = 0xff;

struct Window {
    kind: WindowType,
    domain: u32,
    key: u32,
    /// What its last binding named.
    region: LocalKey,
    qp_number: u32,
}

/// Peers of this protection domain may still be using rights that have just been taken away.
#[must_use]
pub(crate) struct Revoked(pub(crate) Option<u32>);

/// The request breaks a rule, and has changed nothing.
pub(crate) struct Refused;

/// A context's windows, by the bits of their keys that never change.
#[derive(Default)]
pub(crate) struct Windows(HashMap<u32, Window>);

impl Window {
    fn is_bound(&self, table: &KeyTable) -> bool {
        table.entry(self.key).stands()
    }

    fn unbind(&self, table: &KeyTable) -> Revoked {
        let entry = table.entry(self.key);
        entry.revoke();
        Revoked(entry.was_used(Use::Peer).then_some(self.domain))
    }
}

impl Windows {
    /// The caller keeps the number of live keys within the table's size.
    pub(crate) fn add(
        &mut self,
        keys: &mut KeyAllocator,
        kind: WindowType,
        domain: u32,
    ) -> RemoteKey {
        let key = keys.reserve_window();
        let window = Window { kind, domain, key, region: LocalKey::default(), qp_number: ANY_QP };
        self.0.insert(key & !TAG, window);
        RemoteKey(key)
    }

    pub(crate) fn remove(
        &mut self,
        keys: &mut KeyAllocator,
        table: &KeyTable,
        key: RemoteKey,
    ) -> Revoked {
        let Some(window) = self.0.remove(&(key.0 & !TAG)) else { return Revoked(None) };
        keys.recycle(key.0);
        window.unbind(table)
    }

    /// Carries out a bind request of a queue pair.
    pub(crate) fn bind(
        &mut self,
        keys: &mut KeyAllocator,
        table: &KeyTable,
        (domain, qp_number): (u32, u32),
        binding: &Binding,
    ) -> Result<Revoked, Refused> {
        let window = self.find(domain, binding.window)?;
        let is_allowed = match window.kind {
            WindowType::One => !binding.access.contains(Access::ZERO_BASED),
            WindowType::Two => binding.length > 0 && !window.is_bound(table),
        };
        if !is_allowed {
            return Err(Refused);
        }
        let qp_number = if window.kind == WindowType::Two { qp_number } else { ANY_QP };
        let terms = (binding.length > 0).then(|| terms(table, domain, qp_number, binding));
        let terms = terms.transpose()?;
        let revoked = window.unbind(table);
        window.key = window.key & !TAG | binding.new_key.0 & TAG;
        (window.region, window.qp_number) = (binding.region, qp_number);
        terms.inspect(|terms| keys.publish(table, window.key, terms));
        Ok(revoked)
    }

    /// Carries out a local invalidate request.
    pub(crate) fn invalidate(
        &mut self,
        table: &KeyTable,
        domain: u32,
        key: RemoteKey,
    ) -> Result<Revoked, Refused> {
        let window = self.find(domain, key)?;
        let is_allowed = window.kind == WindowType::Two && window.key == key.0;
        is_allowed.then(|| window.unbind(table)).ok_or(Refused)
    }

    /// Frees the type 2 windows of a queue pair whose peer has been shut out, as its number may
    /// go to another.
    pub(crate) fn leave(&self, table: &KeyTable, qp_number: u32) {
        let own = self.0.values().filter(|window| window.qp_number == qp_number);
        own.for_each(|window| _ = window.unbind(table));
    }

    pub(crate) fn is_any_bound_to(&self, table: &KeyTable, region: LocalKey) -> bool {
        self.0.values().any(|window| window.region == region && window.is_bound(table))
    }

    fn find(&mut self, domain: u32, key: RemoteKey) -> Result<&mut Window, Refused> {
        self.0.get_mut(&(key.0 & !TAG)).filter(|window| window.domain == domain).ok_or(Refused)
    }
}

/// What a binding grants, if its registration allows it.
fn terms(
    table: &KeyTable,
    domain: u32,
    qp_number: u32,
    binding: &Binding,
) -> Result<Terms, Refused> {
    let entry = table.entry(binding.region.0);
    let region = entry.glance(binding.region.0, domain).ok_or(Refused)?;
    let mut access = binding.access & Access::REMOTE_ALL;
    let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    let needed = if writes { Rights::LOCAL_WRITE } else { Rights::LOCAL_READ };
    if !entry.takes_windows() || !region.spans(needed, binding.address, binding.length) {
        return Err(Refused);
    }
    // The registration then waits for peers when it ends, however this window was revoked.
    entry.note_use(Use::Peer, ANY_QP);
    let start = if binding.access.contains(Access::ZERO_BASED) { 0 } else { binding.address };
    let bias = binding.address - start;
    if !bias.is_multiple_of(8) {
        // No address that a peer may give for an atomic is an aligned word here.
        access -= Access::REMOTE_ATOMIC;
    }
    Ok(Terms {
        domain,
        qp_number,
        rights: Rights::of_window(access),
        start,
        length: binding.length,
        bias,
        place: region.place.saturating_add(binding.address - region.start),
    })
}
