//! Takes completions off siw's ring.
//!
//! The driver fills an entry if it has no flags, and then flags it valid. We read it, and clear the
//! flags with release.
#![allow(unsafe_code)]

use crate::contract::{Opcode, Status, WorkCompletion};
use memmap2::MmapRaw;
use rdma_verbs_sys::siw::{CqCtrl, Cqe, flags, notify, opcode, status};
use rdma_verbs_sys::uverbs::Wc;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering, fence};

/// The driver makes no barrier between an entry's fields and its flag (`siw_sqe_complete`). Where
/// the CPU may reorder stores, a free entry is therefore blanked with values that the driver never
/// writes, and a valid one counts only when all of those are gone.
const REORDERS_STORES: bool =
    !cfg!(any(target_arch = "x86", target_arch = "x86_64", target_arch = "s390x"));

/// A completion ring, followed by the word that arms it.
pub(super) struct CqMemory(MmapRaw);

impl CqMemory {
    pub(super) fn length(entries: u32) -> usize {
        entries as usize * size_of::<Cqe>() + size_of::<CqCtrl>()
    }

    /// # Safety
    ///
    /// `mapping` is a new ring of one or more entries, with its [`length`](Self::length). Only siw
    /// drives its other end, and it gets one poller.
    pub(super) unsafe fn new(mapping: MmapRaw) -> Arc<Self> {
        Arc::new(Self(mapping))
    }

    fn end(&self) -> *mut Cqe {
        self.0.as_mut_ptr().wrapping_add(self.0.len() - size_of::<CqCtrl>()).cast()
    }

    /// Asks for an event at the next completion.
    pub(super) fn arm(&self) {
        // SAFETY: the word is mapped and aligned, and both sides access it atomically.
        let word = unsafe { AtomicU32::from_ptr(&raw mut (*self.end().cast::<CqCtrl>()).flags) };
        word.store(notify::ALL, Ordering::Relaxed);
        // The driver writes an entry, makes a full barrier, and reads the word. With this fence
        // either it finds the word, or the caller's next poll finds the entry.
        fence(Ordering::SeqCst);
    }
}

/// The reading end of a completion ring.
pub(crate) struct Poller<const BLANKS: bool = REORDERS_STORES> {
    next: *mut Cqe,
    start: *mut Cqe,
    end: *mut Cqe,
    /// A program may use any id, so this one is random.
    blank_id: u64,
    _memory: Arc<CqMemory>,
}

// SAFETY: the pointers lead into the mapping, which the poller keeps.
unsafe impl<const BLANKS: bool> Send for Poller<BLANKS> {}
// SAFETY: `&Poller` gives access to nothing.
unsafe impl<const BLANKS: bool> Sync for Poller<BLANKS> {}

impl<const BLANKS: bool> Poller<BLANKS> {
    pub(super) fn new(memory: Arc<CqMemory>) -> Self {
        let (start, end) = (memory.0.as_mut_ptr().cast::<Cqe>(), memory.end());
        let blank_id = crate::os::random();
        let poller = Self { next: start, start, end, blank_id, _memory: memory };
        let mut entry = start;
        while BLANKS && entry != end {
            // SAFETY: it is an entry, and no queue pair uses the ring yet.
            unsafe { poller.blank(entry) };
            entry = entry.wrapping_add(1);
        }
        poller
    }

    /// Moves completions into `slots` from `at` on, up to a failure, the end of the ring or `limit`,
    /// and says whether that was all. It leaves alone the fields that are zero in each of siw's.
    ///
    /// # Safety
    ///
    /// The slots from `at` to `limit` are free.
    #[inline(always)]
    pub(crate) unsafe fn take_successes(
        &mut self,
        slots: *mut Wc,
        at: &mut usize,
        limit: usize,
    ) -> bool {
        if BLANKS {
            return false;
        }
        let (mut entry, end, mut index) = (self.next, self.end, *at);
        // SAFETY: `entry` stays in the ring, and is ours while it is valid. The caller vouches for `slots`.
        let is_all = unsafe {
            loop {
                let owner = AtomicU8::from_ptr(&raw mut (*entry).flags);
                if owner.load(Ordering::Acquire) == 0 {
                    break true;
                }
                if (*entry).status != status::SUCCESS || index == limit {
                    break false;
                }
                let to = slots.add(index);
                (*to).wr_id = (*entry).id;
                (&raw mut (*to).status)
                    .cast::<[u32; 2]>()
                    .write(SUCCESSES[usize::from((*entry).opcode)]);
                (*to).byte_len = (*entry).bytes;
                (*to).qp_num = (*entry).qp_id as u32;
                owner.store(0, Ordering::Release);
                (entry, index) = (entry.add(1), index + 1);
                if entry == end {
                    entry = self.start;
                    break false;
                }
            }
        };
        (self.next, *at) = (entry, index);
        is_all
    }

    /// Takes the oldest completion, and gives its entry back to the driver.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Option<WorkCompletion> {
        let entry = self.next;
        // SAFETY: it is an entry, and both sides access its flags atomically.
        let owner = unsafe { AtomicU8::from_ptr(&raw mut (*entry).flags) };
        if owner.load(Ordering::Acquire) & flags::VALID as u8 == 0 {
            return None;
        }
        // SAFETY: the driver has issued its last store to the entry.
        let cqe = unsafe { if BLANKS { self.read_whole(entry)? } else { entry.read() } };
        owner.store(0, Ordering::Release);
        let after = entry.wrapping_add(1);
        self.next = if after == self.end { self.start } else { after };
        Some(WorkCompletion {
            id: cqe.id,
            status: translate_status(cqe.status),
            opcode: Opcode(SUCCESSES[usize::from(cqe.opcode)][1] as u8),
            byte_len: cqe.bytes,
            qp_number: cqe.qp_id as u32,
            ..WorkCompletion::default()
        })
    }

    /// Reads a valid entry and blanks it, unless some of it has yet to arrive.
    #[inline(always)]
    unsafe fn read_whole(&self, entry: *mut Cqe) -> Option<Cqe> {
        // SAFETY: the caller vouches for the entry. Each field is read with one load.
        let cqe = unsafe {
            Cqe {
                id: (&raw const (*entry).id).read_volatile(),
                opcode: (&raw const (*entry).opcode).read_volatile(),
                status: (&raw const (*entry).status).read_volatile(),
                bytes: (&raw const (*entry).bytes).read_volatile(),
                qp_id: (&raw const (*entry).qp_id).read_volatile(),
                ..Cqe::default()
            }
        };
        if cqe.id == self.blank_id
            || cqe.opcode == u8::MAX
            || cqe.status == u16::MAX
            || cqe.bytes == u32::MAX
            || cqe.qp_id == u64::MAX
        {
            return None;
        }
        // SAFETY: as above.
        unsafe { self.blank(entry) };
        Some(cqe)
    }

    #[inline(always)]
    unsafe fn blank(&self, entry: *mut Cqe) {
        // SAFETY: the caller owns the entry.
        unsafe {
            (*entry).id = self.blank_id;
            (*entry).opcode = u8::MAX;
            (*entry).status = u16::MAX;
            (*entry).bytes = u32::MAX;
            (*entry).qp_id = u64::MAX;
        }
    }
}

/// A status and an opcode as they lie in a [`Wc`], by the driver's opcode. Everything else that is
/// ever posted is a kind of send.
static SUCCESSES: [[u32; 2]; 256] = {
    assert!(offset_of!(Wc, opcode) == offset_of!(Wc, status) + size_of::<u32>());
    let mut table = [[Status::SUCCESS.0, Opcode::SEND.0 as u32]; 256];
    table[opcode::WRITE as usize][1] = Opcode::WRITE.0 as u32;
    table[opcode::READ as usize][1] = Opcode::READ.0 as u32;
    table[opcode::RECEIVE as usize][1] = Opcode::RECV.0 as u32;
    table
};

#[inline(always)]
fn translate_status(code: u16) -> Status {
    if code == status::SUCCESS {
        return Status::SUCCESS;
    }
    std::hint::cold_path();
    match code {
        status::LOC_LEN_ERR => Status::LOCAL_LENGTH,
        status::LOC_PROT_ERR => Status::LOCAL_PROTECTION,
        status::LOC_QP_OP_ERR => Status::LOCAL_OPERATION,
        status::WR_FLUSH_ERR => Status::FLUSHED,
        status::BAD_RESP_ERR => Status::BAD_RESPONSE,
        status::LOC_ACCESS_ERR => Status::LOCAL_ACCESS,
        status::REM_ACCESS_ERR => Status::REMOTE_ACCESS,
        status::REM_INV_REQ_ERR => Status::REMOTE_INVALID_REQUEST,
        _ => Status::GENERAL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::completions::{CompletionRing, Source};
    use memmap2::MmapMut;

    #[test]
    fn a_refresh_shows_all_in_order_across_failures_and_the_rings_end() {
        let mapping = MmapMut::map_anon(CqMemory::length(4)).unwrap();
        // SAFETY: it is a new ring, and this test plays the driver.
        let poller = Poller::new(unsafe { CqMemory::new(mapping.into()) });
        let entries = poller.start;
        let mut ring = CompletionRing::filled_by(Source::Siw(poller), 4).unwrap();
        let mut ids = 0..;
        for count in [3, 4, 0, 1, 2, 4, 4, 3, 3, 1] {
            let queued: Vec<u64> = ids.by_ref().take(count).collect();
            let fails = |id| id % 7 == 5;
            for &id in &queued {
                let status = if fails(id) { status::WR_FLUSH_ERR } else { status::SUCCESS };
                let (bytes, opcode) = (id as u32 + 1, opcode::READ);
                let cqe = Cqe { id, flags: 1, opcode, status, bytes, imm_data: 0, qp_id: 9 };
                // SAFETY: it is an entry, and the last round has freed them all.
                assert_eq!(unsafe { entries.add(id as usize % 4).replace(cqe) }.flags, 0);
            }
            ring.refresh();
            for id in queued {
                let seen = ring.oldest().unwrap().take();
                let status = if fails(id) { Status::FLUSHED } else { Status::SUCCESS };
                assert_eq!(
                    (seen.id, seen.status, seen.opcode, seen.byte_len, seen.qp_number),
                    (id, status, Opcode::READ, id as u32 + 1, 9)
                );
            }
            assert!(ring.oldest().is_none());
        }
    }

    #[test]
    fn an_entry_counts_only_when_every_store_has_arrived() {
        let mapping = MmapMut::map_anon(CqMemory::length(1)).unwrap();
        // SAFETY: it is a new ring, and this test plays the driver.
        let mut poller = Poller::<true>::new(unsafe { CqMemory::new(mapping.into()) });
        let entry = poller.start;
        let stores: [fn(&mut Cqe); 6] = [
            |cqe| cqe.flags = flags::VALID as u8,
            |cqe| cqe.id = u64::MAX,
            |cqe| cqe.opcode = opcode::RECEIVE,
            |cqe| cqe.status = status::SUCCESS,
            |cqe| cqe.bytes = 5,
            |cqe| cqe.qp_id = 7,
        ];
        for last in 0..stores.len() {
            for store in stores.iter().cycle().skip(last + 1).take(stores.len()) {
                assert!(poller.take().is_none(), "store {last} is missing");
                // SAFETY: nothing else uses the entry meanwhile.
                store(unsafe { &mut *entry });
            }
            let taken = poller.take().unwrap();
            assert_eq!(
                (taken.id, taken.opcode, taken.status, taken.byte_len, taken.qp_number),
                (u64::MAX, Opcode::RECV, Status::SUCCESS, 5, 7)
            );
        }
    }
}
