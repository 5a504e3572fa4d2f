//! Two devices that take the same steps, and the comparison after each.

use crate::allowed::{self, Aspect, Difference, Incident, Situation};
use crate::coverage::Coverage;
use crate::ledger::{Ledger, note_call};
use crate::step::*;
use crate::world::{Answer, World};
use anyhow::{bail, ensure};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::{PATIENCE, Result};
use std::thread;
use std::time::{Duration, Instant};

pub struct Twins {
    reference: World,
    subject: World,
    allowed: &'static [Difference],
    pub ledger: Ledger,
    /// How long the two may differ once the requests have completed, as rxe fails a responder and
    /// flushes its receives a little later.
    pub grace: Duration,
}

impl Twins {
    pub fn new(reference: &Device, subject: &Device) -> Result<Self> {
        let allowed = if reference.provider() == Some(Provider::Rxe) { allowed::RXE } else { &[] };
        let (reference, subject, mut ledger) =
            (World::new(reference)?, World::new(subject)?, Ledger::default());
        for (end, facts) in ledger.iter_mut().enumerate() {
            facts.memory = subject.memory(end).to_vec();
        }
        Ok(Self { reference, subject, allowed, ledger, grace: PATIENCE })
    }

    /// Runs a step on both, and fails unless answers, completions, states and memory agree.
    pub fn take(&mut self, step: &Step, coverage: &mut Coverage) -> Result<()> {
        let (expected, answer) = (self.reference.start(step), self.subject.start(step));
        let situation = allowed::after_failure(step, &self.ledger);
        let excuse = self.differences_for(situation).find(|difference| match difference.what {
            Aspect::LateFlush => answer == expected,
            Aspect::Acceptance => expected == Answer::Done && matches!(answer, Answer::Failed(_)),
            _ => false,
        });
        ensure!(
            answer == expected || excuse.is_some(),
            "the answers differ: {answer:?}, and {expected:?} on the reference"
        );
        note_call(&mut self.ledger, step, answer);

        // A move to ERR makes rxe flush, and leaves the library with one idea of both states.
        if let Some(difference) = excuse {
            coverage.note_difference(difference);
            self.reference.modify(step.end, Change::Abort);
        }
        let used = self.settle(step, answer)?;
        if excuse.is_some() {
            self.subject.modify(step.end, Change::Abort);
        }

        let incident = Incident::find(step, &self.ledger, &self.subject.effects);
        coverage.note_step(step, answer, &self.ledger, &self.subject.effects, incident.as_ref());
        used.into_iter().for_each(|difference| coverage.note_difference(difference));
        if let Some(incident) = &incident {
            for difference in self.differences_for(incident.situation()) {
                if self.level(incident, difference.what)? {
                    coverage.note_difference(difference);
                }
            }
        }
        for (end, facts) in self.ledger.iter_mut().enumerate() {
            facts.note_effects(&self.subject.effects[end]);
            facts.memory = self.subject.memory(end).to_vec();
            let expected = self.reference.memory(end).to_vec();
            if facts.memory != expected {
                let at = facts.memory.iter().zip(&expected).position(|(one, other)| one != other);
                bail!("the memory of end {end} differs, first at {}", at.expect("it differs"));
            }
        }
        Ok(())
    }

    fn differences_for(
        &self,
        situation: Option<Situation>,
    ) -> impl Iterator<Item = &'static Difference> + use<> {
        self.allowed.iter().filter(move |difference| Some(difference.when) == situation)
    }

    /// Waits until the effects agree, and returns the differences that this took.
    fn settle(&mut self, step: &Step, answer: Answer) -> Result<Vec<&'static Difference>> {
        let last = match answer {
            Answer::Refused(accepted, _) => step.requests().iter().take(accepted).next_back(),
            _ => step.requests().last(),
        };
        let has_ended = |world: &World| {
            last.is_none_or(|last| {
                world.effects[step.end].sent.iter().any(|done| done.id == last.id)
            })
        };
        let (mut deadline, mut had_ended) = (Instant::now() + PATIENCE, false);
        loop {
            let is_overdue = Instant::now() >= deadline;
            self.reference.observe()?;
            self.subject.observe()?;
            let (mut expected, effects) = (self.reference.effects.clone(), &self.subject.effects);
            // A completion proves its request's effects only to a look that comes after it.
            if had_ended || last.is_none() {
                let mut used = Vec::new();
                if let Some(incident) = Incident::find(step, &self.ledger, effects) {
                    let differences = self.differences_for(incident.situation());
                    used.extend(
                        differences.filter(|it| incident.restate(it.what, &mut expected, effects)),
                    );
                }
                if expected == *effects {
                    return Ok(used);
                }
            }
            if !had_ended && has_ended(&self.reference) && has_ended(&self.subject) {
                (deadline, had_ended) = (Instant::now() + self.grace, true);
                continue;
            }
            ensure!(
                !is_overdue,
                "the completions or states differ:\n{effects:?}\nand on the reference\n{expected:?}"
            );
            thread::sleep(Duration::from_micros(50));
        }
    }

    /// Gives the reference the subject's bytes where `aspect` lets them differ, and says if they did.
    fn level(&self, incident: &Incident, aspect: Aspect) -> Result<bool> {
        let ((end, ranges), mut differed) = (incident.ranges(aspect), false);
        for range in ranges {
            let bytes = self.subject.memory(end).slice(range.clone())?.to_vec();
            let other = self.reference.memory(end).slice(range)?;
            differed |= other.to_vec() != bytes;
            other.write(0, &bytes)?;
        }
        Ok(differed)
    }
}
