//! A process with a thread for each of its ends of the lanes.
#![allow(unsafe_code)]

use crate::board::{Board, ELDER, LANES};
use crate::leaks::Holdings;
use crate::line::Door;
use crate::plan::{self, Plan};
use crate::session::Role;
use crate::site::OWN_ROCE;
use crate::{memory, session};
use anyhow::Context as _;
use fastrand::Rng;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, signal};
use rdma_verbs::testing::{Limits, Network, TestDevice};
use rdma_verbs::{Device, Features, ProtectionDomain, cm};
use rdma_verbs_tests::{End, Result, Safe, Setup, await_while};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{self, Child, Command, ExitCode};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, panic, thread};

/// Holds a worker's number. Its arguments are the folder and the device.
const ROLE: &str = "RDMA_VERBS_SOAK_WORKER";

/// The C library then keeps no spare blocks, stacks or heaps for threads, which look like leaks.
const TUNABLES: &str =
    "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0";

pub fn spawn(number: usize, folder: &Path, device: &str) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command
        .env(ROLE, number.to_string())
        .env("GLIBC_TUNABLES", TUNABLES)
        .env("RUST_LIB_BACKTRACE", "0");
    Ok(command.env_remove("RDMA_VERBS_ROCE").arg(folder).arg(device).spawn()?)
}

/// Does a worker's job, if this process was spawned as one.
pub fn run_if_asked() -> Option<ExitCode> {
    let number = env::var(ROLE).ok()?.parse().ok()?;
    let (folder, device) = (env::args_os().nth(1)?, env::args().nth(2)?);
    exit_on_error(number, run(number, folder.as_ref(), device));
    Some(ExitCode::SUCCESS)
}

fn exit_on_error(number: usize, outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("worker {number}: {error:?}");
        // The peer may have more to say.
        thread::sleep(Duration::from_secs(1));
        process::exit(1);
    }
}

/// What the threads of a worker share.
pub struct Worker {
    pub number: usize,
    pub board: &'static Board,
    pub features: Features,
    /// Two devices whose ports can go down, in place of `shm0` for a lane within this process.
    pub test_devices: Option<[TestDevice; 2]>,
    device: String,
    /// What sessions use unless they open their own, and the address that it was opened at.
    common: Mutex<Option<(Ipv4Addr, ProtectionDomain)>>,
}

impl Worker {
    pub fn address(&self) -> Ipv4Addr {
        self.board.workers[self.number].address()
    }

    /// The protection domain that lasts. On `roce` it moves with the address.
    pub fn common_pd(&self) -> Result<ProtectionDomain> {
        let (mut common, address) = (self.common.lock().expect("a panic exits"), self.address());
        let is_roce = self.device == OWN_ROCE;
        if let Some((_, pd)) = common.as_ref().filter(|(at, _)| !is_roce || *at == address) {
            return Ok(pd.clone());
        }
        let name = if is_roce { format!("roce_{address}") } else { self.device.clone() };
        let pd = Device::find(&name)?.open()?.alloc_pd()?;
        Ok(common.insert((address, pd)).1.clone())
    }

    /// Makes what stays: the noise, and the threads that the first queue pair and listener start.
    fn warm_up(&self) -> Result<()> {
        memory::noise();
        let (pd, mut options) = (self.common_pd()?, cm::ListenOptions::default());
        drop(Safe::new(pd.clone(), &Setup::default())?);
        options.device = Some(pd.context().device().name().into());
        drop(cm::Listener::bind_with((self.address(), 0), &options)?);
        Ok(())
    }

    fn next_seed(&self, lane: usize) -> u64 {
        let board = self.board;
        let run = Rng::with_seed(board.seed.load(SeqCst)).u64(..);
        loop {
            let number = board.lanes[lane].sessions.fetch_add(1, SeqCst);
            let seed = Rng::with_seed(run ^ number << 8 ^ lane as u64).u64(..);
            let is_managed = Plan::new(seed, self.features, lane, board).is_managed;
            if !(is_managed && board.shuns_manager.load(SeqCst)) {
                board.lanes[lane].session.store(seed, SeqCst);
                return seed;
            }
        }
    }

    fn serve(&self, folder: &Path, lane: usize, side: usize) -> Result<()> {
        let (door, board) = (Door::new(folder, lane, side)?, self.board);
        while !board.is_over.load(SeqCst) {
            let Some(line) = door.next()? else { continue };
            let mut terms = [0; 2];
            if side == 0 {
                terms = [board.trouble(lane), self.next_seed(lane)];
            }
            let swapped = terms.map(|own| line.swap(own.to_le_bytes()).map(u64::from_le_bytes));
            let [Ok(trouble), Ok(seed)] = swapped else { continue };
            let [trouble, seed] = if side == 0 { terms } else { [trouble, seed] };
            let plan = Plan::new(seed, self.features, lane, board);
            session::run(&Role { worker: self, lane, side, plan, line: &line, trouble })?;
        }
        Ok(())
    }
}

fn run(number: usize, folder: &Path, device: String) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // SAFETY: it installs no handler. No program may die of this signal because of a peer.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));

    let (board, network) = (Board::open(folder)?, Network::new());
    let add = || network.add_device(Limits::default());
    let test_devices = if device == "shm0" { Some([add()?, add()?]) } else { None };
    let (features, common) = (Features::empty(), Mutex::default());
    let mut worker = Worker { number, board, features, test_devices, device, common };
    // On `roce`, a child of the worker that was killed may still have its port.
    await_while(|| Ok(worker.common_pd().is_err())).or_else(|_| worker.common_pd().map(drop))?;
    worker.features = plan::usable_features(worker.common_pd()?.context());
    worker.warm_up()?;
    let at_first = Holdings::now()?;

    thread::scope(|scope| {
        for (lane, ends) in LANES.iter().enumerate() {
            for side in (0..2).filter(|&side| ends[side] == number) {
                let (worker, name) = (&worker, format!("lane {lane}, end {side}"));
                let serve = move || exit_on_error(number, worker.serve(folder, lane, side));
                thread::Builder::new().name(name).spawn_scoped(scope, serve)?;
            }
        }
        board.workers[number].has_started.store(true, SeqCst);
        anyhow::Ok(())
    })?;

    // The elder's context is still open, so it must have let go of all its peers by itself.
    let is_alone = || board.workers[ELDER + 1..].iter().all(|other| other.has_closed.load(SeqCst));
    if number == ELDER {
        wait_until(is_alone);
        let at_last = at_first.await_return().context("with its context open")?;
        println!("the worker that lasted held at first {at_first}, and at last {at_last}");
    }
    drop(worker);
    at_first.await_return().context("with everything closed")?;
    board.workers[number].has_closed.store(true, SeqCst);
    wait_until(|| board.is_dismissed.load(SeqCst));
    Ok(())
}

/// The supervisor bounds the wait.
fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(10));
    }
}
