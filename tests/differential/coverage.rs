//! What the sequences have reached.

use crate::allowed::{Difference, Incident};
use crate::ledger::Ledger;
use crate::step::*;
use crate::world::{Answer, Effects};
use rdma_verbs::raw::SendFlags;
use std::collections::BTreeMap;
use std::fmt::{self, Debug};

/// How often each thing has happened.
#[derive(Default)]
pub struct Coverage(BTreeMap<String, usize>);

/// Each line is a start, and the ends that it must have been seen with.
const REQUIRED: &[(&str, &str)] = &[
    ("done", "Send SendImm Write WriteImm Read FetchAdd CompareSwap"),
    ("done", "inline unsignalled fenced list empty long swap late"),
    ("request", "LOCAL_PROTECTION REMOTE_ACCESS REMOTE_INVALID_REQUEST REMOTE_OPERATION"),
    ("request", "RNR_RETRY_EXCEEDED RETRY_EXCEEDED FLUSHED"),
    ("receive", "RECV RECV_WRITE_IMM LOCAL_LENGTH LOCAL_PROTECTION FLUSHED"),
    ("local flaw", "Key Before Past Rights Domain Deregistered"),
    ("remote flaw", "Key Before Past Rights Domain Deregistered"),
    ("receive flaw", "Key Before Past Rights Domain Deregistered"),
    ("situation", "BadSource BadReadSink BadAtomicSink ShortReceive BadReceive"),
    ("situation", "BadImmediateWrite UnexpectedImmediateWrite"),
    ("refused Post", "WrongState QueueFull TooManyPieces InlineTooLong ReadOnlySink"),
    ("refused Post", "AtomicSink Misaligned"),
    ("refused Receive", "WrongState QueueFull TooManyPieces"),
    ("failed Modify", "InvalidState InvalidArgument"),
    ("change", "Reset Init ReadyToReceive ReadyToSend Abort Rights"),
    ("reset from", "RTS ERR"),
    ("action", "Hold Replace Deregister Register"),
];

/// The name of a variant, without its fields.
fn name(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
}

impl Coverage {
    fn note(&mut self, start: &str, end: &str) {
        *self.0.entry(format!("{start} {end}")).or_default() += 1;
    }

    pub fn note_difference(&mut self, difference: &Difference) {
        self.note("allowed difference", &format!("{:?}: {}", difference.when, difference.reason));
    }

    /// The ledger does not have the effects yet.
    pub fn note_step(
        &mut self,
        step: &Step,
        answer: Answer,
        ledger: &Ledger,
        effects: &[Effects; 2],
        incident: Option<&Incident>,
    ) {
        let action = name(&step.action);
        match (answer, &step.action) {
            (Answer::Refused(_, error), _) => {
                self.note(&format!("refused {action}"), &name(&error))
            }
            (Answer::Failed(kind), _) => self.note(&format!("failed {action}"), &name(&kind)),
            (Answer::Done, Action::Modify(change)) => {
                self.note("change", &name(change));
                if *change == Change::Reset {
                    self.note("reset from", &name(&ledger[step.end].state));
                }
            }
            (Answer::Done, _) => self.note("action", &action),
        }
        for done in effects.iter().flat_map(|effects| &effects.received) {
            self.note(
                "receive",
                &done.outcome.map_or_else(|status| name(&status), |it| name(&it.opcode)),
            );
        }
        let sent = &effects[step.end].sent;
        sent.iter()
            .filter_map(|done| done.outcome.err())
            .for_each(|status| self.note("request", &name(&status)));
        // A success proves that of every request before it.
        let confirmed = sent.iter().rfind(|done| done.outcome.is_ok()).map_or(0, |done| done.id);
        for request in step.requests().iter().filter(|request| request.id <= confirmed) {
            self.note_success(step, request, &ledger[step.peer()].memory);
        }
        let Some(incident) = incident else { return };
        for (start, flaw) in
            ["local flaw", "remote flaw", "receive flaw"].iter().zip(incident.flaws())
        {
            flaw.inspect(|flaw| self.note(start, &name(flaw)));
        }
        incident.situation().inspect(|situation| self.note("situation", &name(situation)));
    }

    fn note_success(&mut self, step: &Step, request: &Request, peer_memory: &[u8]) {
        let Request { kind, flags, pieces, remote, operand, .. } = request;
        self.note("done", &name(kind));
        for (quality, has_it) in [
            ("inline", flags.contains(SendFlags::INLINE)),
            ("unsignalled", !flags.contains(SendFlags::SIGNALED)),
            ("fenced", flags.contains(SendFlags::FENCE)),
            ("list", pieces.len() > 1),
            ("empty", remote.length == 0),
            ("long", MTU.bytes().is_some_and(|packet| remote.length > packet as usize)),
            (
                "swap",
                *kind == Kind::CompareSwap && peer_memory[remote.range()] == operand.to_ne_bytes(),
            ),
            ("late", matches!(step.action, Action::Hold(..))),
        ] {
            if has_it {
                self.note("done", quality);
            }
        }
    }

    /// What should have happened, and has not.
    pub fn missing(&self) -> Vec<String> {
        let required = REQUIRED
            .iter()
            .flat_map(|(start, ends)| ends.split(' ').map(move |end| format!("{start} {end}")));
        required.filter(|event| !self.0.contains_key(event)).collect()
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(event, count)| writeln!(f, "{count:6} {event}"))
    }
}
