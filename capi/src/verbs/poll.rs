//! Polling, by `ibv_poll_cq` and by `ibv_start_poll`.

use super::{Cq, Qp};
use crate::abi::{self, Opaque};
use crate::boundary::{array, explain, explains, guard, guard_data_path};
use crate::lock::MutexGuard;
use crate::object::{Handle, field};
use rdma_verbs::Status;
use rdma_verbs::raw::{CompletionQueue, Failure};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

type Entry = MaybeUninit<[u64; 6]>;

const _: () = assert!(size_of::<Entry>() == size_of::<abi::Wc>());

pub(super) struct Poller {
    pub(super) queue: CompletionQueue,
    /// The completion that the `read_*` calls describe.
    current: Entry,
}

impl Poller {
    pub(super) fn new(queue: CompletionQueue) -> Self {
        Self { queue, current: Entry::zeroed() }
    }

    #[inline(always)]
    fn current(&self) -> &abi::Wc {
        // SAFETY: it starts as zeros, and then holds whole completions.
        unsafe { &*self.current.as_ptr().cast() }
    }
}

pub unsafe extern "C" fn poll_cq(cq: Handle<Cq>, room: c_int, entries: *mut Entry) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: the caller has room for that many.
    let entries = unsafe { slice::from_raw_parts_mut(entries, room as usize) };
    guard_data_path(-libc::EIO, || cq.poller.lock().queue.poll().into_c(entries) as c_int)
}

/// Takes the place of [`poll_cq`] when failures are explained.
pub unsafe extern "C" fn poll_and_explain(
    cq: Handle<Cq>,
    room: c_int,
    entries: *mut Entry,
) -> c_int {
    // SAFETY: the contract is the same, and that many entries are then filled.
    unsafe {
        let count = poll_cq(cq, room, entries);
        let filled = array(entries.cast::<abi::Wc>(), count.try_into().unwrap_or(0));
        filled.iter().for_each(|wc| explain_failure(cq, wc));
        count
    }
}

/// A flush is left out: it follows from an earlier failure, or from a disconnect.
#[inline(always)]
fn explain_failure(cq: Handle<Cq>, wc: &abi::Wc) {
    #[cold]
    fn diagnose(cq: Handle<Cq>, wc: &abi::Wc) {
        let _ = guard(|| {
            let owner = |qp: &Qp| (qp.raw.number() == wc.qp_num).then(|| qp.raw.clone());
            if let Some(qp) = cq.context.objects.find_map(owner) {
                let diagnosis = qp.explain(Failure::new(Status(wc.status), wc.vendor_err));
                explain(format_args!("request {:#x}: {diagnosis}", wc.wr_id));
            }
            Ok(())
        });
    }
    if ![Status::SUCCESS, Status::FLUSHED].contains(&Status(wc.status)) && explains() {
        diagnose(cq, wc);
    }
}

/// Makes the next completion the current one.
#[inline(always)]
fn advance(cq: Handle<Cq>, poller: &mut Poller) -> c_int {
    if poller.queue.poll().into_c(slice::from_mut(&mut poller.current)) == 0 {
        return libc::ENOENT;
    }
    let wc = poller.current();
    field!(cq, wr_id = wc.wr_id);
    field!(cq, status = wc.status);
    explain_failure(cq, wc);
    0
}

/// On success the queue stays locked until `end_poll`.
extern "C" fn start_poll(cq: Handle<Cq>, _attr: Opaque) -> c_int {
    guard_data_path(libc::EIO, || {
        let mut poller = cq.poller.lock();
        let outcome = advance(cq, &mut poller);
        if outcome == 0 {
            MutexGuard::leak(poller);
        }
        outcome
    })
}

unsafe extern "C" fn next_poll(cq: Handle<Cq>) -> c_int {
    // SAFETY: the caller has the lock from `start_poll`.
    guard_data_path(libc::EIO, || advance(cq, unsafe { &mut *cq.poller.data_ptr() }))
}

unsafe extern "C" fn end_poll(cq: Handle<Cq>) {
    // SAFETY: the caller has the lock from `start_poll`.
    unsafe { cq.poller.force_unlock() }
}

/// A queue with only its function table filled in.
pub(super) fn extended_calls() -> abi::Cq {
    macro_rules! reader {
        ($field:ident as $type:ty) => {{
            unsafe extern "C" fn read(cq: Handle<Cq>) -> $type {
                // SAFETY: the caller has the lock from `start_poll`.
                unsafe { &*cq.poller.data_ptr() }.current().$field.into()
            }
            read as Opaque
        }};
    }
    abi::Cq {
        start_poll: start_poll as Opaque,
        next_poll: next_poll as Opaque,
        end_poll: end_poll as Opaque,
        read_opcode: reader!(opcode as u32),
        read_vendor_err: reader!(vendor_err as u32),
        read_byte_len: reader!(byte_len as u32),
        read_imm_data: reader!(imm_data as u32),
        read_qp_num: reader!(qp_num as u32),
        read_src_qp: reader!(src_qp as u32),
        read_wc_flags: reader!(wc_flags as u32),
        read_slid: reader!(slid as u32),
        read_sl: reader!(sl as u8),
        read_dlid_path_bits: reader!(dlid_path_bits as u8),
        ..Default::default()
    }
}
