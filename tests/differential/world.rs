//! Two raw queue pairs on one device, which carry out steps.
#![allow(unsafe_code)]

use crate::step::*;
use anyhow::ensure;
use rdma_verbs::raw::{
    CompletionQueue, LocalKey, MemoryRegion, QueuePair, RemoteAddress, SendOperation, SendRequest,
    Sge, Success,
};
use rdma_verbs::{
    Access, AckTimeout, AddressVector, Device, ErrorKind, GlobalRoute, PostError, ProtectionDomain,
    QpAttributes, QpState, Region, RemoteKey, RnrTimer, Status,
};
use rdma_verbs_tests::{PATIENCE, Result, pattern};
use std::thread;
use std::time::Duration;

/// Changes a key into one that no registration has, on either device.
const KEY_DAMAGE: u32 = 0x54;

/// What the step's call returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Done,
    /// A post was refused, after this many requests.
    Refused(usize, PostError),
    Failed(ErrorKind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub outcome: Result<Success, Status>,
}

/// What a step has led to at one end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub state: QpState,
    pub sent: Vec<Completion>,
    pub received: Vec<Completion>,
}

pub struct World {
    ends: [End; 2],
    pub effects: [Effects; 2],
    path: AddressVector,
}

/// The fields are dropped in this order, so the memory outlives its users.
struct End {
    qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    registrations: [Option<MemoryRegion>; Zone::ALL.len()],
    /// Those of each zone's latest registration, which may have ended.
    keys: [(LocalKey, RemoteKey); Zone::ALL.len()],
    memory: Region,
    other_pd: ProtectionDomain,
}

impl End {
    fn new(device: &Device, seed: u64) -> Result<Self> {
        let context = device.open()?;
        let (pd, other_pd) = (context.alloc_pd()?, context.alloc_pd()?);
        let (sent, received) =
            (CompletionQueue::create(&context, 64)?, CompletionQueue::create(&context, 64)?);
        let qp = QueuePair::create_rc(&pd, &sent, &received, LIMITS)?;
        ensure!(qp.limits() == LIMITS, "{} grants {:?}", device.name(), qp.limits());
        let memory = pd.region(MEMORY_BYTES, Access::empty())?;
        memory.write(0, &pattern(seed, MEMORY_BYTES))?;
        let (registrations, keys) = Default::default();
        let mut end = Self { qp, sent, received, registrations, keys, memory, other_pd };
        Zone::ALL.into_iter().try_for_each(|zone| end.register(zone))?;
        Ok(end)
    }

    fn register(&mut self, zone: Zone) -> rdma_verbs::Result<()> {
        let pd = if zone == Zone::Stranger { &self.other_pd } else { self.qp.pd() };
        let start = self.memory.as_ptr().wrapping_add(zone.start());
        // SAFETY: the zone lies in a region, which lends no reference and outlives the registration.
        let made = unsafe { MemoryRegion::register(pd, start, ZONE_BYTES, zone.access()) }?;
        self.keys[zone as usize] = (made.local_key(), made.remote_key());
        self.registrations[zone as usize] = Some(made);
        Ok(())
    }

    /// A piece's address, and what to change in its key.
    fn locate(&self, piece: &Piece) -> (u64, u32) {
        assert!(piece.range().end <= MEMORY_BYTES, "{piece:?} leaves the memory");
        let damage = if piece.flaw == Some(Flaw::Key) { KEY_DAMAGE } else { 0 };
        ((self.memory.as_ptr().expose_provenance() + piece.offset) as u64, damage)
    }

    fn list(&self, pieces: &[Piece]) -> Vec<Sge> {
        let sge = |piece: &Piece| {
            let (address, damage) = self.locate(piece);
            let key = LocalKey(self.keys[piece.zone as usize].0.0 ^ damage);
            Sge { address, length: piece.length as u32, key }
        };
        pieces.iter().map(sge).collect()
    }

    fn remote(&self, piece: &Piece) -> RemoteAddress {
        let (address, damage) = self.locate(piece);
        RemoteAddress { address, key: RemoteKey(self.keys[piece.zone as usize].1.0 ^ damage) }
    }
}

impl World {
    pub fn new(device: &Device) -> Result<Self> {
        let ends = [End::new(device, 0)?, End::new(device, 1)?];
        let context = ends[0].qp.pd().context();
        let gid = context.select_gid(1, None)?;
        let path = AddressVector {
            port: 1,
            route: Some(GlobalRoute::new(gid.index.try_into()?, gid.gid)),
            dest_lid: context.query_port(1)?.lid,
            ..AddressVector::default()
        };
        Ok(Self { ends, effects: Default::default(), path })
    }

    pub fn memory(&self, end: usize) -> &Region {
        &self.ends[end].memory
    }

    /// Starts a step, and forgets the completions of the last.
    pub fn start(&mut self, step: &Step) -> Answer {
        self.effects = Default::default();
        let end = &mut self.ends[step.end];
        match &step.action {
            Action::Post(requests) => self.post(step.end, requests),
            Action::Receive(receive) => self.receive(step.end, receive),
            Action::Hold(_, release) => {
                let answer = self.post(step.end, step.requests());
                // Time to find the receive missing. The outcome is the same without it.
                thread::sleep(Duration::from_millis(1));
                match (answer, release) {
                    (Answer::Done, Some(receive)) => self.receive(step.peer(), receive),
                    (Answer::Done, None) => self.modify(step.end, Change::Abort),
                    _ => answer,
                }
            }
            Action::Modify(change) => self.modify(step.end, *change),
            Action::Replace => {
                let made = QueuePair::create_rc(end.qp.pd(), &end.sent, &end.received, LIMITS);
                answer_of(made.map(|qp| end.qp = qp))
            }
            Action::Deregister(zone) => {
                let registration = end.registrations[*zone as usize].take();
                answer_of(registration.expect("the zone is registered").deregister())
            }
            Action::Register(zone) => answer_of(end.register(*zone)),
        }
    }

    /// Adds what has happened since to the effects.
    pub fn observe(&mut self) -> Result<()> {
        for (end, effects) in self.ends.iter_mut().zip(&mut self.effects) {
            effects.state = end.qp.state()?;
            let queues =
                [(&mut end.sent, &mut effects.sent), (&mut end.received, &mut effects.received)];
            for (cq, seen) in queues {
                for done in cq.poll() {
                    ensure!(done.qp_number() == end.qp.number(), "{done:?} has another's number");
                    let mut outcome = done.result().map_err(|failure| failure.status);
                    // It means nothing on a connection, where rxe still claims a route header.
                    outcome.iter_mut().for_each(|success| success.origin = Default::default());
                    seen.push(Completion { id: done.id(), outcome });
                }
            }
        }
        Ok(())
    }

    fn post(&mut self, end: usize, requests: &[Request]) -> Answer {
        let lists: Vec<_> =
            requests.iter().map(|request| self.ends[end].list(&request.pieces)).collect();
        let translate = |(request, pieces): (&Request, _)| {
            let (at, operand) = (self.ends[1 - end].remote(&request.remote), request.operand);
            let operation = match request.kind {
                Kind::Send => SendOperation::Send { imm: None },
                Kind::SendImm => SendOperation::Send { imm: Some(operand as u32) },
                Kind::Write => SendOperation::Write { to: at, imm: None },
                Kind::WriteImm => SendOperation::Write { to: at, imm: Some(operand as u32) },
                Kind::Read => SendOperation::Read { from: at },
                Kind::FetchAdd => SendOperation::FetchAdd { word: at, add: operand },
                Kind::CompareSwap => {
                    SendOperation::CompareSwap { word: at, expected: operand, new: !operand }
                }
            };
            SendRequest::new(request.id, operation, pieces).with_flags(request.flags)
        };
        let batch: Vec<_> =
            requests.iter().zip(lists.iter().map(Vec::as_slice)).map(translate).collect();
        // SAFETY: every piece lies in the end's region, which outlives the queue pair.
        let Err(mut refusal) = (unsafe { self.ends[end].qp.send.post_batch(batch) }) else {
            return Answer::Done;
        };
        if let PostError::Misaligned { address } = &mut refusal.error {
            *address -= self.memory(1 - end).as_ptr().addr() as u64;
        }
        Answer::Refused(refusal.accepted, refusal.error)
    }

    fn receive(&mut self, end: usize, receive: &Receive) -> Answer {
        let pieces = self.ends[end].list(&receive.pieces);
        // SAFETY: as in `post`.
        let posted = unsafe { self.ends[end].qp.post_recv(receive.id, &pieces) };
        posted.map_or_else(|error| Answer::Refused(0, error), |()| Answer::Done)
    }

    pub fn modify(&self, end: usize, change: Change) -> Answer {
        let to = |state| QpAttributes { state: Some(state), ..QpAttributes::default() };
        let attributes = match change {
            Change::Reset => to(QpState::RESET),
            Change::Abort => to(QpState::ERR),
            Change::Bare(state) => to(state),
            Change::Rights(access) => QpAttributes { access: Some(access), ..Default::default() },
            Change::Init => QpAttributes {
                port: Some(1),
                pkey_index: Some(0),
                access: Some(Access::REMOTE_ALL),
                ..to(QpState::INIT)
            },
            Change::ReadyToReceive(psn) => QpAttributes {
                path: Some(self.path),
                path_mtu: Some(MTU),
                dest_qp_number: Some(self.ends[1 - end].qp.number()),
                recv_psn: Some(psn),
                responder_depth: Some(4),
                rnr_timer: Some(RnrTimer::at_least(Duration::from_micros(500))),
                ..to(QpState::RTR)
            },
            Change::ReadyToSend(psn, temper) => {
                let (timeout, retries, rnr_retries) = match temper {
                    Temper::Strict(rnr_retries) => (PATIENCE, 7, rnr_retries),
                    Temper::Patient => (PATIENCE, 7, 7),
                    Temper::Hasty => (Duration::from_millis(1), 1, 0),
                };
                QpAttributes {
                    send_psn: Some(psn),
                    initiator_depth: Some(4),
                    ack_timeout: Some(AckTimeout::at_least(timeout)),
                    retries: Some(retries),
                    rnr_retries: Some(rnr_retries),
                    ..to(QpState::RTS)
                }
            }
        };
        answer_of(self.ends[end].qp.modify(&attributes))
    }
}

fn answer_of(result: rdma_verbs::Result<()>) -> Answer {
    result.map_or_else(|error| Answer::Failed(error.kind()), |()| Answer::Done)
}
