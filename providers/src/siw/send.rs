#![allow(unsafe_code)]

use super::producer::{Producer, Stamp, is_drivers, write_pieces};
use super::sigpipe;
use crate::contract::{RemoteAddress, SendFlags, SendHeader, SendOperation, SendRing, Sge};
use crate::queues::gather;
use crate::uverbs::Doorbell;
use rdma_verbs_sys::siw::{self as abi, Sqe, flags, opcode};
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Stands for an entry that the driver has taken.
static TAKEN: [AtomicU64; size_of::<Sqe>() / 8] = [const { AtomicU64::new(0) }; _];

fn taken() -> *mut Sqe {
    TAKEN.as_ptr().cast_mut().cast()
}

/// siw's send queue.
pub struct SendQueue {
    producer: Producer<Sqe>,
    /// The entry that was staged last.
    newest: *mut Sqe,
    /// The end of the last batch if the driver knows of it, and otherwise [`TAKEN`].
    announced: *mut Sqe,
    doorbell: Doorbell,
}

// SAFETY: the pointers lead into the queue's own mapping, or to a static.
unsafe impl Send for SendQueue {}
// SAFETY: `&SendQueue` gives access to nothing.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    pub(super) fn new(producer: Producer<Sqe>, doorbell: Doorbell) -> Self {
        Self { producer, newest: taken(), announced: taken(), doorbell }
    }
}

impl SendRing for SendQueue {
    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.producer.has_room()
    }

    #[inline]
    fn has_room_for(&mut self, count: usize) -> bool {
        self.producer.has_room_for(count)
    }

    #[inline(always)]
    fn strands_work(&self) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn stage(&mut self, header: SendHeader, length: u32, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: the queue has room, so the entry is ours, and both limits are what it holds.
        self.newest = self.producer.claim(
            #[inline(always)]
            |entry| unsafe {
                (*entry).id = header.id;
                let opcode = write_operands(entry, header.operation);
                let list = (&raw mut (*entry).sge).cast();
                let count = if header.flags.contains(SendFlags::INLINE) {
                    write_inline(list, length, pieces)
                } else {
                    write_pieces(list, pieces)
                };
                Stamp::new(translate(header.flags), count, opcode)
            },
        );
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), i32> {
        let newest = self.newest;
        let previous = mem::replace(&mut self.announced, newest);
        self.producer.publish();
        // SAFETY: it is an entry of the ring, or stands for one.
        let previous_waits = || unsafe { is_drivers(previous) };
        // A batch that fills the ring ends in the previous one's entry, which then tells nothing.
        if previous_waits() && previous != newest {
            // The driver clears an entry's flags, makes a full barrier, and later looks at the next
            // (`siw_activate_tx_from_sq`). If that clearing is still to come after this fence, it
            // will find the batch by itself.
            fence(Ordering::SeqCst);
            if previous_waits() {
                return Ok(());
            }
        }
        let rung = sigpipe::expecting(
            #[inline(always)]
            || self.doorbell.ring(),
        );
        rung.inspect_err(|_| self.announced = taken())
    }
}

#[inline(always)]
fn translate(given: SendFlags) -> u16 {
    let bit = |flag, ours| if given.contains(flag) { ours } else { 0 };
    flags::VALID
        | bit(SendFlags::INLINE, flags::INLINE)
        | bit(SendFlags::SIGNALED, flags::SIGNALLED)
        | bit(SendFlags::SOLICITED, flags::SOLICITED)
        | bit(SendFlags::FENCE, flags::READ_FENCE)
}

/// Writes the fields that depend on the operation, and returns its opcode.
///
/// # Safety
///
/// `entry` is claimed.
#[inline(always)]
unsafe fn write_operands(entry: *mut Sqe, operation: SendOperation) -> u8 {
    // SAFETY: the caller owns the entry.
    let aim = |target: RemoteAddress| unsafe {
        (*entry).raddr = target.address;
        (*entry).rkey = target.key.0;
    };
    match operation {
        SendOperation::Send { imm: None } => opcode::SEND,
        SendOperation::SendInvalidate { key } => {
            // SAFETY: the caller owns the entry.
            unsafe { (*entry).rkey = key.0 };
            opcode::SEND_REMOTE_INV
        }
        SendOperation::Write { to, imm: None } => {
            aim(to);
            opcode::WRITE
        }
        SendOperation::Read { from } => {
            aim(from);
            opcode::READ
        }
        _ => unreachable!("the device does not announce it"),
    }
}

/// Copies the pieces into the entry, as a list of one.
///
/// # Safety
///
/// `list` lies in a claimed entry. The pieces are readable, and keep to the inline limit.
#[inline(always)]
unsafe fn write_inline(list: *mut abi::Sge, length: u32, pieces: impl Iterator<Item = Sge>) -> u8 {
    // SAFETY: the caller vouches for the entry, for the sources and for the room.
    unsafe {
        (*list).length = length;
        gather(pieces, list.add(1).cast());
    }
    1
}
