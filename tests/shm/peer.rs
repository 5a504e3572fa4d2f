//! A second process, and the pipes to it.
//!
//! It is this program again. It runs the same case as far as the first [`Peer::start`], then that
//! call's closure, and exits. So it shares no memory and no descriptor with the first.

use crate::observe::eventually;
use anyhow::{Context, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rdma_verbs::{AckTimeout, Device, Endpoint, QueuePairHandle, RemoteRegion};
use rdma_verbs_tests::*;
use std::env;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Child, Stdio};
use std::time::Duration;

/// Is set in the second process.
const SECOND: &str = "RDMA_VERBS_TEST_PEER";

/// Whether this is the process that the harness started.
pub fn is_first() -> bool {
    env::var_os(SECOND).is_none()
}

/// Neither a late receive nor a process that gets no CPU for a while fails a request.
pub fn steady() -> Setup {
    Setup::patient().options(|options| options.ack_timeout = AckTimeout::at_least(PATIENCE))
}

/// Silence fails a request in some 30 ms, so it suits only a peer that is silent from the start.
pub fn hasty() -> Setup {
    let timeout = AckTimeout::at_least(Duration::from_millis(4));
    Setup::default().options(|options| options.ack_timeout = timeout)
}

/// Carries short messages to and from the other process.
pub struct Line {
    input: PipeReader,
    output: PipeWriter,
}

impl Line {
    fn new(input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> Self {
        Self { input: input.into().into(), output: output.into().into() }
    }

    pub fn tell(&mut self, message: &[u8]) -> Result<()> {
        // One write, which a pipe keeps whole.
        Ok(self.output.write_all(&[&[u8::try_from(message.len())?], message].concat())?)
    }

    pub fn hear(&mut self) -> Result<Vec<u8>> {
        ensure!(self.has_message(PATIENCE)?, "the other process says nothing");
        let mut length = [0];
        self.input.read_exact(&mut length).context("the other process has ended")?;
        let mut message = vec![0; length[0].into()];
        self.input.read_exact(&mut message)?;
        Ok(message)
    }

    pub fn has_message(&self, timeout: Duration) -> Result<bool> {
        let mut input = [PollFd::new(self.input.as_fd(), PollFlags::POLLIN)];
        Ok(poll(&mut input, PollTimeout::try_from(timeout)?)? > 0)
    }

    pub fn swap(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        self.tell(message)?;
        self.hear()
    }

    /// Returns once the other process has called it too.
    pub fn meet(&mut self) -> Result<()> {
        ensure!(self.swap(&[])?.is_empty(), "the processes are out of step");
        Ok(())
    }

    pub fn offer(&mut self, region: RemoteRegion) -> Result<()> {
        self.tell(&region.to_bytes())
    }

    pub fn offered(&mut self) -> Result<RemoteRegion> {
        Ok(RemoteRegion::from_bytes(&self.hear()?)?)
    }

    pub fn swap_endpoints(&mut self, qp: &QueuePairHandle) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(&self.swap(&qp.endpoint()?.to_bytes())?)?)
    }

    /// Returns once both queue pairs are connected.
    pub fn join(&mut self, qp: &QueuePairHandle) -> Result<()> {
        qp.connect(&self.swap_endpoints(qp)?)?;
        self.meet()
    }

    /// A new end, connected to the one that the other process makes now.
    pub fn connect<E: End>(&mut self, device: &Device, setup: &Setup) -> Result<E> {
        let end = E::open(device, setup)?;
        self.join(end.handle())?;
        Ok(end)
    }
}

/// The second process. It derefs to the line to it, and is killed when dropped.
pub struct Peer {
    child: Child,
    line: Line,
}

impl Peer {
    pub fn start(body: impl FnOnce(&mut Line) -> Result<()>) -> Result<Self> {
        if !is_first() {
            // Even a stopped process then ends with its case.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            let (input, output) = (io::stdin(), io::stdout());
            let (input, output) = (input.as_fd(), output.as_fd());
            let mut line = Line::new(input.try_clone_to_owned()?, output.try_clone_to_owned()?);
            body(&mut line).context("in the second process")?;
            process::exit(0);
        }
        let mut command = this_program("/proc/self/exe")?;
        command.env(SECOND, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let (input, output) = child.stdout.take().zip(child.stdin.take()).context("no pipes")?;
        Ok(Self { child, line: Line::new(input, output) })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Sends a signal, and does not wait for its effect.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// Returns once every thread has stopped.
    pub fn stop(&mut self) -> Result<()> {
        self.signal(Signal::SIGSTOP)?;
        self.await_stop()
    }

    pub fn await_stop(&mut self) -> Result<()> {
        eventually("the peer stops", || {
            let status = waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED | WaitPidFlag::WNOHANG))?;
            Ok(matches!(status, WaitStatus::Stopped(..)))
        })
    }

    /// Returns once it is gone.
    pub fn kill(&mut self) -> Result<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }

    /// Checks that it ends well.
    pub fn finish(mut self) -> Result<()> {
        eventually("the peer ends", || Ok(self.child.try_wait()?.is_some()))?;
        let status = self.child.wait()?;
        ensure!(status.success(), "the second process failed: {status}");
        Ok(())
    }
}

impl Deref for Peer {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Line {
        &mut self.line
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// Runs `body` in two processes at once.
pub fn in_both(body: impl Fn(&mut Line) -> Result<()>) -> Result<()> {
    let mut peer = Peer::start(&body)?;
    body(&mut peer)?;
    peer.finish()
}

/// Proves that a connection works, in both directions. Both processes call it.
pub fn greet(line: &mut Line, end: &mut impl End) -> Result<()> {
    const LENGTH: usize = 10_001;
    let [ours, theirs] = [is_first(), !is_first()].map(|seed| pattern(seed.into(), LENGTH));
    let source = Guarded::holding(end.pd(), &ours)?;
    let (received, written) =
        (Guarded::blank(end.pd(), LENGTH)?, Guarded::foreign(end.pd(), LENGTH)?);
    end.recv(1, received.all())?;
    line.offer(written.target())?;
    end.post(2, Op::Write(line.offered()?), source.all())?;
    end.succeeds(2);
    line.meet()?;
    end.post(3, Op::Send, source.all())?;
    for _ in 0..2 {
        end.wait(PATIENCE).expect("a completion is due").1.expect("it must succeed");
    }
    received.assert_holds(&theirs);
    written.assert_holds(&theirs);
    line.meet()
}
