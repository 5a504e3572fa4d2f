//! What both devices have agreed on so far.

use crate::step::*;
use crate::world::{Answer, Effects};
use rdma_verbs::{Access, QpState};
use std::collections::VecDeque;

/// The facts about one end.
#[derive(Default)]
pub struct Facts {
    pub state: QpState,
    /// What its queue pair lets the peer do.
    pub rights: Access,
    pub deregistered: Vec<Zone>,
    /// Those that are posted, the oldest first.
    pub receives: VecDeque<Receive>,
    pub memory: Vec<u8>,
}

impl Facts {
    /// Whether it answers its peer.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, QpState::RTR | QpState::RTS)
    }

    pub fn note_effects(&mut self, effects: &Effects) {
        self.state = effects.state;
        self.receives.retain(|receive| effects.received.iter().all(|done| done.id != receive.id));
    }
}

pub type Ledger = [Facts; 2];

/// Notes what a step's call changes, before any of it completes.
pub fn note_call(ledger: &mut Ledger, step: &Step, answer: Answer) {
    if answer != Answer::Done {
        return;
    }
    if let Some((end, receive)) = step.receive() {
        ledger[end].receives.push_back(receive.clone());
    }
    let facts = &mut ledger[step.end];
    match step.action {
        Action::Modify(Change::Reset) | Action::Replace => facts.receives.clear(),
        Action::Modify(Change::Init) => facts.rights = Access::REMOTE_ALL,
        Action::Modify(Change::Rights(rights)) => facts.rights = rights,
        Action::Register(zone) => facts.deregistered.retain(|other| *other != zone),
        Action::Deregister(zone) => {
            facts.deregistered.push(zone);
            let pieces = facts.receives.iter_mut().flat_map(|receive| &mut receive.pieces);
            for piece in pieces.filter(|piece| piece.zone == zone) {
                piece.flaw = Some(Flaw::Deregistered);
            }
        }
        _ => {}
    }
}
