//! Seeded random steps, wrong ones included.
//!
//! It makes only steps whose outcome the InfiniBand rules fix, however fast a device is. So a
//! request has one mistake at most, and requests whose order would be open are fenced.

use crate::ledger::{Facts, Ledger};
use crate::pieces::{self, LONGEST, SHORT};
use crate::step::*;
use fastrand::Rng;
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{Access, QpState};
use std::collections::VecDeque;

pub struct Generator {
    rng: Rng,
    /// What is left to do of connecting afresh.
    plan: VecDeque<Step>,
    temper: Temper,
    /// How many more steps post a receive at end 0, so that its queue fills up.
    flood: u32,
    last_request: u64,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            plan: VecDeque::new(),
            temper: Temper::Patient,
            flood: 0,
            last_request: 0,
        }
    }

    pub fn next(&mut self, ledger: &Ledger) -> Step {
        if self.flood > 0 {
            self.flood -= 1;
            return Step { end: 0, action: Action::Receive(self.receive(&ledger[0])) };
        } else if ledger.iter().all(|facts| facts.state == QpState::RTS) && self.one_in(100) {
            self.flood = LIMITS.recv_depth + 1;
            return self.next(ledger);
        }
        if self.plan.is_empty() && ledger.iter().any(|facts| facts.state != QpState::RTS) {
            let may_still_time_out = self.temper == Temper::Hasty
                && ledger.iter().any(|facts| facts.state == QpState::RTS);
            if self.one_in(if may_still_time_out { 8 } else { 2 }) {
                return self.reconnect();
            }
        }
        if !self.one_in(4)
            && let Some(step) = self.plan.pop_front()
        {
            if let Action::Modify(Change::ReadyToSend(_, temper)) = step.action {
                self.temper = temper;
            }
            return step;
        }
        loop {
            let end = self.rng.usize(..2);
            if let Some(action) = self.action(&ledger[end], &ledger[1 - end]) {
                return Step { end, action };
            }
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn reconnect(&mut self) -> Step {
        let temper = match self.rng.u8(..12) {
            0 => Temper::Hasty,
            1..5 => Temper::Patient,
            _ => Temper::Strict(self.rng.u8(..2)),
        };
        // Some are about to wrap.
        let psn =
            if self.one_in(4) { (1 << 24) - self.rng.u32(1..9) } else { self.rng.u32(..1 << 24) };
        self.plan = connection(psn, temper).collect();
        if temper == Temper::Hasty {
            // A reset leaves rxe's timer running, with the long timeout of the last connection.
            self.plan.iter_mut().take(2).for_each(|reset| reset.action = Action::Replace);
            let change = if self.rng.bool() { Change::Abort } else { Change::Reset };
            self.plan.push_back(Step { end: self.rng.usize(..2), action: Action::Modify(change) });
        }
        self.plan.pop_front().expect("the plan has steps")
    }

    /// `None` if the choice does not suit the moment.
    fn action(&mut self, own: &Facts, peer: &Facts) -> Option<Action> {
        match self.rng.u8(..100) {
            0..58 => self.post(own, peer),
            58..91 => {
                // A packet of a request that has failed may still be on its way to take it.
                let is_in_doubt =
                    own.is_ready() && matches!(peer.state, QpState::ERR | QpState::RESET);
                (!is_in_doubt).then(|| Action::Receive(self.receive(own)))
            }
            91..97 => self.change(own.state).map(Action::Modify),
            _ => Some(match own.deregistered.first() {
                Some(zone) if !self.one_in(4) => Action::Register(*zone),
                _ => {
                    let zone = self.rng.choice(&Zone::ALL[1..]);
                    Action::Deregister(*zone.filter(|zone| !own.deregistered.contains(zone))?)
                }
            }),
        }
    }

    /// Any change but one that would connect an end to a peer's earlier connection.
    fn change(&mut self, state: QpState) -> Option<Change> {
        use QpState as S;
        let some_rights = Access::from_bits_truncate(self.rng.u32(..)) & Access::REMOTE_ALL;
        let (change, suits) = match self.rng.u8(..8) {
            0 => (Change::Init, state > S::INIT),
            1 => (Change::ReadyToReceive(0), state != S::INIT),
            2 => (Change::ReadyToSend(0, self.temper), state != S::RTR),
            3 => (Change::Bare(self.rng.choice([S::INIT, S::RTR, S::RTS])?), true),
            4 => (Change::Abort, self.plan.is_empty() || state == S::RESET),
            5 => (Change::Reset, self.plan.is_empty()),
            6 => (Change::Rights(some_rights), true),
            _ => (Change::Rights(Access::REMOTE_ALL), true),
        };
        suits.then_some(change)
    }

    fn receive(&mut self, facts: &Facts) -> Receive {
        // Ids count up within a queue, and choose the memory.
        let id = facts.receives.back().map_or_else(|| self.rng.u64(..1000), |last| last.id + 1);
        pieces::receive(&mut self.rng, facts, id)
    }

    fn post(&mut self, own: &Facts, peer: &Facts) -> Option<Action> {
        let is_live = own.state == QpState::RTS;
        if is_live && peer.is_ready() == (self.temper == Temper::Hasty) {
            return None;
        }
        let count = match self.rng.u8(..20) {
            // A queue that is being flushed frees its slots at no fixed time.
            0 if is_live => self.rng.usize(5..=LIMITS.send_depth as usize + 2),
            0..6 => self.rng.usize(2..5),
            _ => 1,
        };
        let (mut requests, mut receives) = (Vec::<Request>::new(), peer.receives.len());
        while requests.len() < count {
            let kind = self.rng.choice(Kind::ALL)?;
            let mut request = self.request(kind, own, peer);
            let lacks_receive = kind.takes_receive() && receives == 0;
            if lacks_receive && is_live && self.temper == Temper::Patient {
                if count == 1 && kind.is_send() {
                    let release = (!self.one_in(6)).then(|| self.receive(peer));
                    let fits = release
                        .as_ref()
                        .is_none_or(|it| it.pieces.len() <= LIMITS.recv_pieces as usize);
                    return fits.then_some(Action::Hold(request, release));
                }
                continue;
            } else if lacks_receive && !self.one_in(6) {
                continue;
            }
            receives -= usize::from(kind.takes_receive() && !lacks_receive);

            if requests.iter().any(|earlier| earlier.kind.fetches()) {
                // Inline bytes are taken at the post, which no fence holds back.
                request.flags = (request.flags | SendFlags::FENCE) - SendFlags::INLINE;
            }
            let mut is_refused = requests.len() >= LIMITS.send_depth as usize;
            match self.rng.u8(..60) {
                0..3 => is_refused |= self.malform(&mut request),
                3..7 if !lacks_receive && !kind.is_send() => {
                    request.remote =
                        pieces::spoil(&mut self.rng, peer, kind.remote_right(), request.remote);
                }
                // A local error may flush earlier requests that are not acknowledged yet.
                7..12 if count == 1 && peer.is_ready() && peer.rights == Access::REMOTE_ALL => {
                    self.spoil_locally(&mut request, own);
                }
                _ => {}
            }
            // The last that is taken stays signalled, so that the step has an end.
            if let Some(previous) = requests.last_mut().filter(|_| !is_refused && self.rng.bool()) {
                previous.flags -= SendFlags::SIGNALED;
            }
            requests.push(request);
            // rxe hangs when it retries a fenced request, whose fence then waits for a later read.
            if lacks_receive && self.temper != Temper::Strict(0) {
                break;
            }
        }
        Some(Action::Post(requests))
    }

    fn request(&mut self, kind: Kind, own: &Facts, peer: &Facts) -> Request {
        let rng = &mut self.rng;
        let is_inline = !kind.fetches() && rng.u8(..5) == 0;
        let longest =
            if is_inline { (LIMITS.inline_bytes / LIMITS.send_pieces) as usize } else { LONGEST };
        let count = if kind.is_atomic() { 1 } else { [0, 1, 1, 1, 1, 2, 2, 3][rng.usize(..8)] };
        let pieces: Vec<_> = (0..count)
            .map(|_| {
                let length = if kind.is_atomic() { 8 } else { pieces::length(rng, longest) };
                pieces::good(rng, own, local_right(kind), length)
            })
            .collect();
        let remote = pieces::good(rng, peer, kind.remote_right(), total_length(&pieces));
        let operand = match peer.memory[remote.range()].try_into() {
            Ok(word) if rng.bool() => u64::from_ne_bytes(word),
            _ => rng.u64(..),
        };
        let mut flags = SendFlags::SIGNALED;
        flags.set(SendFlags::INLINE, is_inline);
        flags.set(SendFlags::SOLICITED, kind.takes_receive() && rng.bool());
        self.last_request += 1;
        Request { id: self.last_request, kind, flags, pieces, remote, operand }
    }

    /// Makes a mistake for which the post is refused, and says whether it did.
    fn malform(&mut self, request: &mut Request) -> bool {
        let Some(&first) = request.pieces.first() else { return false };
        let long =
            Piece { offset: first.zone.start(), length: LIMITS.inline_bytes as usize + 1, ..first };
        match self.rng.u8(..3) {
            0 if request.kind.is_atomic() => request.remote.offset += self.rng.usize(1..8),
            1 if request.kind.is_atomic() => request.pieces[0].length = 4,
            0 => {
                request.flags -= SendFlags::INLINE;
                request.pieces = vec![first; LIMITS.send_pieces as usize + 1];
            }
            _ => {
                request.flags |= SendFlags::INLINE;
                request.pieces = vec![long];
            }
        }
        true
    }

    /// It then fits one packet, so that no part of it is still on its way after the failure.
    fn spoil_locally(&mut self, request: &mut Request, own: &Facts) {
        request.pieces.iter_mut().for_each(|piece| piece.length = piece.length.min(SHORT));
        request.remote.length = total_length(&request.pieces);
        if let Some(piece) = self.rng.choice(&mut request.pieces) {
            *piece = pieces::spoil(&mut self.rng, own, local_right(request.kind), *piece);
        }
    }
}

fn local_right(kind: Kind) -> Access {
    if kind.fetches() { Access::LOCAL_WRITE } else { Access::empty() }
}
