//! One end's part in a session: it makes its objects, connects, runs rounds and takes all down.

use crate::fault::{Fault, demand};
use crate::ledger::Ledger;
use crate::level::{self, Done, Level, Peer};
use crate::line::Line;
use crate::memory::Memory;
use crate::plan::{EndPlan, Plan, Window};
use crate::script::{Author, Op, Request};
use crate::tally::{Count, Tally};
use crate::worker::Worker;
use anyhow::Context;
use fastrand::Rng;
use rdma_verbs::testing::TestDevice;
use rdma_verbs::{Features, ProtectionDomain, RemoteRegion, Status, cm};
use rdma_verbs_tests::Result;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{array, thread};

/// Its fields are dropped in the order that works.
pub struct Session<'a> {
    pub done: Vec<Done>,
    pub connections: Vec<cm::Connection>,
    pub level: Box<dyn Level>,
    pub memory: Memory,
    pub peer: Peer,
    pub pd: ProtectionDomain,
    pub ledger: Ledger<'a>,
    /// The strand that waits to have drained.
    pub draining: Option<usize>,
    /// How many more requests it posts before its next chore.
    pub until_chore: usize,
    /// For choices that the peer need not know.
    pub rng: Rng,
    pub tally: &'a mut Tally,
    pub role: &'a Role<'a>,
}

/// What an end is given.
pub struct Role<'a> {
    pub worker: &'a Worker,
    pub lane: usize,
    pub side: usize,
    pub plan: Plan,
    pub line: &'a Line,
    /// The lane's trouble before either end began.
    pub trouble: u64,
}

impl Role<'_> {
    pub fn was_disturbed(&self) -> bool {
        self.trouble % 2 == 1 || self.worker.board.trouble(self.lane) != self.trouble
    }

    pub fn end(&self) -> &EndPlan {
        &self.plan.ends[self.side]
    }

    pub fn test_device(&self) -> Option<&TestDevice> {
        let devices = self.worker.test_devices.as_ref().filter(|_| self.plan.prefers_test_devices);
        devices.map(|devices| &devices[self.side])
    }

    fn open_pd(&self) -> Result<ProtectionDomain> {
        let common = self.worker.common_pd()?;
        Ok(match self.test_device() {
            Some(device) => device.open()?.alloc_pd()?,
            None if self.end().has_own_context => common.context().device().open()?.alloc_pd()?,
            None => common,
        })
    }

    /// Lets an error pass if something explains it. Of two ends that fail together, the first finds
    /// the line alive, so they cannot excuse each other.
    fn judge(&self, error: anyhow::Error, tally: &mut Tally) -> Result<()> {
        let is_explained = self.was_disturbed() || self.line.is_dead();
        let has_failed = &self.worker.board.has_failed;
        if error.is::<Fault>() || !(is_explained || self.plan.is_impatient) {
            has_failed.store(true, SeqCst);
            return Err(error);
        }
        if has_failed.load(SeqCst) {
            eprintln!("meanwhile in lane {}, end {}: {error:#}", self.lane, self.side);
        }
        tally.note(if is_explained { Count::Broken } else { Count::GaveUp });
        Ok(())
    }
}

pub fn run(role: &Role<'_>) -> Result<()> {
    let (&Role { worker, lane, side, line, .. }, mut tally) = (role, Tally::new());
    let outcome = match Session::new(role, &mut tally) {
        Ok(session) => session.run(),
        Err(error) => role.judge(error, &mut tally),
    };
    line.hang_up();
    worker.board.add(role.end().is_raw.into(), &mut tally);
    if role.was_disturbed() {
        // Sessions may fail at once while the disturbance lasts.
        thread::sleep(Duration::from_millis(10));
    }
    outcome.with_context(|| {
        let (disturbed, plan) = (role.was_disturbed(), &role.plan);
        format!("lane {lane}, end {side}, disturbed: {disturbed}, in {plan:?}")
    })
}

impl<'a> Session<'a> {
    fn new(role: &'a Role<'a>, tally: &'a mut Tally) -> Result<Self> {
        let (pd, plan, side) = (role.open_pd()?, &role.plan, role.side);
        let mut rng = Rng::with_seed(plan.seed.rotate_left(17) ^ side as u64);
        tally.note(Count::Session);
        Ok(Self {
            done: Vec::new(),
            connections: Vec::new(),
            level: level::open(&pd, plan, side)?,
            memory: Memory::new(&pd, plan, side)?,
            peer: Peer::default(),
            pd,
            ledger: Ledger::new(plan, side),
            draining: None,
            until_chore: rng.usize(..plan.requests),
            rng,
            tally,
            role,
        })
    }

    fn run(mut self) -> Result<()> {
        if let Err(error) = self.converse() {
            self.check_status()?;
            self.role.judge(error, self.tally).inspect_err(|_| self.role.line.hang_up())?;
        }
        self.role.line.hang_up();
        self.take_down().context("while taking it down")
    }

    /// A peer that is silent explains only some statuses. One that has left may have revoked keys.
    fn check_status(&self) -> Result<()> {
        let Some(status) = self.ledger.failure.filter(|_| !self.role.line.is_dead()) else {
            return Ok(());
        };
        let of_silence = [Status::RETRY_EXCEEDED, Status::FLUSHED, Status::CANCELLED];
        // The kernel's drivers report a killed peer and a lost link in many ways.
        let Role { worker, plan, .. } = self.role;
        let is_kernel = worker.board.is_rxe.load(SeqCst) || plan.has(Features::ERROR_IS_FINAL);
        let is_cut_off = is_kernel && self.role.was_disturbed();
        demand!(of_silence.contains(&status) || is_cut_off, "a request failed: {status}");
        Ok(())
    }

    fn converse(&mut self) -> Result<()> {
        let Role { plan, side, line, .. } = self.role;
        let (mut own, mut other) = (Author::new(plan, *side), Author::new(plan, 1 - side));
        let (mut common_rng, mut theirs) = (Rng::with_seed(plan.seed.rotate_left(32)), Vec::new());
        self.connect()?;
        for round in 0..plan.rounds {
            if round > 0 && plan.has(Features::RESET) && common_rng.u8(..24) == 0 {
                self.reconnect().context("while connecting again")?;
            }
            self.tidy()?;
            if self.role.end().window.is_some() {
                self.run_alone(Op::Bind)?;
            }
            for (number, strand) in self.ledger.strands.iter_mut().enumerate() {
                own.write(number, &mut strand.script);
                strand.begin();
                other.write(number, &mut theirs);
                strand.awaited.extend(theirs.iter().filter(|request| request.is_message()));
                theirs
                    .iter()
                    .filter(|request| request.is_write())
                    .for_each(|w| self.memory.expect(w));
            }
            self.swap_offers()?;
            if self.role.end().leaves && round + 1 == plan.rounds {
                self.tally.note(Count::Leave);
                return self.pump_half();
            }
            self.pump().with_context(|| format!("in round {round}"))?;
            line.meet()?;
            if plan.is_reliable() {
                self.memory
                    .check_complete(&other.words)
                    .context("in the memory that the peer writes")?;
            } else {
                self.await_stragglers()?;
            }
            if self.role.end().window == Some(Window::InvalidatedHere) {
                self.run_alone(Op::Invalidate)?;
            }
            let board = self.role.worker.board;
            board.lanes[self.role.lane].rounds.fetch_add(1, SeqCst);
            board.add(self.role.end().is_raw.into(), self.tally);
        }
        line.meet()?;
        if !self.role.was_disturbed() {
            let dropped: usize =
                self.ledger.strands.iter().map(|strand| strand.awaited.len()).sum();
            self.tally.add(Count::Dropped, dropped as u64);
        }
        Ok(())
    }

    /// Runs one request on the window, between rounds.
    fn run_alone(&mut self, op: Op) -> Result<()> {
        let strand = &mut self.ledger.strands[0];
        strand.script.clear();
        strand.script.push(Request { op, ..<_>::default() });
        strand.begin();
        self.pump()
    }

    /// It also tells the peer that this end is ready.
    fn swap_offers(&mut self) -> Result<()> {
        let target = self.memory.remote_target()?;
        let key = self.memory.window.as_ref().map_or(target.start().key, |window| window.key());
        let window = RemoteRegion::new(target.start().address, target.len(), key)?;
        let own = [self.memory.noise.remote()?, target, window].map(|region| region.to_bytes());
        let heard: [u8; 3 * RemoteRegion::LEN] =
            self.role.line.swap(array::from_fn(|at| own.as_flattened()[at]))?;
        let region = |n: usize| {
            RemoteRegion::from_bytes(&heard[n * RemoteRegion::LEN..][..RemoteRegion::LEN])
        };
        self.peer.memory = Some([region(0)?, region(1)?, region(2)?]);
        Ok(())
    }

    /// Fails the queue pairs, and waits for what they owe.
    pub fn abort(&mut self) -> Result<()> {
        self.tally.note(Count::Abort);
        (0..self.role.plan.strands).try_for_each(|strand| self.level.handle(strand).abort())?;
        // At the raw level, siw does not flush everything.
        if self.role.end().is_raw && self.role.plan.has(Features::ERROR_IS_FINAL) {
            return Ok(());
        }
        self.settle(!self.role.end().shares_receives).context("after an abort")
    }

    fn take_down(&mut self) -> Result<()> {
        if self.rng.bool() {
            self.disconnect();
        }
        match self.role.end().aborts {
            true => self.abort()?,
            false => self.tally.note(Count::Close),
        }
        self.memory.window = None;
        self.level.close();
        if !self.role.end().is_raw {
            self.settle(true).context("after closing")?;
        }
        self.collect()?;
        self.level.check_idle()?;
        self.memory.check_partial().context("in the memory that the peer writes")
    }
}
