//! Keys and rights. The table is plain atomics, so it may lie in memory that peers read.
//!
//! A key is a slot, a generation and one bit that tells a remote key from a local one. Another
//! bit marks a window's key, which is always remote and whose low 8 bits are the program's choice.

use crate::contract::{Access, LocalKey, Placement, RemoteKey, Sge};
use fnv::FnvHashSet;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

const SLOT_SHIFT: u32 = 14;
const WINDOW: u32 = 1 << (SLOT_SHIFT - 1);
const GENERATIONS: u32 = WINDOW / 2 - 1;
const REMOTE: u32 = 1;
pub(super) const SLOTS: usize = 1 << (u32::BITS - SLOT_SHIFT);
/// The queue pair number of an entry that serves them all.
pub(super) const ANY_QP: u32 = 0;

/// What a key allows: [`Access`], and reading by the local device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rights(u32);

impl Rights {
    pub(crate) const LOCAL_READ: Self = Self(1 << 31);
    pub(crate) const LOCAL_WRITE: Self = Self(Access::LOCAL_WRITE.bits());
    pub(crate) const REMOTE_WRITE: Self = Self(Access::REMOTE_WRITE.bits());
    pub(crate) const REMOTE_READ: Self = Self(Access::REMOTE_READ.bits());
    pub(crate) const REMOTE_ATOMIC: Self = Self(Access::REMOTE_ATOMIC.bits());

    pub(crate) fn to_flush(placement: Placement) -> Self {
        Self(match placement {
            Placement::Global => Access::FLUSH_GLOBAL.bits(),
            Placement::Persistent => Access::FLUSH_PERSISTENT.bits(),
        })
    }

    pub(super) fn of_window(access: Access) -> Self {
        Self(access.bits())
    }

    fn of_registration(access: Access) -> Self {
        Self(access.bits() | Self::LOCAL_READ.0)
    }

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

/// Above its kinds of [`Use`], an entry notes the number of the one queue pair that they came by.
const USER_SHIFT: u32 = 8;
/// They came by several.
const MANY_USERS: u32 = 4;

/// One registration or window. All zeros is a free slot.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct KeyEntry {
    /// The low 16 bits of the local key, whose others the slot tells, below a count that never wraps.
    serial: AtomicU64,
    start: AtomicU64,
    length: AtomicU64,
    place: AtomicU64,
    bias: AtomicU64,
    qp_number: AtomicU32,
    domain: AtomicU32,
    access: AtomicU32,
    uses: AtomicU32,
}

/// What an entry is to hold.
pub(super) struct Terms {
    pub(super) domain: u32,
    pub(super) qp_number: u32,
    pub(super) rights: Rights,
    pub(super) start: u64,
    pub(super) length: u64,
    /// What turns the addresses that requests give into the owner's own.
    pub(super) bias: u64,
    pub(super) place: u64,
}

/// The queue pair that a peer's request comes in by.
#[derive(Clone, Copy)]
pub(crate) struct Visitor {
    pub(crate) qp_number: u32,
    pub(crate) domain: u32,
    /// The domain of its receives, which a shared receive queue has for itself.
    pub(crate) recv_domain: u32,
}

/// A copy of an entry, as one key sees it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    pub(crate) serial: u64,
    pub(crate) start: u64,
    pub(crate) length: u64,
    /// The provider's own note of where the memory is: an offset, or `u64::MAX`.
    pub(crate) place: u64,
    pub(crate) rights: Rights,
}

impl Grant {
    /// Whether it gives `needed` over all of a range. No sum here can wrap.
    #[inline(always)]
    pub(crate) fn allows(&self, needed: Rights, address: u64, length: u32) -> bool {
        self.spans(needed, address, length.into())
    }

    #[inline(always)]
    pub(super) fn spans(&self, needed: Rights, address: u64, length: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.rights.0 & needed.0 != 0 && offset <= self.length && length <= self.length - offset
    }
}

impl KeyEntry {
    /// Whether it still is the registration that a grant was copied from.
    #[inline(always)]
    pub(crate) fn is(&self, serial: u64) -> bool {
        self.serial.load(Ordering::Relaxed) == serial
    }

    pub(super) fn stands(&self) -> bool {
        !self.is(0)
    }

    pub(super) fn takes_windows(&self) -> bool {
        self.access.load(Ordering::Relaxed) & Access::WINDOW_BIND.bits() != 0
    }

    #[inline(always)]
    pub(crate) fn was_used(&self, by: Use) -> bool {
        self.uses.load(Ordering::Relaxed) & by as u32 != 0
    }

    /// The queue pair that every use has come by, if there is just one.
    pub(crate) fn only_user(&self) -> Option<u32> {
        let uses = self.uses.load(Ordering::Relaxed);
        (uses & MANY_USERS == 0).then_some(uses >> USER_SHIFT)
    }

    /// Whether [`Self::note_use`] would add nothing.
    #[inline(always)]
    pub(crate) fn has_noted(&self, by: Use, qp_number: u32) -> bool {
        self.was_used(by) && self.only_user().is_none_or(|user| user == qp_number)
    }

    /// With the fence in [`Self::revoke`]: either this is seen there, or the revocation is seen
    /// by whatever reads the entry next.
    #[cold]
    pub(crate) fn note_use(&self, by: Use, qp_number: u32) {
        self.uses.update(Ordering::Relaxed, Ordering::Relaxed, |uses| {
            let is_alone = qp_number != ANY_QP && [0, qp_number].contains(&(uses >> USER_SHIFT));
            uses | by as u32 | if is_alone { qp_number << USER_SHIFT } else { MANY_USERS }
        });
        fence(Ordering::SeqCst);
    }

    /// Makes the keys invalid. Ask [`Self::was_used`] afterwards.
    pub(crate) fn revoke(&self) {
        self.serial.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// What a registration's `key` gives in `domain`. One that ends meanwhile may give a mixed answer.
    #[inline(always)]
    pub(super) fn glance(&self, key: u32, domain: u32) -> Option<Grant> {
        self.read(key & !REMOTE, key, domain)
    }

    #[inline(always)]
    fn read(&self, name: u32, key: u32, domain: u32) -> Option<Grant> {
        let serial = self.serial.load(Ordering::Acquire);
        (serial != 0
            && serial as u16 == name as u16
            && self.domain.load(Ordering::Relaxed) == domain)
            .then(|| Grant {
                serial,
                start: self.start.load(Ordering::Relaxed),
                length: self.length.load(Ordering::Relaxed),
                place: self.place.load(Ordering::Relaxed),
                rights: Rights::through(key, self.access.load(Ordering::Relaxed)),
            })
    }

    /// What any key gives a peer, which may keep the answer: it is whole, and its use is noted.
    /// With it comes what turns the peer's addresses into the owner's.
    pub(crate) fn lend(&self, key: u32, visitor: Visitor) -> Option<(Grant, u64)> {
        let grant = match (key & WINDOW, key & REMOTE) {
            (WINDOW, _) => self.read(key, REMOTE, visitor.domain),
            (_, REMOTE) => self.glance(key, visitor.domain),
            _ => self.glance(key, visitor.recv_domain),
        }?;
        let bias = self.bias.load(Ordering::Relaxed);
        let serves = [ANY_QP, visitor.qp_number].contains(&self.qp_number.load(Ordering::Relaxed));
        self.note_use(Use::Peer, visitor.qp_number);
        (serves && self.is(grant.serial)).then_some((grant, bias))
    }

    /// What the local key of a message's source gives the receiver, in any domain.
    pub(crate) fn lend_source(&self, key: u32) -> Option<Grant> {
        let domain = self.domain.load(Ordering::Relaxed);
        Some(self.lend(key, Visitor { qp_number: ANY_QP, domain, recv_domain: domain })?.0)
    }

    /// The serial of the type 2 window with this key, if the visitor may invalidate it.
    pub(crate) fn invalidable(&self, key: u32, visitor: Visitor) -> Option<u64> {
        let (grant, _) = self.lend(key, visitor)?;
        (self.qp_number.load(Ordering::Relaxed) != ANY_QP).then_some(grant.serial)
    }

    /// Ends that window's binding. Its only user is the caller, so nobody need be waited for.
    pub(crate) fn invalidate(&self, serial: u64) {
        // It fails only if the owner has been quicker.
        let _ = self.serial.compare_exchange(serial, 0, Ordering::Release, Ordering::Relaxed);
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

type Random = fn() -> u64;

/// Hands out a table's slots, the longest unused first, so that a stale key stays invalid.
pub(crate) struct KeyAllocator {
    freed: VecDeque<u32>,
    fresh: u32,
    issued: u64,
    /// What draws keys at random instead, and the slots that are in use then.
    scatter: Option<(Random, FnvHashSet<u32>)>,
}

impl KeyAllocator {
    /// `seed` keeps the keys of two devices apart.
    pub(crate) fn new(seed: u32) -> Self {
        Self { freed: VecDeque::new(), fresh: 0, issued: seed.into(), scatter: None }
    }

    /// For keys that a stranger must not guess. The caller leaves a good part of the table free.
    pub(crate) fn scattered(random: Random) -> Self {
        Self { scatter: Some((random, FnvHashSet::default())), ..Self::new(0) }
    }

    /// What tells a new key from the earlier ones of its slot.
    fn generation(&self) -> u32 {
        self.scatter.as_ref().map_or(self.issued as u32, |(random, _)| random() as u32)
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
        let key = self.take_slot() | (self.generation() % GENERATIONS + 1) << 1;
        table.entry(key).uses.store(0, Ordering::Relaxed);
        let rights = Rights::of_registration(access);
        self.publish(
            table,
            key,
            &Terms { domain, qp_number: ANY_QP, rights, start, length, bias: 0, place },
        );
        (LocalKey(key), RemoteKey(key | REMOTE))
    }

    /// Gives a registration other rights under the same keys, so that every grant of it is stale.
    /// Ask [`KeyEntry::was_used`] afterwards.
    pub(crate) fn reissue(&mut self, table: &KeyTable, key: LocalKey, domain: u32, access: Access) {
        let entry = table.entry(key.0);
        entry.domain.store(domain, Ordering::Relaxed);
        entry.access.store(Rights::of_registration(access).0, Ordering::Relaxed);
        self.stamp(entry, key.0);
        fence(Ordering::SeqCst);
    }

    /// The first key of a window, whose entry stays empty until it is bound.
    pub(super) fn reserve_window(&mut self) -> u32 {
        self.issued += 1;
        self.take_slot() | WINDOW | self.generation().wrapping_shl(8) & (WINDOW - 1)
    }

    /// Fills an entry that is free or has been revoked.
    pub(super) fn publish(&mut self, table: &KeyTable, key: u32, terms: &Terms) {
        let entry = table.entry(key);
        entry.start.store(terms.start, Ordering::Relaxed);
        entry.length.store(terms.length, Ordering::Relaxed);
        entry.place.store(terms.place, Ordering::Relaxed);
        entry.bias.store(terms.bias, Ordering::Relaxed);
        entry.qp_number.store(terms.qp_number, Ordering::Relaxed);
        entry.domain.store(terms.domain, Ordering::Relaxed);
        entry.access.store(terms.rights.0, Ordering::Relaxed);
        self.stamp(entry, key);
    }

    fn stamp(&mut self, entry: &KeyEntry, key: u32) {
        self.issued += 1;
        entry.serial.store(self.issued << u16::BITS | u64::from(key as u16), Ordering::Release);
    }

    fn take_slot(&mut self) -> u32 {
        while let Some((random, taken)) = &mut self.scatter {
            let slot = random() as u32 >> SLOT_SHIFT;
            if taken.insert(slot) {
                return slot << SLOT_SHIFT;
            }
        }
        let slot = self.freed.pop_front().unwrap_or_else(|| {
            self.fresh += 1;
            self.fresh - 1
        });
        slot << SLOT_SHIFT
    }

    /// Takes back the slot of a key that has been revoked.
    pub(crate) fn recycle(&mut self, key: u32) {
        match &mut self.scatter {
            Some((_, taken)) => _ = taken.remove(&(key >> SLOT_SHIFT)),
            None => self.freed.push_back(key >> SLOT_SHIFT),
        }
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
    fn a_grant_stays_stale_when_its_key_comes_round_again() {
        let (entry, key) = (KeyEntry::default(), 2);
        let mut allocator = KeyAllocator::new(0);
        allocator.stamp(&entry, key);
        let old = entry.glance(key, 0).expect("the key stands");
        allocator.issued += u64::from(u32::MAX);
        allocator.stamp(&entry, key);
        assert!(entry.glance(key, 0).is_some() && !entry.is(old.serial));
    }

    #[test]
    fn an_entry_knows_its_user_until_there_are_two() {
        let entry = KeyEntry::default();
        entry.note_use(Use::Receive, 0xff_fffe);
        entry.note_use(Use::Peer, 0xff_fffe);
        assert_eq!(entry.only_user(), Some(0xff_fffe));
        assert!(entry.has_noted(Use::Receive, 0xff_fffe) && !entry.has_noted(Use::Receive, 7));
        for user in [7, 0xff_fffe] {
            entry.note_use(Use::Receive, user);
            assert_eq!(entry.only_user(), None);
        }
        let bound = KeyEntry::default();
        bound.note_use(Use::Peer, ANY_QP);
        assert_eq!(bound.only_user(), None);
    }

    #[test]
    fn each_key_carries_only_its_own_rights() {
        let all = (Access::REMOTE_ALL | Access::LOCAL_WRITE).bits() | Rights::LOCAL_READ.0;
        assert_eq!(Rights::through(2, all).0, Rights::LOCAL_READ.0 | Rights::LOCAL_WRITE.0);
        assert_eq!(Rights::through(3, all).0, Access::REMOTE_ALL.bits());
    }
}
