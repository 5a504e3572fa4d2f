//! The one ring from which every provider's completions are read.
//!
//! rxe's driver fills it. Any other provider fills it when it is refreshed. So a poll asks which
//! provider it has once, and not for each completion.
#![allow(unsafe_code)]

use crate::contract::{
    Error, ErrorKind, Opcode, Origin, RemoteKey, Result, Status, WorkCompletion,
};
use crate::ring::Ring;
use crate::{roce, shm, siw, system};
use rdma_verbs_sys::libibverbs::IBV_WC_WITH_INV;
use rdma_verbs_sys::uverbs::{Wc, wc_flags};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{hint, io, iter};

/// The kernel's own `IB_WC_WITH_INVALIDATE`, which rxe passes on. `IBV_WC_WITH_INV` is another bit.
pub(crate) const WITH_INVALIDATE: u32 = 1 << 2;

/// The polling end of a completion queue.
///
/// The safe level frees memory on its word: each request completes at most once, with the id that it
/// was posted with, and after that the device no longer writes its pieces.
pub struct CompletionRing {
    ring: Ring,
    next: usize,
    /// Where the completions ended at the last refresh.
    produced: usize,
    /// `None` if the kernel fills the ring.
    source: Option<Source>,
}

/// Where a ring of this process's own gets its completions.
pub(crate) enum Source {
    Siw(siw::Poller),
    Shm(shm::Poller),
    Roce(roce::Poller),
    System(system::Poller),
}

impl CompletionRing {
    /// # Safety
    ///
    /// The driver keeps this type's promise.
    pub(crate) unsafe fn filled_by_kernel(ring: Ring) -> Self {
        Self { ring, next: 0, produced: 0, source: None }
    }

    pub(crate) fn filled_by(source: Source, capacity: u32) -> io::Result<Self> {
        Ok(Self {
            ring: Ring::private::<Wc>(capacity)?,
            next: 0,
            produced: 0,
            source: Some(source),
        })
    }

    /// The entries that a ring with a source holds.
    pub(crate) fn private_capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// Counts the completions of a ring that has a source, if they are no more than `capacity`.
    pub(crate) fn check_fits(&mut self, capacity: u32) -> Result<usize> {
        self.refresh();
        let queued = self.produced.wrapping_sub(self.next) & self.ring.capacity() as usize;
        if queued > capacity as usize {
            let message =
                format_args!("capacity is {capacity}, but {queued} completions are queued");
            return Err(Error::new(ErrorKind::InvalidArgument, "resize_cq", message));
        }
        Ok(queued)
    }

    /// Moves the completions of a ring that has a source to one of another capacity.
    pub(crate) fn resize_private(&mut self, capacity: u32) -> Result<()> {
        let queued = self.check_fits(capacity)?;
        let ring = Ring::private::<Wc>(capacity).map_err(|cause| Error::os("resize_cq", cause))?;
        for index in 0..queued {
            // SAFETY: both slots lie in their rings, which only this process uses.
            unsafe { ring.slot::<Wc>(index).write(self.ring.slot::<Wc>(self.next).read()) };
            self.next = self.ring.after(self.next);
        }
        (self.ring, self.next, self.produced) = (ring, 0, queued);
        Ok(())
    }

    /// Removes the queued completions of one queue pair, and keeps the order of the others.
    pub fn discard(&mut self, qp_number: u32) {
        // A source may hold more than fits the ring.
        loop {
            self.refresh();
            let mask = self.ring.capacity() as usize;
            let (mut from, mut to) = (self.produced & mask, self.produced & mask);
            while from != self.next {
                from = from.wrapping_sub(1) & mask;
                // SAFETY: the slots from `next` to `produced` are the consumer's.
                unsafe {
                    let entry = self.ring.slot::<Wc>(from).read();
                    if entry.qp_num != qp_number {
                        to = to.wrapping_sub(1) & mask;
                        self.ring.slot::<Wc>(to).write(entry);
                    }
                }
            }
            if to == self.next {
                return;
            }
            self.ring.consumer().store(to as u32, Ordering::Release);
            self.next = to;
        }
    }

    /// Whether the kernel fills it.
    pub fn is_kernels(&self) -> bool {
        self.source.is_none()
    }

    /// [`refresh`](Self::refresh) for a caller that knows the ring to be the kernel's. It leaves out
    /// the test, which a caller can fold into one of its own.
    ///
    /// # Safety
    ///
    /// The ring [is the kernel's](Self::is_kernels).
    #[inline(always)]
    pub unsafe fn refresh_kernels(&mut self) {
        self.produced = self.ring.producer().load(Ordering::Acquire) as usize;
    }

    /// libibverbs' one call needs entries in a row, so its ring does not wrap.
    ///
    /// # Safety
    ///
    /// The ring's source is libibverbs.
    #[inline(never)]
    unsafe fn refresh_systems(&mut self) {
        if self.next == self.produced {
            (self.next, self.produced) = (0, 0);
        }
        // SAFETY: the caller's contract is passed on.
        unsafe {
            let count = self.poll_system();
            // A failure is negative, and so lands beyond the end too.
            let end = self.produced as u64 + u64::from(count.cast_unsigned());
            if end < self.ring.last() as u64 {
                self.produced = end as usize
            } else {
                self.move_down(count)
            }
        }
    }

    /// # Safety
    ///
    /// As for [`refresh_systems`](Self::refresh_systems).
    #[inline(always)]
    unsafe fn poll_system(&mut self) -> i32 {
        // SAFETY: the caller vouches for the source, whose queue outlives the ring. The rest is free.
        unsafe {
            let Some(Source::System(poller)) = &self.source else { hint::unreachable_unchecked() };
            poller.poll(self.ring.slot(self.produced), self.ring.last() - self.produced)
        }
    }

    /// Makes room after a poll of libibverbs that gave `count`, and polls again.
    #[cold]
    #[inline(never)]
    fn move_down(&mut self, count: i32) {
        let Some(Source::System(poller)) = &mut self.source else { unreachable!() };
        let queued = self.produced + poller.note(count).unwrap_or(0) - self.next;
        // SAFETY: both ranges lie in the ring, whose rest is free. The queue outlives the ring.
        let added = unsafe {
            self.ring.slot::<Wc>(self.next).copy_to(self.ring.slot(0), queued);
            poller.poll_or_give_up(self.ring.slot(queued), self.ring.last() - queued)
        };
        (self.next, self.produced) = (0, queued + added);
    }

    /// Fails if a poll ever has, as completions may have been lost in it.
    pub fn check(&self) -> Result<()> {
        let Some(Source::System(system::Poller { failure: Some(code), .. })) = self.source else {
            return Ok(());
        };
        let message = format_args!(
            "libibverbs failed a poll with {code}, and may have lost completions; close this queue and its queue pairs"
        );
        Err(Error::new(ErrorKind::Other, "poll_cq", message))
    }

    /// Makes every completion that the device has queued so far visible to `oldest`. One that it
    /// misses never appears, as the safe level may go on to free what its id names.
    #[inline(always)]
    pub fn refresh(&mut self) {
        // siw's usual case is a leaf, with none of the register saves that the others need.
        if let Some(Source::Siw(poller)) = &mut self.source {
            if self.next == self.produced {
                (self.next, self.produced) = (0, 0);
            }
            // One slot stays empty, and the last is left to the general case, so that nothing wraps.
            let end = if self.next > self.produced { self.next - 1 } else { self.ring.last() };
            // SAFETY: those slots are free, and siw alone has filled the ring.
            let is_all =
                unsafe { poller.take_successes(self.ring.slot(0), &mut self.produced, end) };
            if is_all {
                return;
            }
        } else if let Some(Source::System(_)) = self.source {
            // SAFETY: that is its source.
            return unsafe { self.refresh_systems() };
        }
        self.refresh_any();
    }

    #[inline(never)]
    fn refresh_any(&mut self) {
        // SAFETY: with no source, it is the kernel's.
        let Some(source) = &mut self.source else { return unsafe { self.refresh_kernels() } };
        // A large ring that is seldom full then keeps to a few cache lines.
        if self.next == self.produced {
            (self.next, self.produced) = (0, 0);
        }
        let mask = self.ring.capacity() as usize;
        let room = self.next.wrapping_sub(self.produced + 1) & mask;
        let mut tail = Tail { entries: self.ring.slot(0), mask, at: self.produced, room };
        match source {
            Source::Siw(poller) => tail.fill(
                #[inline(always)]
                || poller.take(),
            ),
            Source::Shm(poller) => poller.gather(&mut tail),
            // SAFETY: that is its source.
            Source::System(_) => return unsafe { self.refresh_systems() },
            Source::Roce(poller) => {
                // A copy, so that the other arms keep the original in registers.
                let mut own = Tail { ..tail };
                poller.gather(&mut own, room == mask);
                tail.at = own.at;
            }
        }
        self.produced = tail.at;
    }

    /// Moves visible completions to `out` in the layout of `ibv_wc`, and counts them.
    #[inline(always)]
    pub fn take_entries(&mut self, out: &mut [MaybeUninit<[u64; 6]>]) -> usize {
        let (mut next, produced, mut count) = (self.next, self.produced, 0);
        while next != produced && count < out.len() {
            // SAFETY: `refresh` acquired or wrote the slot, which is ours until the store below.
            out[count].write(unsafe { self.ring.slot::<Wc>(next).cast::<[u64; 6]>().read() });
            (next, count) = (self.ring.after(next), count + 1);
        }
        if count > 0 {
            self.ring.consumer().store(next as u32, Ordering::Release);
            self.next = next;
        }
        count
    }

    /// The oldest visible completion.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<Oldest<'_>> {
        let index = self.next;
        if index == self.produced {
            return None;
        }
        let (entry, consumer) = (self.ring.slot(index), self.ring.consumer().as_ptr());
        Some(Oldest { entry, consumer, index, of: self })
    }
}

/// A completion that is still in its ring. It holds what the compiler would load a second time.
pub struct Oldest<'a> {
    entry: *const Wc,
    consumer: *mut u32,
    index: usize,
    of: &'a mut CompletionRing,
}

impl Oldest<'_> {
    /// Reads it in the layout of `ibv_wc`.
    #[inline(always)]
    fn entry(&self) -> Wc {
        // SAFETY: `refresh` acquired or wrote the slot, and it is left alone until it is taken.
        unsafe { self.entry.read() }
    }

    /// Reads it. Only the fields that the caller uses are loaded.
    #[inline(always)]
    pub fn get(&self) -> WorkCompletion {
        let entry = self.entry();
        WorkCompletion {
            id: entry.wr_id,
            status: Status(entry.status),
            opcode: Opcode(entry.opcode as u8),
            byte_len: entry.byte_len,
            imm: u32::from_be(entry.ex),
            has_imm: entry.wc_flags & wc_flags::WITH_IMM != 0,
            qp_number: entry.qp_num,
            vendor_error: entry.vendor_err,
            invalidated: (entry.wc_flags & WITH_INVALIDATE != 0).then_some(RemoteKey(entry.ex)),
            origin: Origin {
                qp_number: entry.src_qp,
                lid: entry.slid,
                pkey_index: entry.pkey_index,
                service_level: entry.sl,
                path_bits: entry.dlid_path_bits,
                has_header: entry.wc_flags & wc_flags::GRH != 0,
            },
        }
    }

    /// Removes it. Its room is the device's again at once, as a program may repost before it takes
    /// the next.
    #[inline(always)]
    pub fn take(self) -> WorkCompletion {
        let (completion, after) = (self.get(), self.of.ring.after(self.index));
        // SAFETY: it is the ring's consumer index.
        unsafe { AtomicU32::from_ptr(self.consumer) }.store(after as u32, Ordering::Release);
        // Stored last, as the compiler would load it again after any write to the ring.
        self.of.next = after;
        completion
    }
}

/// Where a provider puts completions.
pub(crate) trait Outlet {
    /// How many more it takes.
    fn room(&self) -> usize;
    /// Adds what `next` gives, until that is `None` or the room is used up.
    fn fill(&mut self, next: impl FnMut() -> Option<WorkCompletion>);
}

/// The free end of a private ring.
struct Tail {
    entries: *mut Wc,
    mask: usize,
    at: usize,
    room: usize,
}

impl Outlet for Tail {
    #[inline(always)]
    fn room(&self) -> usize {
        self.room
    }

    #[inline(always)]
    fn fill(&mut self, mut next: impl FnMut() -> Option<WorkCompletion>) {
        let Self { entries, mask, mut at, mut room } = *self;
        while room > 0
            && let Some(completion) = next()
        {
            // SAFETY: the index is masked, and only the ring's owner reads it.
            let entry = unsafe { &mut *entries.add(at) };
            entry.wr_id = completion.id;
            entry.status = completion.status.0;
            entry.opcode = completion.opcode.0.into();
            entry.vendor_err = completion.vendor_error;
            entry.byte_len = completion.byte_len;
            entry.ex = completion.invalidated.map_or(completion.imm.to_be(), |key| key.0);
            entry.qp_num = completion.qp_number;
            let (origin, flag) = (completion.origin, |is_set, flag| if is_set { flag } else { 0 });
            entry.wc_flags = flag(completion.has_imm, wc_flags::WITH_IMM)
                | flag(completion.invalidated.is_some(), WITH_INVALIDATE | IBV_WC_WITH_INV)
                | flag(origin.has_header, wc_flags::GRH);
            // A sender of 0 says that the rest of the origin is left from an earlier completion.
            entry.src_qp = origin.qp_number;
            // Where `next` gives no datagrams, this folds away.
            if origin.qp_number != 0 {
                (entry.slid, entry.sl) = (origin.lid, origin.service_level);
                (entry.pkey_index, entry.dlid_path_bits) = (origin.pkey_index, origin.path_bits);
            }
            (at, room) = ((at + 1) & mask, room - 1);
        }
        (self.at, self.room) = (at, room);
    }
}

impl Outlet for VecDeque<WorkCompletion> {
    fn room(&self) -> usize {
        usize::MAX
    }

    fn fill(&mut self, next: impl FnMut() -> Option<WorkCompletion>) {
        self.extend(iter::from_fn(next));
    }
}
