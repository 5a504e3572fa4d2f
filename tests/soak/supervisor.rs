//! Starts the workers, disturbs them, watches that they get on, and reports.

use crate::board::{Board, ELDER, LANES, WORKERS};
use crate::plan::{self, Plan};
use crate::pump::HANG;
use crate::site::Site;
use crate::tally::Count;
use crate::worker;
use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, alarm};
use rdma_verbs::{Device, Features, Provider};
use rdma_verbs_tests::{Result, await_while, is_guest};
use std::path::Path;
use std::process::Child;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const PROGRESS_EVERY: Duration = Duration::from_secs(60);

/// How far a run goes. It always has each disturbance once.
struct Goal {
    operations: u64,
    time: Duration,
    /// It goes on until it has done all that the device can do.
    is_thorough: bool,
    is_long: bool,
}

fn setting(name: &str) -> Result<Option<u64>> {
    let name = format!("RDMA_VERBS_SOAK_{name}");
    env::var(&name).ok().map(|text| text.parse().context(name)).transpose()
}

impl Goal {
    fn from_environment() -> Result<Self> {
        let (operations, seconds) = (setting("OPERATIONS")?, setting("SECONDS")?);
        let is_long = operations.or(seconds).is_some();
        let time = Duration::from_secs(seconds.unwrap_or(0));
        let operations = operations.unwrap_or(0);
        Ok(Self { operations, time, is_thorough: is_long || !is_guest(), is_long })
    }
}

pub fn run(device: &Device) -> Result<()> {
    let (goal, seed) = (Goal::from_environment()?, setting("SEED")?.unwrap_or(1));
    if goal.is_long {
        alarm::cancel();
    }
    let folder = tempfile::tempdir()?;
    let board = Board::open(folder.path())?;
    board.seed.store(seed, SeqCst);
    board.is_rxe.store(device.provider() == Some(Provider::Rxe), SeqCst);
    let site = Site::new(device, board)?;
    // Only `shm0` is so fast that making and closing objects would take most of a long run.
    let is_fast = goal.is_long && matches!(site, Site::Shm);
    board.most_rounds.store(if is_fast { 100 } else { 6 }, SeqCst);
    let features = plan::usable_features(&device.open()?);
    let name = device.provider().context("the device has no provider")?;

    let (folder, start) = (folder.path(), Instant::now());
    let mut crew = Crew { board, site: &site, folder, features, children: Vec::new() };
    let outcome = crew.walk(&goal, Rng::with_seed(seed), &name.to_string());
    let totals = board.totals();
    let (operations, seconds) = (totals.of(Count::Operation), start.elapsed().as_secs_f64());
    println!("\n{name}, seed {seed}: {operations} operations in {seconds:.1} s\n{totals}");
    outcome.with_context(|| format!("the walk with seed {seed} failed on {name}"))
}

struct Crew<'a> {
    board: &'static Board,
    site: &'a Site,
    folder: &'a Path,
    features: Features,
    children: Vec<Child>,
}

impl Crew<'_> {
    fn walk(&mut self, goal: &Goal, mut rng: Rng, name: &str) -> Result<()> {
        let (board, objects) = (self.board, self.site.kernel_objects()?);
        for number in 0..WORKERS {
            let child = worker::spawn(number, self.folder, self.site.device_name())?;
            self.children.push(child);
        }
        let mut deck = vec![Count::Kill, Count::Stop];
        deck.extend(
            self.site.interface().iter().flat_map(|_| [Count::LinkDown, Count::AddressChange]),
        );
        let (start, mut reports) = (Instant::now(), 1);
        for turn in 0.. {
            self.await_rounds()?;
            let totals = board.totals();
            let operations = totals.of(Count::Operation);
            let is_varied = !goal.is_thorough || totals.missing(self.features).is_empty();
            if deck.iter().all(|&kind| totals.inflicted(kind) > 0)
                && operations >= goal.operations
                && start.elapsed() >= goal.time
                && is_varied
            {
                break;
            }
            if start.elapsed() > PROGRESS_EVERY * reports {
                let missing = totals.missing(self.features);
                println!("{name}: {operations} operations so far; not reached: {missing:?}");
                reports += 1;
            }
            if turn % deck.len() == 0 {
                rng.shuffle(&mut deck);
            }
            let calm = if goal.is_long || turn >= deck.len() { 1500 } else { 100 };
            thread::sleep(Duration::from_millis(rng.u64(..calm)));
            let kind = deck[turn % deck.len()];
            // These can fail rxe's queue pair 1 for good, and with it the connection manager.
            if board.is_rxe.load(SeqCst) && matches!(kind, Count::LinkDown | Count::AddressChange) {
                if start.elapsed() < goal.time / 2 || !is_varied {
                    continue;
                }
                board.shuns_manager.store(true, SeqCst);
            }
            self.disturb(kind, goal, &mut rng)?;
        }

        board.is_over.store(true, SeqCst);
        let is_closed = || board.workers.iter().all(|worker| worker.has_closed.load(SeqCst));
        self.await_that(|| "the workers have not closed everything".into(), is_closed)?;
        await_while(|| Ok(self.site.kernel_objects()? != objects)).with_context(|| {
            format!("the kernel had {objects:?}, and now has {:?}", self.site.kernel_objects())
        })?;
        board.is_dismissed.store(true, SeqCst);
        for (number, child) in self.children.iter_mut().enumerate() {
            let status = child.wait()?;
            ensure!(status.success(), "worker {number} ended with {status}");
        }
        Ok(())
    }

    fn disturb(&mut self, kind: Count, goal: &Goal, rng: &mut Rng) -> Result<()> {
        let (board, site) = (self.board, self.site);
        let (anyone, mortal) = (rng.usize(..WORKERS), rng.usize(ELDER + 1..WORKERS));
        let is_lasting = goal.is_long && rng.u8(..8) == 0;
        let outage = Duration::from_millis(rng.u64(1..if is_lasting { 2500 } else { 200 }));
        match (kind, site.interface()) {
            (Count::Kill, _) => board.disturb(kind, &[mortal], || {
                self.check_alive()?;
                self.children[mortal].kill()?;
                self.children[mortal].wait()?;
                board.workers[mortal].has_started.store(false, SeqCst);
                self.children[mortal] = worker::spawn(mortal, self.folder, site.device_name())?;
                let has_started = || board.workers[mortal].has_started.load(SeqCst);
                self.await_that(|| "a new worker has not started".into(), has_started)
            }),
            (Count::Stop, _) => board.disturb(kind, &[anyone], || {
                let pid = Pid::from_raw(self.children[anyone].id().try_into()?);
                kill(pid, Signal::SIGSTOP)?;
                thread::sleep(outage);
                Ok(kill(pid, Signal::SIGCONT)?)
            }),
            (Count::LinkDown, Some(interface)) => {
                let all: Vec<_> = (0..WORKERS).collect();
                board.disturb(kind, &all, || site.cut_link(interface, outage, board))
            }
            (Count::AddressChange, Some(interface)) => {
                let workers = site.sharing_with(mortal);
                board.disturb(kind, &workers, || site.move_on(interface, &workers, board))
            }
            _ => bail!("{kind:?} is no disturbance here"),
        }
    }

    /// Waits until every lane has passed another round, so each has got over the last disturbance.
    fn await_rounds(&mut self) -> Result<()> {
        let lanes = &self.board.lanes;
        let before = lanes.each_ref().map(|lane| lane.rounds.load(SeqCst));
        let is_behind = |lane: &usize| lanes[*lane].rounds.load(SeqCst) == before[*lane];
        let behind = || (0..LANES.len()).find(is_behind);
        let (board, features) = (self.board, self.features);
        let complaint = || {
            let lane = behind().unwrap_or_default();
            let plan = Plan::new(lanes[lane].session.load(SeqCst), features, lane, board);
            format!("lane {lane} hangs in {plan:?}")
        };
        self.await_that(complaint, || behind().is_none())
    }

    /// A worker that can report its own hang does so first.
    fn await_that(
        &mut self,
        complaint: impl Fn() -> String,
        condition: impl Fn() -> bool,
    ) -> Result<()> {
        let (start, limit) = (Instant::now(), HANG * 3 / 2);
        while !condition() {
            self.check_alive()?;
            ensure!(start.elapsed() < limit, "after {limit:?}, {}{}", complaint(), self.threads());
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Where in the kernel each thread of the workers waits.
    fn threads(&self) -> String {
        let tasks = |child: &Child| fs::read_dir(format!("/proc/{}/task", child.id())).ok();
        let describe = |task: fs::DirEntry| {
            let read = |name| fs::read_to_string(task.path().join(name)).unwrap_or_default();
            let (path, name, place) = (task.path(), read("comm"), read("wchan"));
            format!("\n{} ({}) in {place}\n{}", path.display(), name.trim(), read("stack"))
        };
        self.children.iter().filter_map(tasks).flatten().flatten().map(describe).collect()
    }

    fn check_alive(&mut self) -> Result<()> {
        for (number, child) in self.children.iter_mut().enumerate() {
            if let Some(status) = child.try_wait()? {
                bail!("worker {number} ended with {status}");
            }
        }
        Ok(())
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| _ = child.kill());
        self.children.iter_mut().for_each(|child| _ = child.wait());
    }
}
