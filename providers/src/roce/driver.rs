//! Who runs the engine: a poll if there is one, and otherwise the port's thread.
//!
//! The thread *listens* on the socket, or stands *aside* while the program polls. Aside, it takes no
//! lock and no packet wakes it. It only looks once in a lease whether the polls go on.

use super::port::Manager;
use super::protocol::{Engine, Mad, NEVER, Nanos, Route};
use super::socket::{Receiver, Sender, Socket};
use crate::soft::lock;
use crate::uninherited::Uninherited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{io, thread};

const LEASE: Nanos = 1_000_000;
/// The thread stands aside after this many polls with no arming in between.
const STREAK: u64 = 16;
/// How long a post waits for company while the thread listens.
const HOLD: Nanos = 100_000;
/// A program that stopped polling while a peer's write was due is probably watching its memory.
/// Then the thread keeps listening for this long, whether or not the program polls.
const VIGIL: Nanos = 100_000_000;
/// After a batch of this many one-sided packets, the thread looks for more for this long before it
/// sleeps. Waking it for each burst of a stream would slow the sender.
const STREAM: u64 = 8;
const LINGER: Nanos = 50_000;

pub(super) struct State {
    pub(super) engine: Engine,
    receiver: Receiver,
    is_aside: bool,
    /// When the thread's timer rings.
    alarm: Nanos,
    vigil_ends: Nanos,
    pub(super) manager: Option<Arc<dyn Manager>>,
    pub(super) manager_due: Nanos,
}

pub(super) struct Driver {
    state: Mutex<State>,
    pub(super) socket: Arc<Socket>,
    timer: Uninherited,
    epoch: Instant,
    /// The threads that wait for the lock. Polls give way to them.
    waiters: AtomicU32,
    /// The polls since the last arming, or since the thread last took over.
    streak: AtomicU64,
    is_closed: AtomicBool,
}

fn timespec(nanos: Nanos) -> Timespec {
    Timespec { tv_sec: (nanos / 1_000_000_000) as _, tv_nsec: (nanos % 1_000_000_000) as _ }
}

impl Driver {
    pub(super) fn new(address: IpAddr, socket: Socket) -> io::Result<Self> {
        let socket = Arc::new(socket);
        let link = Box::new(Sender::new(socket.clone()));
        let state = State {
            engine: Engine::new(address, link, socket.receive_buffer()?, crate::os::random)?,
            receiver: Receiver::new()?,
            is_aside: false,
            alarm: NEVER,
            vigil_ends: 0,
            manager: None,
            manager_due: NEVER,
        };
        let timer = || timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Self {
            state: state.into(),
            socket,
            timer: Uninherited::open(timer)?,
            epoch: Instant::now(),
            waiters: AtomicU32::new(0),
            streak: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(super) fn time_of(&self, instant: Instant) -> Nanos {
        instant.duration_since(self.epoch).as_nanos().try_into().unwrap_or(NEVER)
    }

    #[inline]
    fn now(&self) -> Nanos {
        self.time_of(Instant::now())
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(state)) => Some(state.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// For what sends nothing.
    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.try_lock().unwrap_or_else(|| self.await_lock())
    }

    #[cold]
    fn await_lock(&self) -> MutexGuard<'_, State> {
        self.waiters.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.waiters.fetch_sub(1, Relaxed);
        state
    }

    /// Runs a verb, and sends all that it and earlier ones have left.
    pub(super) fn act<T>(&self, verb: impl FnOnce(&mut State) -> T) -> T {
        let (mut state, now) = (self.lock(), self.now());
        state.engine.set_time(now);
        let outcome = verb(&mut state);
        state.engine.transmit(false);
        self.hand_over(&mut state, now);
        outcome
    }

    /// Starts a queue pair's staged requests.
    #[inline]
    pub(super) fn submit(&self, number: u32) {
        let mut state = self.lock();
        if state.engine.submit(number) {
            let now = self.now();
            state.engine.set_time(now);
            state.engine.transmit(false);
            self.hand_over(&mut state, now);
        } else if !state.is_aside {
            let now = self.now();
            self.ring_by(&mut state, now + HOLD, now);
        }
    }

    /// A poll that has found no completion. It gives the state, unless another thread is at work.
    #[inline]
    pub(super) fn poll(&self, is_filled: &AtomicBool) -> Option<MutexGuard<'_, State>> {
        // A count that is lost between two pollers does no harm.
        let streak = self.streak.load(Relaxed) + 1;
        self.streak.store(streak, Relaxed);
        let Some(mut state) = (self.waiters.load(Relaxed) == 0).then(|| self.try_lock()).flatten()
        else {
            // The other may need this core.
            thread::yield_now();
            return None;
        };
        if state.engine.is_ready() {
            state.engine.set_time(self.now());
            state.engine.transmit(false);
        }
        let now = self.receive(&mut state);
        let awaits_replies = state.is_aside && is_filled.load(Relaxed);
        state.engine.transmit(awaits_replies);
        if !state.is_aside && streak >= STREAK {
            let due = state.vigil_ends;
            self.ring_by(&mut state, due, now);
        }
        self.hand_over(&mut state, now);
        Some(state)
    }

    /// Makes the thread listen, as the program is about to sleep.
    pub(super) fn stop_polling(&self, state: &mut State) {
        self.streak.store(0, Relaxed);
        if state.is_aside {
            self.ring_by(state, 0, 0);
        }
    }

    /// Takes one batch of packets, acts on deadlines, and gives the time.
    #[inline]
    fn receive(&self, State { engine, receiver, .. }: &mut State) -> Nanos {
        let (bursts, now) = (receiver.fetch(&self.socket), self.now());
        engine.set_time(now);
        receiver.deliver(bursts, |arrival, packet, place| engine.receive(arrival, packet, place));
        engine.expire();
        now
    }

    /// When the thread next has work.
    #[inline]
    fn due(state: &State) -> Nanos {
        let engine = &state.engine;
        match (engine.has_mads(), state.is_aside) {
            (true, _) => 0,
            // The end of the lease is soon enough for the rest.
            (_, true) => state.manager_due,
            _ if engine.is_ready() => 0,
            _ => state.manager_due.min(engine.deadline()),
        }
    }

    /// Leaves what is still to do to the thread, in case the program does not come back.
    #[inline]
    fn hand_over(&self, state: &mut State, now: Nanos) {
        self.ring_by(state, Self::due(state), now);
    }

    #[inline]
    fn ring_by(&self, state: &mut State, due: Nanos, now: Nanos) {
        if due < state.alarm && state.alarm > now {
            self.set_alarm(state, due, now);
        }
    }

    /// It also silences an alarm that has rung.
    fn set_alarm(&self, state: &mut State, due: Nanos, now: Nanos) {
        state.alarm = due;
        // A wait of zero turns the timer off.
        let wait = if due == NEVER { 0 } else { due.saturating_sub(now).max(1) };
        let setting = Itimerspec { it_interval: timespec(0), it_value: timespec(wait) };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer is open, and the time is valid");
    }

    /// Makes the thread end.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        self.is_closed.store(true, Relaxed);
        self.set_alarm(&mut state, 0, 0);
    }

    /// Sends what is owed, as the process is about to end. It gives up on a lock that stays taken.
    pub(super) fn settle(&self) {
        self.waiters.fetch_add(1, Relaxed);
        for _ in 0..100 {
            if let Some(mut state) = self.try_lock() {
                state.engine.set_time(self.now());
                state.engine.transmit(false);
                break;
            }
            thread::sleep(Duration::from_nanos(LEASE));
        }
        self.waiters.fetch_sub(1, Relaxed);
    }

    /// The thread.
    pub(super) fn run(&self) {
        let (mut has_lapsed, mut linger_ends) = (false, 0);
        loop {
            // The lock is not fair, and a stream of packets would keep others from it.
            (0..4).take_while(|_| self.waiters.load(Relaxed) > 0).for_each(|_| thread::yield_now());
            let mut state = self.lock();
            if self.is_closed.load(Relaxed) {
                return;
            }
            let (served, now) = (state.engine.one_sided(), self.receive(&mut state));
            state.engine.transmit(false);
            let served = state.engine.one_sided() - served;
            if std::mem::take(&mut has_lapsed) && served > 0 {
                state.vigil_ends = now + VIGIL;
            }
            if served >= STREAM {
                linger_ends = self.now() + LINGER;
            }
            state.is_aside = self.streak.load(Relaxed) >= STREAK && now >= state.vigil_ends;
            if state.engine.has_mads() || now >= state.manager_due {
                self.serve_manager(state);
                continue;
            }
            let due = Self::due(&state);
            // An early alarm costs less than moving it at every packet.
            if due < state.alarm || state.alarm <= now {
                self.set_alarm(&mut state, due, now);
            }
            let is_aside = state.is_aside;
            drop(state);
            if is_aside {
                has_lapsed = self.stand_aside();
            } else if now >= linger_ends {
                let sources = [self.timer.as_fd(), self.socket.as_fd()];
                let _ =
                    poll(&mut sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), None);
            }
        }
    }

    /// Sleeps until the alarm, or until a lease passes with no poll, and says whether one did.
    fn stand_aside(&self) -> bool {
        loop {
            let seen = self.streak.load(Relaxed);
            if poll(&mut [PollFd::new(&self.timer, PollFlags::IN)], Some(&timespec(LEASE))) == Ok(1)
            {
                return false;
            } else if self.streak.load(Relaxed) == seen {
                self.streak.store(0, Relaxed);
                return true;
            }
        }
    }

    /// Gives the manager a turn, with one datagram if there is one.
    fn serve_manager(&self, mut state: MutexGuard<'_, State>) {
        let (manager, mad) = (state.manager.clone(), state.engine.take_mad());
        state.manager_due = NEVER;
        drop(state);
        let Some(manager) = manager else { return };
        let send = |route: &Route, mad: &Mad| self.act(|state| state.engine.send_mad(route, mad));
        if let Some(next) = manager.serve(mad, &send) {
            let mut state = self.lock();
            state.manager_due = state.manager_due.min(self.time_of(next));
        }
    }
}
