//! What the two levels share as sides. `peer.c` mirrors it.

use std::io;
use std::net::IpAddr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::unistd::getppid;
use rdma_verbs::{
    Access, Device, Memory, ProtectionDomain, QpAttributes, QpState, QueuePairHandle,
};

use super::raw::Raw;
use super::safe::Safe;

pub const CQ_ENTRIES: u32 = 256;
pub const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
pub const TIMEOUT: Duration = Duration::from_secs(60);
const SMALL_BYTES: usize = 4096;
const LARGE_BYTES: usize = 16 << 20;

/// The steps that differ between the levels.
pub trait Level: Sized + Sync {
    type QueuePair: std::ops::Deref<Target = QueuePairHandle>;

    /// Listens on `address`, and opens its device.
    fn open(address: IpAddr) -> Result<Self>;
    fn pd(&self) -> &ProtectionDomain;
    /// Registers memory, and ends that.
    fn register(&self, memory: Memory) -> Result<Memory>;
    /// Makes a completion queue, and destroys it.
    fn cycle_cq(&self, has_channel: bool) -> Result<()>;
    /// Makes a queue pair in INIT.
    fn create_qp(&self) -> Result<Self::QueuePair>;
    /// Connects to the listener, calls `connected`, and disconnects.
    fn dial(&self, connected: impl FnOnce(&QueuePairHandle) -> Result<()>) -> Result<()>;
    /// Accepts one client, calls `connected`, and waits for the client to leave.
    fn answer(&self, connected: impl FnOnce() -> Result<()>) -> Result<()>;
}

/// Adds up timed stretches. Each lies between two calls of `getppid`, which a trace shows.
#[derive(Default)]
struct Stopwatch(Duration);

impl Stopwatch {
    fn start() -> Instant {
        getppid();
        Instant::now()
    }

    fn stop(&mut self, start: Instant) {
        self.0 += start.elapsed();
        getppid();
    }

    fn repeat(&mut self, turns: u32, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        let start = Self::start();
        (0..turns).try_for_each(|_| step())?;
        self.stop(start);
        Ok(())
    }
}

pub fn serve(level: &str, device: &str, address: IpAddr) -> Result<()> {
    match level {
        "raw" => serve_on::<Raw>(device, address),
        _ => serve_on::<Safe>(device, address),
    }
}

fn serve_on<L: Level>(device: &str, address: IpAddr) -> Result<()> {
    // Opened late, so that a process's first listing can be timed.
    let mut opened = None;
    for line in io::stdin().lines() {
        let (line, mut watch) = (line?, Stopwatch::default());
        let Some((case, turns)) = line.split_once(' ') else { bail!("{line:?} has no turns") };
        if case == "list" {
            watch.repeat(turns.parse()?, || {
                ensure!(Device::list()?.iter().any(|found| found.name() == device));
                Ok(())
            })?;
        } else {
            let level = opened.take().map_or_else(|| L::open(address), Ok)?;
            ensure!(level.pd().context().device().name() == device);
            run(opened.insert(level), case, turns.parse()?, &mut watch)?;
        }
        println!("{}", watch.0.as_nanos());
    }
    Ok(())
}

fn run(level: &impl Level, case: &str, turns: u32, watch: &mut Stopwatch) -> Result<()> {
    let context = level.pd().context();
    match case {
        "open" => watch.repeat(turns, || Ok(context.device().open().map(drop)?)),
        "pd" => watch.repeat(turns, || Ok(context.alloc_pd().map(drop)?)),
        "register_small" => register(level, SMALL_BYTES, turns, watch),
        "register_large" => register(level, LARGE_BYTES, turns, watch),
        "cq" => watch.repeat(turns, || level.cycle_cq(false)),
        "cq_with_channel" => watch.repeat(turns, || level.cycle_cq(true)),
        "qp" => watch.repeat(turns, || level.create_qp().map(drop)),
        "connect" => connect_prebuilt(level, turns, watch),
        "connect_asking" => {
            connect_pairs(level, turns, watch, |qp, peer| qp.connect(&peer.endpoint()?))
        }
        "connect_cm" => connect_by_manager(level, turns, watch),
        _ => bail!("there is no case {case:?}"),
    }
}

fn register(level: &impl Level, bytes: usize, turns: u32, watch: &mut Stopwatch) -> Result<()> {
    let mut memory = level.pd().alloc_memory(bytes)?;
    memory.fill(1);
    let start = Stopwatch::start();
    let _unmapped_afterwards = (0..turns).try_fold(memory, |memory, _| level.register(memory))?;
    watch.stop(start);
    Ok(())
}

fn connect_pairs(
    level: &impl Level,
    turns: u32,
    watch: &mut Stopwatch,
    connect: impl Fn(&QueuePairHandle, &QueuePairHandle) -> rdma_verbs::Result<()>,
) -> Result<()> {
    (0..turns).try_for_each(|_| {
        let (a, b) = (level.create_qp()?, level.create_qp()?);
        watch.repeat(1, || Ok(connect(&a, &b).and_then(|()| connect(&b, &a))?))?;
        check_ready(&a).and(check_ready(&b))
    })
}

/// The two changes of state alone, with the values of a queue pair that is already connected.
fn connect_prebuilt(level: &impl Level, turns: u32, watch: &mut Stopwatch) -> Result<()> {
    let model = level.create_qp()?;
    model.connect(&model.endpoint()?)?;
    let found = model.query()?;
    let sending = QpAttributes {
        state: Some(QpState::RTS),
        send_psn: Some(0),
        initiator_depth: found.initiator_depth,
        ack_timeout: found.ack_timeout,
        retries: found.retries,
        rnr_retries: found.rnr_retries,
        ..QpAttributes::default()
    };
    connect_pairs(level, turns, watch, |qp, peer| {
        qp.modify(&QpAttributes {
            state: Some(QpState::RTR),
            path: found.path,
            path_mtu: found.path_mtu,
            dest_qp_number: Some(peer.number()),
            recv_psn: Some(0),
            responder_depth: found.responder_depth,
            rnr_timer: found.rnr_timer,
            ..QpAttributes::default()
        })?;
        qp.modify(&sending)
    })
}

fn connect_by_manager(level: &impl Level, turns: u32, watch: &mut Stopwatch) -> Result<()> {
    // The server speaks twice a turn: when it is connected, and when it has cleared up.
    let (speak, server) = mpsc::channel();
    thread::scope(|scope| {
        let serving = scope.spawn(move || {
            (0..turns).try_for_each(|_| {
                level.answer(|| Ok(speak.send(())?))?;
                anyhow::Ok(speak.send(())?)
            })
        });
        let dialed = (0..turns).try_for_each(|_| {
            let start = Stopwatch::start();
            level.dial(|qp| {
                server.recv()?;
                watch.stop(start);
                check_ready(qp)
            })?;
            anyhow::Ok(server.recv()?)
        });
        let served = serving.join().expect("it does not panic");
        dialed.map_err(|error| error.context(format!("the server's outcome is {served:?}")))
    })
}

fn check_ready(qp: &QueuePairHandle) -> Result<()> {
    ensure!(qp.state()? == QpState::RTS, "the queue pair is not connected");
    Ok(())
}
