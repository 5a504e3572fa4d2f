//! Every access to registered memory, each behind a check of its key.
//!
//! Keys change only through `&mut Keys`, so no copy is under way when one is revoked.
#![allow(unsafe_code)]

use crate::contract::{
    Access, Binding, LocalKey, Mapping, RemoteAddress, RemoteKey, Sge, WindowType, copy_shared,
};
use crate::soft::{Grant, KeyAllocator, KeyTable, Recent, Rights, Visitor, Windows, stretches};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{io, ptr};

/// The table's memory.
struct Table(Mapping);

impl Table {
    #[inline]
    fn get(&self) -> &KeyTable {
        // SAFETY: the mapping has a table's size, starts a page, and began as zeros, which are free slots.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// A port's registrations and windows.
pub(crate) struct Keys {
    table: Table,
    allocator: KeyAllocator,
    windows: Windows,
}

/// A queue's way to the memory of its own requests.
#[derive(Default)]
pub(super) struct Local {
    domain: u32,
    recent: Recent,
}

/// A peer's way to memory, through one queue pair.
pub(super) struct Remote {
    visitor: Visitor,
    recent: Recent,
    bias: u64,
}

fn at(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Keys {
    pub(super) fn new(random: fn() -> u64) -> io::Result<Self> {
        let table = Table(Mapping::anonymous(size_of::<KeyTable>())?);
        Ok(Self { table, allocator: KeyAllocator::scattered(random), windows: Windows::default() })
    }

    /// # Safety
    ///
    /// Until it is deregistered, the range may be read, and written if `access` allows that.
    pub(super) unsafe fn register(
        &mut self,
        domain: u32,
        range: (u64, u64),
        access: Access,
    ) -> (LocalKey, RemoteKey) {
        self.allocator.issue(self.table.get(), domain, access, range, 0)
    }

    /// # Safety
    ///
    /// As for [`Self::register`].
    pub(crate) unsafe fn reregister(&mut self, key: LocalKey, domain: u32, access: Access) {
        self.allocator.reissue(self.table.get(), key, domain, access);
    }

    /// Windows that are bound to it stay open.
    pub(crate) fn deregister(&mut self, key: LocalKey) {
        self.table.get().entry(key.0).revoke();
        self.allocator.recycle(key.0);
    }

    pub(crate) fn has_window_on(&self, key: LocalKey) -> bool {
        self.windows.is_any_bound_to(self.table.get(), key)
    }

    pub(crate) fn add_window(&mut self, kind: WindowType, domain: u32) -> RemoteKey {
        self.windows.add(&mut self.allocator, kind, domain)
    }

    pub(crate) fn remove_window(&mut self, key: RemoteKey) {
        let _ = self.windows.remove(&mut self.allocator, self.table.get(), key);
    }

    pub(super) fn bind(&mut self, domain: u32, qp_number: u32, binding: &Binding) -> bool {
        self.windows
            .bind(&mut self.allocator, self.table.get(), (domain, qp_number), binding)
            .is_ok()
    }

    pub(super) fn invalidate(&mut self, domain: u32, key: RemoteKey) -> bool {
        self.windows.invalidate(self.table.get(), domain, key).is_ok()
    }

    pub(super) fn free_windows_of(&self, qp_number: u32) {
        self.windows.leave(self.table.get(), qp_number);
    }
}

impl Local {
    pub(super) fn new(domain: u32) -> Self {
        Self { domain, recent: Recent::default() }
    }

    #[inline]
    pub(super) fn allows(&mut self, keys: &Keys, needed: Rights, piece: Sge) -> bool {
        let table = keys.table.get();
        self.recent.covers(table, needed, piece)
            || self.recent.look_up(table, self.domain, needed, piece)
    }

    /// Calls `copy` with each part of the list that holds the `length` bytes from `offset`, and with
    /// that part's place among them. It fails at a part that lacks its rights.
    #[inline]
    fn each_part(
        &mut self,
        keys: &Keys,
        needed: Rights,
        (pieces, offset, length): (&[Sge], u32, u32),
        mut copy: impl FnMut(Sge, usize),
    ) -> bool {
        let mut visit = |part, place: u32| {
            self.allows(keys, needed, part).then(|| copy(part, place as usize)).is_some()
        };
        if let [piece] = pieces {
            let address = piece.address.wrapping_add(offset.into());
            return length == 0 || visit(Sge { address, length, key: piece.key }, 0);
        }
        let message = [offset, length].map(|length| Sge { length, ..Sge::default() });
        stretches(message, pieces.iter().copied())
            .filter(|stretch| stretch.offset >= offset)
            .all(|stretch| visit(stretch.far, stretch.offset - offset))
    }

    /// Fills `to` from `offset` in a list that is long enough.
    #[inline]
    pub(super) fn gather(&mut self, keys: &Keys, list: &[Sge], offset: u32, to: &mut [u8]) -> bool {
        self.each_part(keys, Rights::LOCAL_READ, (list, offset, to.len() as u32), |part, place| {
            let to = &mut to[place..][..part.length as usize];
            // SAFETY: a registration covers the part.
            unsafe { copy_shared(at(part.address), to.as_mut_ptr(), to.len()) };
        })
    }

    /// Puts `from` at `offset` in a list that is long enough.
    #[inline]
    pub(super) fn scatter(&mut self, keys: &Keys, list: &[Sge], offset: u32, from: &[u8]) -> bool {
        let span = (list, offset, from.len() as u32);
        self.each_part(keys, Rights::LOCAL_WRITE, span, |part, place| {
            let from = &from[place..][..part.length as usize];
            // SAFETY: a registration covers the part, and lets it be written.
            unsafe { copy_shared(from.as_ptr(), at(part.address), from.len()) };
        })
    }
}

impl Remote {
    pub(super) fn new(qp_number: u32, domain: u32) -> Self {
        let visitor = Visitor { qp_number, domain, recv_domain: domain };
        Self { visitor, recent: Recent::default(), bias: 0 }
    }

    #[inline]
    fn grant(&mut self, keys: &Keys, RemoteKey(key): RemoteKey) -> &Grant {
        let table = keys.table.get();
        if self.recent.grant.serial == 0 || !self.recent.is_for(table, key) {
            let (grant, bias) = table.entry(key).lend(key, self.visitor).unwrap_or_default();
            (self.recent, self.bias) = (Recent { key, grant }, bias);
        }
        &self.recent.grant
    }

    /// Where the range is, if the peer has these rights over it.
    #[inline]
    pub(super) fn locate(
        &mut self,
        keys: &Keys,
        needed: Rights,
        start: RemoteAddress,
        length: u32,
    ) -> Option<*mut u8> {
        let is_allowed = self.grant(keys, start.key).allows(needed, start.address, length);
        is_allowed.then(|| at(start.address.wrapping_add(self.bias)))
    }

    /// No bytes need no key, here and in [`Self::write`].
    #[inline]
    pub(super) fn read(&mut self, keys: &Keys, from: RemoteAddress, to: &mut [u8]) -> bool {
        let place = self.locate(keys, Rights::REMOTE_READ, from, to.len() as u32);
        // SAFETY: a registration covers the range.
        place.map(|from| unsafe { copy_shared(from, to.as_mut_ptr(), to.len()) }).is_some()
            || to.is_empty()
    }

    #[inline]
    pub(super) fn write(&mut self, keys: &Keys, to: RemoteAddress, from: &[u8]) -> bool {
        let place = self.locate(keys, Rights::REMOTE_WRITE, to, from.len() as u32);
        // A program that sees these bytes sees those of earlier packets.
        fence(Ordering::Release);
        // SAFETY: a registration covers the range, and lets it be written.
        place.map(|to| unsafe { copy_shared(from.as_ptr(), to, from.len()) }).is_some()
            || from.is_empty()
    }

    /// A word that the peer may change, by `needed`.
    pub(super) fn word<'a>(
        &mut self,
        keys: &'a Keys,
        needed: Rights,
        word: RemoteAddress,
    ) -> Option<&'a AtomicU64> {
        let place = self.locate(keys, needed, word, 8)?.cast::<u64>();
        // SAFETY: it is aligned, and stays registered for writing while the keys are borrowed.
        place.is_aligned().then(|| unsafe { AtomicU64::from_ptr(place) })
    }

    /// Ends the binding of a type 2 window of this queue pair's.
    pub(super) fn invalidate(&self, keys: &Keys, key: u32) -> bool {
        let entry = keys.table.get().entry(key);
        entry.invalidable(key, self.visitor).map(|serial| entry.invalidate(serial)).is_some()
    }
}
