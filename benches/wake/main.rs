//! A pingpong between two threads that sleep for each message: on tokio, and in an epoll loop.
//!
//! `wake ADDRESS ROUNDS TRIPS` connects on the device that the address picks, and prints one line
//! for each round, size and style: those two, and the nanoseconds of one way.

mod epoll;
mod futures;

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use rdma_verbs::{QueuePairHandle, cm};
use std::time::{Duration, Instant};
use std::{env, thread};

const SIZES: [usize; 3] = [8, 3000, 50_000];
/// Each queue's depth.
const DEPTH: u32 = 8;

/// One end's way to the other.
enum Side {
    Client(cm::Route),
    Server(cm::Request),
}

/// What both ends do.
#[derive(Clone, Copy)]
struct Game {
    size: usize,
    trips: u32,
}

type Style = fn(Side, Game) -> Result<Duration>;

const STYLES: [(&str, Style); 3] = [
    ("tokio", futures::on_one_thread),
    ("epoll", epoll::play),
    ("tokio-worker", futures::on_a_worker),
];

impl Side {
    fn context(&self) -> &rdma_verbs::Context {
        match self {
            Self::Client(route) => route.context(),
            Self::Server(request) => request.context(),
        }
    }

    /// Connects, and says whether this end serves first.
    fn connect(self, qp: &QueuePairHandle) -> Result<(cm::Connection, bool)> {
        Ok(match self {
            Self::Client(route) => (route.connect(qp, b"")?, true),
            Self::Server(request) => (request.accept(qp, b"")?, false),
        })
    }
}

impl Game {
    /// Every trip, those that warm up included. Each restarts `clock` until they are over.
    fn trips(self, clock: &mut Instant) -> impl Iterator<Item = ()> {
        let warm_up = self.trips / 10;
        (0..warm_up + self.trips).map(move |trip| {
            if trip == warm_up {
                *clock = Instant::now();
            }
        })
    }
}

fn main() -> Result<()> {
    let [address, rounds, trips] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("run `cargo xtask bench async`");
    };
    let listener = cm::Listener::bind((address.as_str(), 0))?;
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cores: Vec<_> =
        (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
    let cores = *cores.first_chunk::<2>().context("it needs two cores")?;
    let mut styles = STYLES;
    for _ in 0..rounds.parse::<u32>()? {
        for size in SIZES {
            let game = Game { size, trips: trips.parse()? };
            for (name, style) in styles {
                let elapsed = time(&listener, cores, style, game)?;
                println!("{size} {name} {}", elapsed.as_nanos() as f64 / f64::from(2 * game.trips));
            }
        }
        styles.reverse();
    }
    Ok(())
}

fn time(
    listener: &cm::Listener,
    [near, far]: [usize; 2],
    style: Style,
    game: Game,
) -> Result<Duration> {
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            pin(far)?;
            style(Side::Server(listener.next(Duration::from_secs(30))?), game)
        });
        let client = scope.spawn(|| {
            pin(near)?;
            style(Side::Client(cm::resolve(listener.local_addr())?), game)
        });
        server.join().expect("it does not panic")?;
        client.join().expect("it does not panic")
    })
}

/// Threads that this one starts stay on its core too.
fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}
