//! One end of a connection at either level, so that a case is written once for both.

mod raw;
mod safe;

pub use raw::Raw;
pub use safe::Safe;

use crate::{Guarded, Result, connect, has, pattern};
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{
    ConnectOptions, Context, Device, Features, Opcode, PostError, ProtectionDomain, QueueLimits,
    QueuePairHandle, Region, RemoteRegion, RnrTimer, Status,
};
use std::time::Duration;

/// The bound on a wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// How long a case watches for something that must not happen.
pub const QUIET: Duration = Duration::from_millis(50);

/// The id of a request that the harness posts for itself.
const WITNESS: u64 = 0x7e57;

/// How an end is made. The default is the library's.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// The sizes of its queues.
    pub limits: QueueLimits,
    /// How it connects.
    pub options: ConnectOptions,
}

impl Setup {
    /// A send waits for ever for its receive, which is how a case holds work in flight.
    pub fn patient() -> Self {
        Self::default().options(|options| {
            options.rnr_retries = 7;
            options.rnr_timer = RnrTimer::at_least(Duration::from_millis(2));
        })
    }

    /// Sets both depths.
    pub fn depth(mut self, depth: u32) -> Self {
        (self.limits.send_depth, self.limits.recv_depth) = (depth, depth);
        self
    }

    /// Sets both piece limits.
    pub fn pieces(mut self, pieces: u32) -> Self {
        (self.limits.send_pieces, self.limits.recv_pieces) = (pieces, pieces);
        self
    }

    /// Changes the options.
    pub fn options(mut self, change: impl FnOnce(&mut ConnectOptions)) -> Self {
        change(&mut self.options);
        self
    }
}

/// What a send request does.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// A send.
    Send,
    /// A send with immediate data.
    SendImm(u32),
    /// A write.
    Write(RemoteRegion),
    /// A write with immediate data.
    WriteImm(RemoteRegion, u32),
    /// A read.
    Read(RemoteRegion),
    /// Adds to a word.
    FetchAdd(RemoteRegion, u64),
    /// Replaces a word that has the first value by the second.
    CompareSwap(RemoteRegion, u64, u64),
}

/// What a request that succeeded reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// What was done.
    pub opcode: Opcode,
    /// The bytes that were received or read.
    pub length: usize,
    /// The immediate data of a receive.
    pub imm: Option<u32>,
}

/// A queue pair with a protection domain and a completion queue of its own.
pub trait End: Sized {
    /// Whether a request takes room in its queue until its completion has been polled.
    const COUNTS_ITS_REQUESTS: bool;

    /// Makes one in INIT.
    fn new(pd: ProtectionDomain, setup: &Setup) -> rdma_verbs::Result<Self>;

    /// Its queue pair.
    fn handle(&self) -> &QueuePairHandle;

    /// Posts a receive.
    fn recv(&mut self, id: u64, pieces: &[Region]) -> Result<(), PostError>;

    /// Posts a signalled request, which may be fenced or solicited.
    fn post_with(
        &mut self,
        id: u64,
        op: Op,
        pieces: &[Region],
        flags: SendFlags,
    ) -> Result<(), PostError>;

    /// Posts a send or a write of inline bytes.
    fn post_inline(&mut self, id: u64, op: Op, bytes: &[u8]) -> Result<(), PostError>;

    /// Sleeps until the next completion, and gives its id and its outcome.
    fn wait(&mut self, timeout: Duration) -> Option<(u64, Result<Report, Status>)>;

    /// Makes one in INIT, on a context of its own.
    fn open(device: &Device, setup: &Setup) -> rdma_verbs::Result<Self> {
        Self::new(device.open()?.alloc_pd()?, setup)
    }

    /// Two that are connected, with the defaults.
    fn pair(device: &Device) -> Result<(Self, Self)> {
        Self::pair_with(device, &Setup::default())
    }

    /// Two that are connected.
    fn pair_with(device: &Device, setup: &Setup) -> Result<(Self, Self)> {
        Self::pair_on(&device.open()?, setup)
    }

    /// Two that are connected, on this context.
    fn pair_on(context: &Context, setup: &Setup) -> Result<(Self, Self)> {
        let (a, b) =
            (Self::new(context.alloc_pd()?, setup)?, Self::new(context.alloc_pd()?, setup)?);
        connect(a.handle(), b.handle())?;
        Ok((a, b))
    }

    /// Its protection domain.
    fn pd(&self) -> &ProtectionDomain {
        self.handle().pd()
    }

    /// Posts a signalled request.
    fn post(&mut self, id: u64, op: Op, pieces: &[Region]) -> Result<(), PostError> {
        self.post_with(id, op, pieces, SendFlags::empty())
    }

    /// The outcome of the next completion, which must be that of `id`.
    #[track_caller]
    fn outcome(&mut self, id: u64) -> Result<Report, Status> {
        let (completed, outcome) = self.wait(PATIENCE).expect("a completion is due");
        assert_eq!(completed, id, "another request completed, with {outcome:?}");
        outcome
    }

    /// Checks that the next completion is the success of `id`.
    #[track_caller]
    fn succeeds(&mut self, id: u64) -> Report {
        self.outcome(id).expect("the request must succeed")
    }

    /// Checks that the next completion is the failure of `id`.
    #[track_caller]
    fn fails(&mut self, id: u64) -> Status {
        self.outcome(id).expect_err("the request must fail")
    }

    /// Checks that the peer refuses request `id`, which `post` posts, with one of `statuses`.
    ///
    /// Without ordered completions no status crosses the wire. A send or a write has succeeded once
    /// it has left, and the peer ends the connection, which flushes a read and every receive.
    #[track_caller]
    fn is_refused(
        &mut self,
        id: u64,
        statuses: &[Status],
        post: impl FnOnce(&mut Self) -> Result<(), PostError>,
    ) -> Result<()> {
        if has(self.pd(), Features::ORDERED_COMPLETIONS) {
            post(self)?;
            let status = self.fails(id);
            assert!(statuses.contains(&status), "{status:?} is none of {statuses:?}");
            return Ok(());
        }
        self.recv(WITNESS, &[])?;
        post(self)?;
        match self.outcome(id) {
            Ok(report) => assert_ne!(report.opcode, Opcode::READ),
            // The second is for a stream that broke while the request was on its way out.
            Err(status) => assert!(matches!(status, Status::FLUSHED | Status::LOCAL_OPERATION)),
        }
        assert_eq!(self.fails(WITNESS), Status::FLUSHED);
        Ok(())
    }

    /// Checks that nothing completes for a while.
    #[track_caller]
    fn stays_quiet(&mut self) {
        assert_eq!(self.wait(QUIET), None);
    }
}

/// Waits until all that `from` has sent has reached `to`. Its own completions have all been taken,
/// which is proof enough where they are ordered. Elsewhere a read behind it all is.
pub fn await_delivery(from: &mut impl End, to: &ProtectionDomain) -> Result<()> {
    if !has(to, Features::ORDERED_COMPLETIONS) {
        let (near, far) = (Guarded::blank(from.pd(), 1)?, Guarded::blank(to, 1)?);
        from.post(WITNESS, Op::Read(far.target()), near.all())?;
        from.succeeds(WITNESS);
    }
    Ok(())
}

/// Proves that a connection works: a send, a write and a read of several packets each.
pub fn exchange(a: &mut impl End, b: &mut impl End) -> Result<()> {
    const LENGTH: usize = 10_001;
    let bytes = pattern(a.handle().number().into(), LENGTH);
    let (source, fetched) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(a.pd(), LENGTH)?);
    let (received, written) = (Guarded::blank(b.pd(), LENGTH)?, Guarded::blank(b.pd(), LENGTH)?);
    b.recv(100, received.all())?;
    a.post(101, Op::Send, source.all())?;
    a.succeeds(101);
    assert_eq!(b.succeeds(100).length, LENGTH);
    a.post(102, Op::Write(written.target()), source.all())?;
    a.succeeds(102);
    a.post(103, Op::Read(written.target()), fetched.all())?;
    a.succeeds(103);
    for memory in [source, received, written, fetched] {
        memory.assert_holds(&bytes);
    }
    Ok(())
}
