//! Every way in which rxe may differ from `shm0`, and why.

use crate::ledger::Ledger;
use crate::step::*;
use crate::world::{Completion, Effects};
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{QpState, Status};
use std::ops::Range;

pub struct Difference {
    pub when: Situation,
    pub what: Aspect,
    pub reason: &'static str,
}

/// What is wrong with a step. It follows from the step and the ledger, and from no status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Situation {
    /// A key does not cover a piece of a send or a write.
    BadSource,
    /// The same for a read.
    BadReadSink,
    /// The same for an atomic.
    BadAtomicSink,
    /// A send meets a receive that is too short.
    ShortReceive,
    /// A send meets a receive with a piece that its key does not cover.
    BadReceive,
    /// The remote key does not cover a write with immediate data.
    BadImmediateWrite,
    /// A write with immediate data meets no receive.
    UnexpectedImmediateWrite,
    /// A receive is posted to a queue pair that has failed.
    ReceiveAfterFailure,
    /// The rights of such a queue pair are changed.
    RightsAfterFailure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aspect {
    /// The status of the request that failed.
    RequestStatus { rxe: Status, shm: Status },
    /// The status of the receive that it met.
    ReceiveStatus { rxe: Status, shm: Status },
    /// The bytes in the request's own pieces.
    LocalBytes,
    /// The bytes in its remote range.
    RemoteBytes,
    /// The bytes in the pieces of the receive.
    ReceiveBytes,
    /// rxe needs another move to ERR before it flushes.
    LateFlush,
    /// rxe takes the change, and `shm0` refuses it.
    Acceptance,
}

use Aspect::*;
use Situation::*;

pub const RXE: &[Difference] = &[
    Difference {
        when: BadSource,
        what: RequestStatus { rxe: Status::FLUSHED, shm: Status::LOCAL_PROTECTION },
        reason: "Linux 6.12 fails the queue pair before it completes the request, and so loses the cause",
    },
    Difference {
        when: BadSource,
        what: RequestStatus { rxe: Status::LOCAL_OPERATION, shm: Status::LOCAL_PROTECTION },
        reason: "Linux 6.1 reports a protection error only for a bad range, and not for a bad key",
    },
    Difference {
        when: BadReadSink,
        what: LocalBytes,
        reason: "rxe fills the pieces before the bad one; shm0 checks them all first",
    },
    Difference {
        when: BadAtomicSink,
        what: RemoteBytes,
        reason: "rxe looks at the sink only when the answer comes, after the word has changed",
    },
    Difference {
        when: ShortReceive,
        what: RequestStatus { rxe: Status::REMOTE_OPERATION, shm: Status::REMOTE_INVALID_REQUEST },
        reason: "rxe takes a short receive for a malformed one, where InfiniBand has a length error",
    },
    Difference {
        when: ShortReceive,
        what: ReceiveStatus { rxe: Status::LOCAL_OPERATION, shm: Status::LOCAL_LENGTH },
        reason: "the receiver's side of the same",
    },
    Difference {
        when: ShortReceive,
        what: ReceiveBytes,
        reason: "rxe places the packets that fit; shm0 knows the length first",
    },
    Difference {
        when: BadReceive,
        what: ReceiveStatus { rxe: Status::LOCAL_OPERATION, shm: Status::LOCAL_PROTECTION },
        reason: "rxe has one status for every fault of a receive",
    },
    Difference {
        when: BadReceive,
        what: ReceiveBytes,
        reason: "rxe places bytes until it reaches the bad piece; shm0 checks them all first",
    },
    Difference {
        when: BadImmediateWrite,
        what: ReceiveStatus { rxe: Status::REMOTE_ACCESS, shm: Status::FLUSHED },
        reason: "for a write of one packet rxe has taken the receive before it checks the key; \
                 for a longer one it flushes the receive, as shm0 does for every length",
    },
    Difference {
        when: UnexpectedImmediateWrite,
        what: RemoteBytes,
        reason: "only the last packet asks for the receive, so rxe has placed the others",
    },
    Difference {
        when: ReceiveAfterFailure,
        what: LateFlush,
        reason: "a receive has no doorbell, so rxe sees it only when its responder next runs",
    },
    Difference {
        when: RightsAfterFailure,
        what: Acceptance,
        reason: "Linux 6.12 checks a change only if it names a state; 6.1 refuses this one",
    },
];

/// The first request of a step that failed, and the receive that was next for it.
pub struct Incident<'a> {
    step: &'a Step,
    request: &'a Request,
    receive: Option<&'a Receive>,
}

/// The situation of a step at an end that has failed already.
pub fn after_failure(step: &Step, ledger: &Ledger) -> Option<Situation> {
    match step.action {
        _ if ledger[step.end].state != QpState::ERR => None,
        Action::Receive(_) => Some(ReceiveAfterFailure),
        Action::Modify(Change::Rights(_)) => Some(RightsAfterFailure),
        _ => None,
    }
}

impl<'a> Incident<'a> {
    /// Requests that are posted after a failure are all flushed, and make no incident.
    pub fn find(step: &'a Step, ledger: &'a Ledger, effects: &[Effects; 2]) -> Option<Self> {
        let failed = effects[step.end].sent.iter().find(|done| done.outcome.is_err())?;
        let index = step.requests().iter().position(|request| request.id == failed.id)?;
        let (earlier, request) = (&step.requests()[..index], &step.requests()[index]);
        let taken = earlier.iter().filter(|request| request.kind.takes_receive()).count();
        let receive = ledger[step.peer()].receives.get(taken);
        let is_connected = ledger[step.end].state == QpState::RTS && ledger[step.peer()].is_ready();
        is_connected.then_some(Self { step, request, receive })
    }

    /// What is wrong with the request's own pieces, with its remote range and with its receive.
    pub fn flaws(&self) -> [Option<Flaw>; 3] {
        let Request { kind, flags, pieces, remote, .. } = self.request;
        [
            flaw_in(pieces).filter(|_| !flags.contains(SendFlags::INLINE)),
            flaw_in(&[*remote]),
            self.receive.filter(|_| kind.is_send()).and_then(|receive| flaw_in(&receive.pieces)),
        ]
    }

    pub fn situation(&self) -> Option<Situation> {
        let (kind, length) = (self.request.kind, total_length(&self.request.pieces));
        Some(match (self.flaws(), self.receive) {
            ([Some(_), ..], _) if kind.is_atomic() => BadAtomicSink,
            ([Some(_), ..], _) if kind == Kind::Read => BadReadSink,
            ([Some(_), ..], _) => BadSource,
            (_, Some(receive)) if kind.is_send() && total_length(&receive.pieces) < length => {
                ShortReceive
            }
            ([_, _, Some(_)], _) => BadReceive,
            ([_, Some(_), _], _) if kind == Kind::WriteImm => BadImmediateWrite,
            (_, None) if kind == Kind::WriteImm => UnexpectedImmediateWrite,
            _ => return None,
        })
    }

    /// If rxe's status and `shm0`'s are the two that `aspect` names, gives rxe's effects the latter.
    pub fn restate(
        &self,
        aspect: Aspect,
        of_rxe: &mut [Effects; 2],
        of_shm: &[Effects; 2],
    ) -> bool {
        let (end, peer) = (self.step.end, self.step.peer());
        let (id, rxe, shm, changed, model) = match (aspect, self.receive) {
            (RequestStatus { rxe, shm }, _) => {
                (self.request.id, rxe, shm, &mut of_rxe[end].sent, &of_shm[end].sent)
            }
            (ReceiveStatus { rxe, shm }, Some(receive)) => {
                (receive.id, rxe, shm, &mut of_rxe[peer].received, &of_shm[peer].received)
            }
            _ => return false,
        };
        let [rxe, shm] = [rxe, shm].map(|status| Completion { id, outcome: Err(status) });
        let found = changed.iter_mut().find(|done| **done == rxe && model.contains(&shm));
        found.map(|done| *done = shm).is_some()
    }

    /// The bytes that `aspect` names, and the end that has them.
    pub fn ranges(&self, aspect: Aspect) -> (usize, Vec<Range<usize>>) {
        let (end, pieces) = match (aspect, self.receive) {
            (LocalBytes, _) => (self.step.end, &self.request.pieces[..]),
            (RemoteBytes, _) => (self.step.peer(), std::slice::from_ref(&self.request.remote)),
            (ReceiveBytes, Some(receive)) => (self.step.peer(), &receive.pieces[..]),
            _ => (self.step.end, &[][..]),
        };
        // No device may touch a piece that is itself at fault, beyond what its key does cover.
        let covered = |piece: &Piece| match piece.flaw {
            None => Some(piece.range()),
            Some(Flaw::Past) => Some(piece.offset..piece.zone.start() + ZONE_BYTES),
            Some(_) => None,
        };
        (end, pieces.iter().filter(|piece| piece.length > 0).filter_map(covered).collect())
    }
}
