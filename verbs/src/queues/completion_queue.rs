#![allow(unsafe_code)]

use super::ledger::Ledger;
use super::slots::{Finished, Leftovers};

use crate::raw::{self, CompletionChannel, CqOptions, QUIET};
use crate::wait::Deadline;
use crate::{Completion, Context, Error, ErrorKind, Result, Status};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::fmt;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Where operations complete, and their memory comes back. It cannot overrun.
///
/// It derefs to its [handle](CompletionQueueHandle), which queue pairs are built on.
///
/// ```no_run
/// # fn run(mut cq: rdma_verbs::CompletionQueue) -> rdma_verbs::Result<()> {
/// for completion in cq.wait(None)? {
///     match completion.result() {
///         Ok(_) => println!("{}: {:?}", completion.tag(), completion.bytes()),
///         Err(error) => eprintln!("{:?}: {error}", completion.queue_pair()),
///     }
/// }
/// # Ok(()) }
/// ```
pub struct CompletionQueue {
    raw: raw::CompletionQueue,
    /// Closed queue pairs. Their leftovers are cancelled once the ring has been drained.
    closing: Vec<Leftovers>,
    /// An event was asked for and has not been taken yet.
    armed: bool,
    /// Whether the channel and the alarm were readable. They are cleared before the next sleep and
    /// not on waking, so that the program answers a system call sooner.
    rung: [bool; 2],
    reactor_fd: OnceLock<Epoll>,
    channel: CompletionChannel,
    handle: CompletionQueueHandle,
}

/// Attaches queue pairs to a [`CompletionQueue`], from any thread and while it is being polled.
#[derive(Clone)]
pub struct CompletionQueueHandle {
    pub(super) raw: raw::CompletionQueueHandle,
    pub(super) ledger: Arc<Ledger>,
}

impl CompletionQueue {
    /// Like [`Context::create_cq`], on a chosen completion vector.
    pub fn new(context: &Context, capacity: u32, vector: u32) -> Result<Self> {
        let channel = CompletionChannel::create(context)?;
        let options = CqOptions { channel: Some(channel.clone()), token: 0, vector };
        let raw = raw::CompletionQueue::create_with(context, capacity, &options)?;
        let handle = CompletionQueueHandle {
            raw: raw.handle(),
            ledger: Arc::new(Ledger::new(capacity, raw.gate.clone())),
        };
        Ok(Self {
            raw,
            closing: Vec::new(),
            armed: false,
            rung: [false; 2],
            reactor_fd: OnceLock::new(),
            channel,
            handle,
        })
    }

    /// The completions that are there now. Those that the iterator does not reach stay queued.
    #[inline(always)]
    pub fn poll(&mut self) -> Completions<'_> {
        let live = self.raw.refresh_inline() || self.attend();
        Completions { queue: self, live }
    }

    /// Sleeps until there are completions. There are none only if the timeout has passed.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completions<'_>> {
        self.sleep_until_ready(timeout.into())?;
        Ok(self.poll())
    }

    /// Sleeps until there is a completion, and takes it. The timeout is an error here.
    pub fn wait_one(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let timeout = timeout.into();
        self.wait(timeout)?.next().ok_or_else(|| {
            let message =
                format_args!("nothing completed within {:?}", timeout.unwrap_or(Duration::MAX));
            Error::new(ErrorKind::TimedOut, "wait", message)
        })
    }

    /// A descriptor for an event loop of your own. It becomes readable after [`arm`](Self::arm).
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.raw.gate.check_process("event_fd")?;
        if let Some(epoll) = self.reactor_fd.get() {
            return Ok(epoll.0.as_fd());
        }
        let failed = |errno| Error::os("event_fd", errno);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        for fd in self.descriptors()? {
            epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(failed)?;
        }
        Ok(self.reactor_fd.get_or_init(|| epoll).0.as_fd())
    }

    /// Clears [the descriptor](Self::event_fd), and makes the next completion set it.
    ///
    /// It returns `true` if it is safe to sleep on the descriptor, and `false` if there are
    /// completions to poll first.
    pub fn arm(&mut self) -> Result<bool> {
        self.raw.gate.check_process("arm")?;
        self.note_rung([true; 2]);
        self.prepare_to_sleep()
    }

    /// Fails if [a poll ever has](raw::CompletionQueue::check). Waiting and arming then fail too,
    /// whenever there is no completion.
    pub fn check(&self) -> Result<()> {
        self.raw.check()
    }

    /// Changes the capacity. It must still cover the queues that complete here.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        self.handle.ledger.resize(capacity, || self.raw.resize(capacity))
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> CompletionQueueHandle {
        self.handle.clone()
    }

    /// The channel and the alarm, of which one becomes readable when there is news.
    pub(crate) fn descriptors(&self) -> Result<[BorrowedFd<'_>; 2]> {
        Ok([self.channel.as_fd(), self.handle.ledger.alarm()?.as_fd()])
    }

    pub(crate) fn note_rung(&mut self, [channel, alarm]: [bool; 2]) {
        self.rung = [self.rung[0] || channel, self.rung[1] || alarm];
    }

    /// Asks for an event, and says whether it is safe to sleep until that comes.
    pub(crate) fn prepare_to_sleep(&mut self) -> Result<bool> {
        self.request_event()?;
        // What arrived before the queue was armed raises no event.
        if self.is_ready() { Ok(false) } else { self.check().map(|()| true) }
    }

    fn sleep_until_ready(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.is_ready() {
            return Ok(());
        }
        self.raw.gate.check_process("wait")?;
        let mut deadline = Deadline::after(timeout);
        loop {
            if !self.prepare_to_sleep()? {
                return Ok(());
            }
            let Some(readable) = deadline.until_readable("wait", self.descriptors()?)? else {
                return Ok(());
            };
            self.note_rung(readable);
            if self.is_ready() {
                return Ok(());
            }
        }
    }

    fn request_event(&mut self) -> Result<()> {
        let alarm = self.handle.ledger.alarm()?;
        let [channel_rung, alarm_rung] = std::mem::take(&mut self.rung);
        if alarm_rung {
            // It fails only when it has not rung.
            let _ = alarm.read();
        }
        if channel_rung && self.channel.try_event()?.is_some() {
            self.armed = false;
        }
        if !self.armed {
            self.raw.arm()?;
            self.armed = true;
        }
        Ok(())
    }

    /// Whether a poll would give a completion.
    fn is_ready(&mut self) -> bool {
        while self.poll().live {
            if self.settle() {
                return true;
            }
            if self.raw.gate.get() == QUIET {
                break;
            }
        }
        false
    }

    /// Takes word of closed queue pairs, refreshes the ring, and says whether this process may poll.
    #[inline(always)]
    fn attend(&mut self) -> bool {
        if self.raw.gate.get() > QUIET && self.closing.is_empty() {
            self.handle.ledger.collect_closed(&mut self.closing);
        }
        // This sees every completion of those queue pairs, as they are gone.
        self.raw.refresh_otherwise()
    }

    /// Takes in whatever has no completion for the program, and says whether more is left.
    fn settle(&mut self) -> bool {
        while let Some(oldest) = self.raw.ring.oldest() {
            // SAFETY: only the safe level posts to this queue, and this is its oldest completion.
            let finished = unsafe { Finished::new(oldest.get().id) };
            if finished.ends_operation() {
                return true;
            }
            finished.finish(oldest);
        }
        while self.closing.pop_if(|leftovers| !leftovers.any()).is_some() {}
        !self.closing.is_empty()
    }

    /// Takes in a segment that succeeded.
    #[cold]
    #[inline(never)]
    fn next_after_segment(&mut self, segment: Finished) -> Option<Completion> {
        segment.end_segment().or_else(|| self.next_unusual())
    }

    /// Failures, segments and cancellations.
    #[cold]
    #[inline(never)]
    fn next_unusual(&mut self) -> Option<Completion> {
        if !self.settle() {
            return None;
        }
        if let Some(oldest) = self.raw.ring.oldest() {
            // SAFETY: as in `settle`.
            return unsafe { Finished::new(oldest.get().id) }.finish(oldest);
        }
        // SAFETY: the ring was refreshed after word of these had come, and is drained.
        let cancelled = unsafe { self.closing.last_mut()?.end_next() };
        // The room of a queue pair is back as soon as its last completion is.
        self.settle();
        cancelled
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.handle.ledger.poller_gone();
    }
}

impl Deref for CompletionQueue {
    type Target = CompletionQueueHandle;

    fn deref(&self) -> &CompletionQueueHandle {
        &self.handle
    }
}

impl CompletionQueueHandle {
    /// What the depths of its queue pairs may add up to.
    pub fn capacity(&self) -> u32 {
        self.ledger.capacity()
    }

    /// How much of the capacity no queue pair has taken.
    pub fn available(&self) -> u32 {
        self.ledger.available()
    }

    /// Its `ibv_cq`, for a vendor's own calls, if libibverbs drives the device. It stays this
    /// library's to change and to destroy.
    pub fn native_handle(&self) -> crate::NativeHandle {
        self.raw.native_handle()
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        self.raw.context()
    }
}

/// The completions of one [`poll`](CompletionQueue::poll) or [`wait`](CompletionQueue::wait).
#[must_use = "completions stay queued until they are iterated"]
pub struct Completions<'a> {
    queue: &'a mut CompletionQueue,
    /// Unset in a forked child.
    live: bool,
}

impl Iterator for Completions<'_> {
    type Item = Completion;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion> {
        let queue = self.live.then_some(&mut *self.queue)?;
        let unusual = match queue.raw.ring.oldest() {
            Some(oldest) if oldest.get().status == Status::SUCCESS => {
                // SAFETY: only the safe level posts to this queue, and this is its oldest completion.
                match unsafe { Finished::new(oldest.get().id) }.succeed(oldest) {
                    Ok(completion) => return Some(completion),
                    Err(segment) => queue.next_after_segment(segment),
                }
            }
            None if queue.closing.is_empty() => return None,
            _ => queue.next_unusual(),
        };
        Some(unusual?.moved())
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

impl fmt::Debug for CompletionQueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}
