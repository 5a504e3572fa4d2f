//! Keys and rights. The table is plain atomics, so it may lie in memory that peers read.
//!
//! A key is a slot, a generation and one bit that tells a remote key from a local one.

use crate::contract::{Access, LocalKey, RemoteKey, Sge};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

const SLOT_SHIFT: u32 = 14;
const GENERATIONS: u32 = (1 << (SLOT_SHIFT - 1)) - 1;
const REMOTE: u32 = 1;
pub(super) const SLOTS: usize = 1 << (u32::BITS - SLOT_SHIFT);

/// What a key allows: [`Access`], and reading by the local device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rights(u32);

impl Rights {
    pub(crate) const LOCAL_READ: Self = Self(1 << 31);
    pub(crate) const LOCAL_WRITE: Self = Self(Access::LOCAL_WRITE.bits());
    pub(crate) const REMOTE_WRITE: Self = Self(Access::REMOTE_WRITE.bits());
    pub(crate) const REMOTE_READ: Self = Self(Access::REMOTE_READ.bits());
    pub(crate) const REMOTE_ATOMIC: Self = Self(Access::REMOTE_ATOMIC.bits());

    pub(crate) const fn bits(self) -> u32 {
        self.0
    }

    /// A local key carries only the local rights, and a remote key only the remote ones.
    fn through(key: u32, access: u32) -> Self {
        let local = Self::LOCAL_READ.0 | Self::LOCAL_WRITE.0;
        Self(access & if key & REMOTE == 0 { local } else { !local })
    }
}

/// A kind of user that may act on what it once read from an entry, so that ending the
/// registration has to deal with it.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Peer = 1,
    Receive = 2,
}

/// One registration. All zeros is a free slot.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct KeyEntry {
    /// The local key in the low half. The whole is never used twice.
    serial: AtomicU64,
    start: AtomicU64,
    length: AtomicU64,
    place: AtomicU64,
    domain: AtomicU32,
    access: AtomicU32,
    uses: AtomicU32,
}

/// A copy of an entry, as one key sees it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    pub(crate) serial: u64,
    pub(crate) start: u64,
    pub(crate) length: u64,
    /// The provider's own note of where the memory is.
    pub(crate) place: u64,
    pub(crate) rights: Rights,
}

impl Grant {
    /// Whether it gives `needed` over all of a range. No sum here can wrap.
    #[inline(always)]
    pub(crate) fn allows(&self, needed: Rights, address: u64, length: u32) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.rights.0 & needed.0 != 0
            && offset <= self.length
            && u64::from(length) <= self.length - offset
    }
}

impl KeyEntry {
    /// Whether it still is the registration that a grant was copied from.
    #[inline(always)]
    pub(crate) fn is(&self, serial: u64) -> bool {
        self.serial.load(Ordering::Relaxed) == serial
    }

    #[inline(always)]
    pub(crate) fn was_used(&self, by: Use) -> bool {
        self.uses.load(Ordering::Relaxed) & by as u32 != 0
    }

    /// With the fence in [`Self::revoke`]: either this is seen there, or the revocation is seen
    /// by whatever reads the entry next.
    #[cold]
    pub(crate) fn note_use(&self, by: Use) {
        self.uses.fetch_or(by as u32, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Makes the keys invalid. Ask [`Self::was_used`] afterwards.
    pub(crate) fn revoke(&self) {
        self.serial.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// What `key` gives in `domain`. A registration that ends meanwhile may give a mixed answer.
    #[inline(always)]
    fn glance(&self, key: u32, domain: u32) -> Option<Grant> {
        let serial = self.serial.load(Ordering::Acquire);
        (serial != 0
            && serial as u32 == key & !REMOTE
            && self.domain.load(Ordering::Relaxed) == domain)
            .then(|| Grant {
                serial,
                start: self.start.load(Ordering::Relaxed),
                length: self.length.load(Ordering::Relaxed),
                place: self.place.load(Ordering::Relaxed),
                rights: Rights::through(key, self.access.load(Ordering::Relaxed)),
            })
    }

    /// Like [`Self::glance`], for a peer that keeps the answer: it is whole, and its use is noted.
    pub(crate) fn lend(&self, key: u32, domain: u32) -> Option<Grant> {
        let grant = self.glance(key, domain)?;
        self.note_use(Use::Peer);
        self.is(grant.serial).then_some(grant)
    }
}

/// Every key's entry. Any 32-bit value names a slot, so a lookup needs no bounds check.
#[repr(C)]
pub(crate) struct KeyTable([KeyEntry; SLOTS]);

impl KeyTable {
    #[inline(always)]
    pub(crate) fn entry(&self, key: u32) -> &KeyEntry {
        &self.0[Self::slot(key)]
    }

    /// A number that differs between registrations that stand at the same time.
    #[inline(always)]
    pub(crate) fn slot(key: u32) -> usize {
        (key >> SLOT_SHIFT) as usize
    }
}

/// The grant of the key that a queue used last, which is most often the one that it uses next.
#[derive(Default)]
pub(crate) struct Recent {
    pub(crate) key: u32,
    pub(crate) grant: Grant,
}

impl Recent {
    /// Whether this is the grant of `key`, and its registration still stands.
    #[inline(always)]
    pub(crate) fn is_for(&self, table: &KeyTable, key: u32) -> bool {
        self.key == key && table.entry(key).is(self.grant.serial)
    }

    /// Whether this grant is the piece's and gives `needed` over it. If not, ask [`Self::look_up`].
    #[inline(always)]
    pub(crate) fn covers(&self, table: &KeyTable, needed: Rights, piece: Sge) -> bool {
        self.is_for(table, piece.key.0) && self.grant.allows(needed, piece.address, piece.length)
    }

    /// Whether the piece's key gives `needed` over it. An empty piece needs no key.
    #[inline]
    pub(crate) fn look_up(
        &mut self,
        table: &KeyTable,
        domain: u32,
        needed: Rights,
        piece: Sge,
    ) -> bool {
        let key = piece.key.0;
        *self = Self { key, grant: table.entry(key).glance(key, domain).unwrap_or_default() };
        self.grant.allows(needed, piece.address, piece.length) || piece.length == 0
    }
}

/// Hands out a table's slots, the longest unused first, so that a stale key stays invalid.
pub(crate) struct KeyAllocator {
    freed: VecDeque<u32>,
    fresh: u32,
    issued: u32,
}

impl KeyAllocator {
    /// `seed` keeps the keys of two devices apart.
    pub(crate) fn new(seed: u32) -> Self {
        Self { freed: VecDeque::new(), fresh: 0, issued: seed }
    }

    /// The caller keeps the number of live keys within the table's size.
    pub(crate) fn issue(
        &mut self,
        table: &KeyTable,
        domain: u32,
        access: Access,
        (start, length): (u64, u64),
        place: u64,
    ) -> (LocalKey, RemoteKey) {
        let slot = self.freed.pop_front().unwrap_or_else(|| {
            self.fresh += 1;
            self.fresh - 1
        });
        self.issued = self.issued.wrapping_add(1);
        let key = slot << SLOT_SHIFT | (self.issued % GENERATIONS + 1) << 1;
        let entry = table.entry(key);
        entry.uses.store(0, Ordering::Relaxed);
        entry.start.store(start, Ordering::Relaxed);
        entry.length.store(length, Ordering::Relaxed);
        entry.place.store(place, Ordering::Relaxed);
        entry.domain.store(domain, Ordering::Relaxed);
        entry.access.store(access.bits() | Rights::LOCAL_READ.0, Ordering::Relaxed);
        entry.serial.store(u64::from(self.issued) << 32 | u64::from(key), Ordering::Release);
        (LocalKey(key), RemoteKey(key | REMOTE))
    }

    /// Takes back the slot of a key that has been revoked.
    pub(crate) fn recycle(&mut self, key: LocalKey) {
        self.freed.push_back(key.0 >> SLOT_SHIFT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_wraps_is_refused() {
        let grant =
            Grant { start: 4096, length: 100, rights: Rights::REMOTE_WRITE, ..Grant::default() };
        let allows = |address, length| grant.allows(Rights::REMOTE_WRITE, address, length);
        assert!(allows(4096, 100) && allows(4195, 1));
        assert!(
            !allows(4095, 2)
                && !allows(4196, 1)
                && !allows(u64::MAX - 3, 4104)
                && !allows(4097, u32::MAX)
        );
        assert!(!grant.allows(Rights::REMOTE_READ, 4096, 1));
    }

    #[test]
    fn each_key_carries_only_its_own_rights() {
        let all = (Access::REMOTE_ALL | Access::LOCAL_WRITE).bits() | Rights::LOCAL_READ.0;
        assert_eq!(Rights::through(2, all).0, Rights::LOCAL_READ.0 | Rights::LOCAL_WRITE.0);
        assert_eq!(Rights::through(3, all).0, Access::REMOTE_ALL.bits());
    }
}
