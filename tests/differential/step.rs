//! The steps of a sequence, in terms that mean the same on every device.

use rdma_verbs::raw::SendFlags;
use rdma_verbs::{Access, Mtu, QpState, QueueLimits};
use std::ops::Range;

/// Sizes that rxe does not round up, so that both devices refuse the same requests.
pub const LIMITS: QueueLimits =
    QueueLimits { send_depth: 7, recv_depth: 7, send_pieces: 3, recv_pieces: 3, inline_bytes: 48 };

/// Small, so that short messages take several packets.
pub const MTU: Mtu = Mtu::BYTES_256;

pub const ZONE_BYTES: usize = 8192;
/// Unregistered bytes around each zone, where a stray access shows.
pub const GAP: usize = 512;
pub const MEMORY_BYTES: usize = Zone::ALL.len() * (GAP + ZONE_BYTES) + GAP;

/// One of the registrations that each end has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// Has every right, and is always registered.
    Open,
    /// Takes the receives.
    Inbox,
    ReadOnly,
    Writable,
    Words,
    /// Has every right, in another protection domain.
    Stranger,
}

impl Zone {
    pub const ALL: [Self; 6] =
        [Self::Open, Self::Inbox, Self::ReadOnly, Self::Writable, Self::Words, Self::Stranger];

    pub fn access(self) -> Access {
        match self {
            Self::Open | Self::Stranger => Access::REMOTE_ALL | Access::LOCAL_WRITE,
            Self::Inbox => Access::LOCAL_WRITE,
            Self::ReadOnly => Access::REMOTE_READ,
            Self::Writable => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Self::Words => Access::LOCAL_WRITE | Access::REMOTE_ATOMIC,
        }
    }

    /// Where it starts in its end's memory.
    pub fn start(self) -> usize {
        GAP + self as usize * (GAP + ZONE_BYTES)
    }
}

/// Why a piece's key does not cover it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Key,
    Before,
    Past,
    Rights,
    Domain,
    Deregistered,
}

/// A range of an end's memory, named with the latest keys of `zone`.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub zone: Zone,
    /// From the start of the end's memory.
    pub offset: usize,
    pub length: usize,
    pub flaw: Option<Flaw>,
}

impl Piece {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.length
    }
}

pub fn total_length(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.length).sum()
}

/// The first flaw that can matter. An empty piece needs no key.
pub fn flaw_in(pieces: &[Piece]) -> Option<Flaw> {
    pieces.iter().filter(|piece| piece.length > 0).find_map(|piece| piece.flaw)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    SendImm,
    Write,
    WriteImm,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Send,
        Self::SendImm,
        Self::Write,
        Self::WriteImm,
        Self::Read,
        Self::FetchAdd,
        Self::CompareSwap,
    ];

    /// The right that it needs of the peer's memory and queue pair.
    pub fn remote_right(self) -> Access {
        match self {
            Self::Send | Self::SendImm => Access::empty(),
            Self::Write | Self::WriteImm => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::FetchAdd | Self::CompareSwap => Access::REMOTE_ATOMIC,
        }
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether its own pieces are written.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub fn takes_receive(self) -> bool {
        self.is_send() || self == Self::WriteImm
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: u64,
    pub kind: Kind,
    pub flags: SendFlags,
    pub pieces: Vec<Piece>,
    /// A send ignores it.
    pub remote: Piece,
    /// The immediate data, the amount to add, or the value to compare with.
    pub operand: u64,
}

#[derive(Clone, Debug)]
pub struct Receive {
    pub id: u64,
    pub pieces: Vec<Piece>,
}

/// A connection's timers. Each suits one kind of wait, so that no outcome depends on speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    /// A missing receive fails a request, after this many retries.
    Strict(u8),
    /// A request waits for its receive.
    Patient,
    /// Silence soon fails a request. It is used only towards a peer that is silent for good.
    Hasty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Reset,
    Init,
    /// Both ends start from this PSN.
    ReadyToReceive(u32),
    ReadyToSend(u32, Temper),
    Abort,
    /// What the peer may do.
    Rights(Access),
    /// A move to this state, without the attributes that it needs.
    Bare(QpState),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Posts requests with one doorbell.
    Post(Vec<Request>),
    Receive(Receive),
    /// Posts a send that must wait. Then the peer posts this receive or, with none, the sender aborts.
    Hold(Request, Option<Receive>),
    Modify(Change),
    /// Closes the queue pair, and makes another.
    Replace,
    Deregister(Zone),
    Register(Zone),
}

#[derive(Clone, Debug)]
pub struct Step {
    /// The end that acts: 0 or 1.
    pub end: usize,
    pub action: Action,
}

impl Step {
    pub fn peer(&self) -> usize {
        1 - self.end
    }

    pub fn requests(&self) -> &[Request] {
        match &self.action {
            Action::Post(requests) => requests,
            Action::Hold(request, _) => std::slice::from_ref(request),
            _ => &[],
        }
    }

    /// The receive that it posts, and at which end.
    pub fn receive(&self) -> Option<(usize, &Receive)> {
        match &self.action {
            Action::Receive(receive) => Some((self.end, receive)),
            Action::Hold(_, Some(receive)) => Some((self.peer(), receive)),
            _ => None,
        }
    }
}

/// The steps that connect both ends afresh.
pub fn connection(psn: u32, temper: Temper) -> impl Iterator<Item = Step> {
    let changes = [
        Change::Reset,
        Change::Init,
        Change::ReadyToReceive(psn),
        Change::ReadyToSend(psn, temper),
    ];
    changes
        .into_iter()
        .flat_map(|change| [0, 1].map(|end| Step { end, action: Action::Modify(change) }))
}
