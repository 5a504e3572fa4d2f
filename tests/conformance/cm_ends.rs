//! The two ends that the cases of connection management are made of.
#![allow(unsafe_code)]

use anyhow::ensure;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::{prctl, wait::waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use rdma_verbs::cm::{self, Connection, Listener};
use rdma_verbs::{
    CompletionQueue, ConnectOptions, Context, Device, Provider, QpState, QueuePair, Status,
};
use rdma_verbs_tests::*;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

pub fn is_shm(device: &Device) -> bool {
    device.provider() == Some(Provider::Shm)
}

pub fn is_roce(device: &Device) -> bool {
    device.provider() == Some(Provider::Roce)
}

pub fn listen(device: &Device) -> Result<Listener> {
    Ok(Listener::bind(ipv4_of(device)?)?)
}

pub fn is_readable(fd: impl AsFd, timeout: Duration) -> Result<bool> {
    let mut watched = [PollFd::new(fd.as_fd(), PollFlags::POLLIN)];
    Ok(poll(&mut watched, PollTimeout::try_from(timeout)?)? > 0)
}

pub fn soon(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !holds()? {
        ensure!(Instant::now() < deadline, "it never came true that {what}");
        thread::sleep(QUIET);
    }
    Ok(())
}

/// Checks private data, which only RoCE pads.
#[track_caller]
pub fn assert_carries(device: &Device, got: &[u8], sent: &[u8], padded_length: usize) {
    let mut expected = sent.to_vec();
    if device.provider() == Some(Provider::Rxe) || is_roce(device) {
        expected.resize(padded_length, 0);
    }
    assert_eq!(got, expected);
}

/// A queue pair that always has one receive posted.
pub struct Side {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
}

impl Side {
    pub fn new(context: &Context) -> Result<Self> {
        Self::with(context, |_| {})
    }

    pub fn with(context: &Context, change: impl FnOnce(&mut ConnectOptions)) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(128)?);
        let (qp, mut options) = (pd.rc_queue_pair(&cq).build()?, ConnectOptions::default());
        change(&mut options);
        qp.init(&options)?;
        let mut side = Self { qp, cq };
        side.post_receive()?;
        Ok(side)
    }

    pub fn post_receive(&mut self) -> Result<()> {
        let buffer = self.qp.pd().buffer_pool(1, 64)?.take()?;
        Ok(self.qp.post_recv(buffer, 0).map_err(rdma_verbs::Error::from)?)
    }

    pub fn reset(&mut self) -> Result<()> {
        self.qp.abort()?;
        self.expect_flush()?;
        self.qp.reset()?;
        self.post_receive()
    }

    pub fn say(&mut self, bytes: &[u8]) -> Result<()> {
        let mut buffer = self.qp.pd().buffer_pool(1, 64)?.take()?;
        buffer.extend_from_slice(bytes)?;
        self.qp.post_send(buffer, 1).map_err(rdma_verbs::Error::from)?;
        Ok(next_completion(&mut self.cq).result().map(drop)?)
    }

    pub fn hear(&mut self, bytes: &[u8]) -> Result<()> {
        let completion = next_completion(&mut self.cq);
        completion.result()?;
        assert_eq!(completion.bytes(), bytes);
        self.post_receive()
    }

    /// The client speaks first, as iWARP asks.
    pub fn talk_with(&mut self, server: &mut Self) -> Result<()> {
        self.say(b"question")?;
        server.hear(b"question")?;
        server.say(b"answer")?;
        self.hear(b"answer")
    }

    /// It does nothing but wait on its completion queue.
    pub fn expect_flush(&mut self) -> Result<()> {
        let failure = next_completion(&mut self.cq).result().expect_err("it must be flushed");
        assert_eq!(failure.status(), Status::FLUSHED, "{failure}");
        assert_eq!(self.qp.state()?, QpState::ERR);
        Ok(())
    }
}

pub type Connected = (Side, Connection);

pub fn dial(address: SocketAddr, private_data: &[u8]) -> Result<Connected> {
    let route = cm::resolve(address)?;
    let side = Side::new(route.context())?;
    let connection = route.connect(&side.qp, private_data)?;
    Ok((side, connection))
}

pub fn answer(listener: &Listener, private_data: &[u8]) -> Result<Connected> {
    let request = listener.next(PATIENCE)?;
    let side = Side::new(request.context())?;
    let connection = request.accept(&side.qp, private_data)?;
    Ok((side, connection))
}

/// Runs a client here, and a server on another thread.
pub fn together<C, S: Send>(
    client: impl FnOnce() -> Result<C>,
    server: impl FnOnce() -> Result<S> + Send,
) -> Result<(C, S)> {
    thread::scope(|scope| {
        let server = scope.spawn(server);
        match (client(), server.join().expect("the server does not panic")) {
            (Err(client), Err(server)) => Err(client.context(format!("the server: {server:#}"))),
            (client, server) => Ok((client?, server?)),
        }
    })
}

/// A client and a server.
pub fn pair(listener: &Listener) -> Result<(Connected, Connected)> {
    together(|| dial(listener.local_addr(), b""), || answer(listener, b""))
}

/// A forked process that runs a closure and then sleeps. Dropping it kills it.
pub struct Other(Pid);

impl Other {
    /// What the closure returns stays open in the child.
    pub fn start<T>(body: impl FnOnce() -> Result<T>) -> Result<Self> {
        // SAFETY: the only other threads are the library's, which must be safe to fork beside.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self(child));
        }
        let kept = catch_unwind(AssertUnwindSafe(|| {
            prctl::set_pdeathsig(Signal::SIGKILL).expect("the signal is valid");
            body().expect("in the other process")
        }));
        if kept.is_ok() {
            thread::sleep(6 * PATIENCE);
        }
        // SAFETY: it ends the process without running the parent's destructors.
        unsafe { libc::_exit(1) }
    }

    /// Forks a process that ends when `body` does, even if this one has been killed.
    pub fn orphan(body: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: as in `start`.
        if let ForkResult::Child = unsafe { fork() }? {
            // SAFETY: as in `start`.
            unsafe { libc::_exit(body().is_err().into()) }
        }
        Ok(())
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
        let _ = waitpid(self.0, None);
    }
}
