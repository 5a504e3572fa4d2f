//! What kind of session a seed stands for. Both ends work out the same.

use crate::board::{Board, LANES};
use fastrand::Rng;
use rdma_verbs::raw::WindowType;
use rdma_verbs::{AckTimeout, ConnectOptions, Context, Features, QpType, QueueLimits, RnrTimer};
use rdma_verbs_tests::{goes_through_system, is_guest};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub const INLINE_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub features: Features,
    pub service: QpType,
    /// The queue pairs of each end, which share one completion queue.
    pub strands: usize,
    pub send_depth: usize,
    pub recv_depth: usize,
    /// The longest payload.
    pub longest: usize,
    /// Half of its payloads are nearly that long, so that buffers on the way fill up.
    pub is_heavy: bool,
    /// The size of the memory that the peer writes, and of that which reads fill.
    pub area: usize,
    pub rounds: usize,
    /// The most requests of one strand in a round.
    pub requests: usize,
    /// A round has more messages than receives fit, so senders meet a receiver that is not ready.
    pub outruns_receives: bool,
    /// A request that fetches may be fenced, or follow one that is.
    pub fetches_behind_fences: bool,
    pub is_managed: bool,
    /// Its timers are so short that a busy machine may end it. In return it waits for the device
    /// to report a peer that has gone.
    pub is_impatient: bool,
    pub retransmits: bool,
    /// It uses `testing` devices, where there are some.
    pub prefers_test_devices: bool,
    pub multicasts: bool,
    pub ends: [EndPlan; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct EndPlan {
    pub is_raw: bool,
    pub shares_receives: bool,
    pub has_own_context: bool,
    /// Its memory is a mapping that the library did not make.
    pub has_foreign_memory: bool,
    pub window: Option<Window>,
    /// How often it yields before it sleeps.
    pub spins: u32,
    /// It posts little, and polls without a pause. On `shm0` it then helps to copy long messages.
    pub listens: bool,
    /// It leaves in the middle of the last round.
    pub leaves: bool,
    pub aborts: bool,
}

/// A window on the first strand, by how each round revokes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    BoundAgain,
    InvalidatedHere,
    InvalidatedByPeer,
}

impl Window {
    pub fn kind(self) -> WindowType {
        if self == Self::BoundAgain { WindowType::One } else { WindowType::Two }
    }
}

/// Through libibverbs, a drain of rxe's may never end.
pub fn usable_features(context: &Context) -> Features {
    let features = context.capabilities().features;
    if goes_through_system(context.device()) { features - Features::DRAIN } else { features }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub fn new(seed: u64, features: Features, lane: usize, board: &Board) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let has = |feature| features.contains(feature);
        let service = match rng.u8(..8) {
            0 if has(Features::UNRELIABLE_CONNECTED) => QpType::UC,
            1 if has(Features::DATAGRAMS) => QpType::UD,
            _ => QpType::RC,
        };
        let is_rc = service == QpType::RC;
        let (longest, area) = match rng.u8(..32) {
            _ if service == QpType::UD => (pick(rng, &[64, 1024]), 4 << 10),
            0..2 => (600_000, 2 << 20),
            2..4 => (70_000, 1 << 20),
            4..10 => (pick(rng, &[9000, 17_000]), 512 << 10),
            10..20 => (300, 128 << 10),
            _ => (64, 64 << 10),
        };
        let strands = pick(rng, &[1, 1, 2, 3]);
        let send_depth = pick(rng, &[1, 3, 7, 16, 64, 100, 128, 256]);
        // Emulation is slow, and there the control verbs would be rare.
        let most = if is_guest() { 64 } else { 2048 };
        let recv_depth = pick(rng, &[3, 16, 100, 256, 500]).min(most).min((2 << 20) / longest + 3);
        let is_impatient = is_rc && rng.u8(..6) == 0;
        let is_managed = is_rc && (!has(Features::ENDPOINT_CONNECT) || rng.u8(..3) == 0);
        let (leaver, listener) = (rng.usize(..8), rng.usize(..3));
        let mut end = |side| {
            let is_raw = rng.bool();
            let windows = [Window::BoundAgain, Window::InvalidatedHere, Window::InvalidatedByPeer];
            let has_window = is_raw && is_rc && has(Features::MEMORY_WINDOWS) && rng.u8(..3) == 0;
            EndPlan {
                is_raw,
                shares_receives: service != QpType::UC && rng.u8(..4) == 0,
                has_own_context: rng.u8(..3) == 0,
                has_foreign_memory: rng.u8(..if longest > 300 { 3 } else { 12 }) == 0,
                window: has_window.then(|| pick(rng, &windows)),
                spins: pick(rng, &[0, 0, 1, 3]),
                listens: longest > 70_000 && side == listener,
                leaves: side == leaver,
                aborts: is_raw || rng.bool(),
            }
        };
        let ends = [end(0), end(1)];
        let has_listener = ends.iter().any(|end| end.listens);
        let is_brief = longest > 300 && !has_listener;
        let outruns_receives = is_rc && has(Features::RNR_RETRY) && rng.u8(..4) == 0;
        // rxe retransmits a flush or an atomic write with the address 0, and the peer refuses that.
        let is_rxe = board.is_rxe.load(SeqCst);
        let is_retried = is_rxe && outruns_receives;
        let left_out =
            if is_retried { Features::FLUSH | Features::ATOMIC_WRITE } else { Features::empty() };
        let is_within_process = LANES[lane][0] == LANES[lane][1];
        Self {
            seed,
            features: features - left_out,
            service,
            strands,
            send_depth,
            recv_depth,
            longest,
            is_heavy: has_listener || longest > 300 && rng.bool(),
            area,
            rounds: rng.usize(1..=if is_brief { 6 } else { board.most_rounds.load(SeqCst) }),
            requests: (send_depth * 24).min(most),
            outruns_receives,
            // When rxe retransmits, a fence waits for ever for the reads that it holds up.
            fetches_behind_fences: !is_rxe,
            is_managed,
            is_impatient,
            // rxe can stall when it retransmits what was only slow to be acknowledged.
            retransmits: !(is_rxe && is_impatient),
            prefers_test_devices: is_within_process && is_impatient && !is_managed,
            multicasts: service == QpType::UD && has(Features::MULTICAST),
            ends,
        }
    }

    pub fn has(&self, feature: Features) -> bool {
        self.features.contains(feature)
    }

    pub fn is_reliable(&self) -> bool {
        self.service == QpType::RC
    }

    pub fn limits(&self) -> QueueLimits {
        QueueLimits {
            send_depth: self.send_depth as u32,
            recv_depth: self.recv_depth as u32,
            send_pieces: 2,
            recv_pieces: 3,
            inline_bytes: INLINE_BYTES as u32,
        }
    }

    /// What the completion queue of an end must hold.
    pub fn completions(&self) -> u32 {
        (self.strands * (self.send_depth + self.recv_depth)) as u32
    }

    pub fn receive_queues(&self, side: usize) -> usize {
        if self.ends[side].shares_receives { 1 } else { self.strands }
    }

    pub fn options(&self) -> ConnectOptions {
        let mut options = ConnectOptions::default();
        let patience = if is_guest() { 4000 } else { 2000 };
        let haste = if self.retransmits { 15 } else { 120 };
        let timeout = Duration::from_millis(if self.is_impatient { haste } else { patience });
        if !self.retransmits {
            options.retries = 0;
        }
        options.ack_timeout = AckTimeout::at_least(timeout);
        options.rnr_timer = RnrTimer::at_least(Duration::from_micros(300));
        options.rnr_retries = 7;
        // A late datagram of an earlier session may find its queue pair number in use again.
        options.qkey = self.seed as u32 >> 1;
        options
    }
}
