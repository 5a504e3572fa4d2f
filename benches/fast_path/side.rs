//! What every side of the comparison provides. `peer.c` mirrors the constants and the layouts.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_void;

/// The depth of both work queues, and the number of buffers in each direction.
pub const BATCH: usize = 16;
/// The cycles in a round. As many messages go before them, to give them their completions.
pub const CYCLES: usize = BATCH / 2;
pub const MESSAGE_BYTES: usize = 64;

/// Does one thing `times` times, on a side's state. A refusal or a failure ends the run.
pub type Routine = unsafe extern "C-unwind" fn(state: *mut c_void, times: usize);

/// A side has one routine for each of these, in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Nothing: the cost of the loop and of the measurement.
    Idle,
    /// One receive, with the number of turns left as its id.
    PostRecv,
    /// One signalled send and its doorbell, with the number of turns left as its id.
    PostSend,
    /// [`BATCH`] signalled sends with ids from 0, and one doorbell.
    PostBatch,
    /// One poll, that checks the status of each completion and adds it to the [`Tally`].
    Poll,
    /// A poll for two completions, a receive and a send. Their ids are higher by [`CYCLES`].
    Cycle,
}

pub type Routines = [Routine; 6];

/// Sums over the completions that were polled. Mixed widths keep compilers from vectorising them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Tally {
    pub completions: u32,
    pub ids: u64,
    pub bytes: u32,
}

impl Tally {
    #[inline(always)]
    pub fn add(&mut self, id: u64, bytes: u32) {
        self.completions += 1;
        self.ids += id;
        self.bytes += bytes;
    }

    /// Takes off the `header` bytes that each of the receives has reported beside its message.
    pub fn less_headers(self, header: usize) -> Self {
        Self { bytes: self.bytes.wrapping_sub(self.completions / 2 * header as u32), ..self }
    }
}

/// A queue pair that is connected to itself, with one completion queue and its buffers.
pub trait Side {
    /// The routines, and the state to call them with.
    fn routines(&mut self) -> (Routines, *mut c_void);

    /// Fills every send buffer with `stamp`, clears every receive buffer, and clears the tally.
    /// A poll that has a limit will ask for `wanted` completions.
    fn prepare(&mut self, stamp: u8, wanted: usize);

    /// The tally, and the number of receive buffers that are full of `stamp`.
    /// The tally's bytes are those of the messages alone, without route headers.
    fn outcome(&mut self, stamp: u8) -> (Tally, usize);
}

/// The steps of a side that is written in Rust. Each is inlined into its routine.
pub trait Steps: Sized {
    const ROUTINES: Routines = [
        routine::<Self, { Step::Idle as u8 }>,
        routine::<Self, { Step::PostRecv as u8 }>,
        routine::<Self, { Step::PostSend as u8 }>,
        routine::<Self, { Step::PostBatch as u8 }>,
        routine::<Self, { Step::Poll as u8 }>,
        routine::<Self, { Step::Cycle as u8 }>,
    ];

    fn post_recv(&mut self, id: usize);
    fn post_send(&mut self, id: usize);
    fn post_batch(&mut self);
    /// With `LIMITED`, it stops at the wanted number of completions.
    fn poll<const LIMITED: bool>(&mut self);
}

/// Each turn tells the compiler that all memory and the counter have changed, so it can neither
/// carry a load or a check from one turn to the next nor unroll the loop.
///
/// # Safety
///
/// `state` points to an `S` that nothing else is using.
unsafe extern "C-unwind" fn routine<S: Steps, const STEP: u8>(state: *mut c_void, mut left: usize) {
    while left != 0 {
        // SAFETY: the assembly is empty, and the caller vouches for the state.
        let side = unsafe {
            asm!("/* {} */", inout(reg) left, options(nostack));
            &mut *state.cast::<S>()
        };
        left -= 1;
        match STEP {
            _ if STEP == Step::PostRecv as u8 => side.post_recv(left),
            _ if STEP == Step::PostSend as u8 => side.post_send(left),
            _ if STEP == Step::PostBatch as u8 => side.post_batch(),
            _ if STEP == Step::Poll as u8 => side.poll::<false>(),
            _ if STEP == Step::Cycle as u8 => {
                side.poll::<true>();
                side.post_recv(CYCLES + left);
                side.post_send(CYCLES + left);
            }
            _ => {}
        }
    }
}
