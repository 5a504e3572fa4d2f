//! Why a post was refused, and how the refused memory comes back.

use crate::{Error, ErrorKind, Features, QpState, QpType};
use std::{fmt, io};

/// Why a request was not posted. Only [`QueueFull`](Self::QueueFull) is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// Every slot of the queue is in use.
    #[error(
        "the queue is full at its depth of {depth}; poll its completions, then post again (an unsignalled request leaves only with a later signalled one)"
    )]
    QueueFull {
        /// The queue's depth.
        depth: u32,
    },
    /// The queue pair is not ready for this request, or has failed.
    #[error("the queue pair is in state {state:?}; {}", remedy(*.state))]
    WrongState {
        /// Its state.
        state: QpState,
    },
    /// The scatter list is longer than the queue takes.
    #[error(
        "the request has {pieces} pieces, but the queue's limit is {limit}; create it with more send_pieces or recv_pieces"
    )]
    TooManyPieces {
        /// The length of the list.
        pieces: usize,
        /// The queue's limit.
        limit: u32,
    },
    /// The inline data is longer than the queue takes.
    #[error("the inline data is {length} bytes, but the queue's inline_bytes is {limit}")]
    InlineTooLong {
        /// The length of the data.
        length: u64,
        /// The queue's limit.
        limit: u32,
    },
    /// The message is longer than the port takes.
    #[error(
        "the message is {length} bytes, but the limit (max_msg_sz, or the MTU for a datagram) is {limit}; split it"
    )]
    MessageTooLong {
        /// The length of the message.
        length: u64,
        /// The port's limit.
        limit: u32,
    },
    /// A write is longer than the remote range, or a segment lies outside it.
    #[error("the request needs {needed} bytes of the remote range, which has {available}")]
    RemoteTooShort {
        /// How far the request reaches.
        needed: u64,
        /// The length of the range.
        available: u64,
    },
    /// A read is longer than the local memory, or a segment lies outside it.
    #[error("the request needs {needed} bytes of local memory, which has {available}")]
    LocalTooShort {
        /// How far the request reaches.
        needed: u64,
        /// The length of the memory.
        available: u64,
    },
    /// The memory was registered with another protection domain.
    #[error("the memory belongs to another protection domain than the queue pair")]
    ForeignMemory,
    /// The device would write memory that is read-only.
    #[error("frozen, mapped or inline memory cannot be filled; use a buffer or a region")]
    ReadOnlySink,
    /// An atomic's result does not go to one piece of 8 bytes.
    #[error("an atomic needs exactly one local piece of 8 bytes")]
    AtomicSink,
    /// An atomic's word is not aligned.
    #[error("an atomic's remote address must be a multiple of 8, but is {address:#x}")]
    Misaligned {
        /// The remote address.
        address: u64,
    },
    /// The connection allows no reads or atomics.
    #[error("the connection's initiator_depth is 0, so it allows no reads or atomics")]
    NoReadDepth,
    /// A list of segments is empty.
    #[error("there are no segments to post")]
    NoSegments,
    /// The send queue can never hold a segment and its notice.
    #[error("a notice needs a send_depth of at least 2")]
    NoRoomForNotice,
    /// A receive names a dma-buf.
    #[error("a receive cannot land in a dma-buf; have the peer write there, or read into it")]
    DmaBufReceive,
    /// The device lacks the operation.
    #[error("the device does not support {feature}")]
    Unsupported {
        /// What it lacks.
        feature: Features,
    },
    /// The queue pair's service lacks the operation.
    #[error("a {qp_type:?} queue pair does not take this operation; {}", operations(*.qp_type))]
    WrongService {
        /// Its service.
        qp_type: QpType,
    },
    /// The queue pair has no receive queue of its own.
    #[error("the queue pair takes its receives from a shared receive queue; post there")]
    SharedReceives,
    /// The operation moves no local bytes, yet the request has pieces.
    #[error("this operation takes no local memory")]
    TakesNoMemory,
    /// A datagram's destination was made for another protection domain.
    #[error("the destination belongs to another protection domain than the queue pair")]
    ForeignDestination,
    /// The queue was inherited through `fork`.
    #[error("the queue belongs to the parent process; open the device again after fork")]
    Forked,
    /// The device's reads need a sink that peers may write.
    #[error(
        "this device reads only into memory that peers may write; use a region with REMOTE_WRITE"
    )]
    PrivateReadSink,
    /// Raw level only: libibverbs did not take the request. The queue pair goes on.
    #[error("libibverbs refused the request: {}", io::Error::from_raw_os_error(*.errno))]
    Library {
        /// Its reason.
        errno: i32,
    },
    /// Raw level only: the requests were queued, but the device could not be told. The queue pair is
    /// now in the error state.
    #[error("the doorbell failed, and with it the queue pair: {}", io::Error::from_raw_os_error(*.errno))]
    Doorbell {
        /// The kernel's reason.
        errno: i32,
    },
}

fn remedy(state: QpState) -> &'static str {
    match state {
        QpState::RESET => "it takes receives from INIT on, and sends once it is connected (RTS)",
        QpState::INIT | QpState::RTR => "it takes sends once it is connected (RTS)",
        _ => "it has failed, and its first failed completion says why",
    }
}

fn operations(qp_type: QpType) -> &'static str {
    match qp_type {
        QpType::UD => "it only sends, each time to a destination",
        QpType::UC => "it only sends and writes, to its one peer",
        _ => "only UD sends to a destination",
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        use PostError::*;
        let kind = match error {
            QueueFull { .. } => ErrorKind::Exhausted,
            WrongState { .. } | NoReadDepth => ErrorKind::InvalidState,
            TooManyPieces { .. }
            | InlineTooLong { .. }
            | MessageTooLong { .. }
            | NoRoomForNotice => ErrorKind::LimitExceeded,
            RemoteTooShort { .. }
            | LocalTooShort { .. }
            | ForeignMemory
            | ReadOnlySink
            | AtomicSink
            | Misaligned { .. }
            | NoSegments
            | WrongService { .. }
            | SharedReceives
            | TakesNoMemory
            | DmaBufReceive
            | ForeignDestination => ErrorKind::InvalidArgument,
            Unsupported { .. } | PrivateReadSink => ErrorKind::Unsupported,
            Library { errno } => {
                return Self::os("post", io::Error::from_raw_os_error(errno))
                    .context("libibverbs refused the request");
            }
            Forked => ErrorKind::Forked,
            Doorbell { errno } => {
                return Self::os("post", io::Error::from_raw_os_error(errno))
                    .explain(ErrorKind::Other, "the doorbell failed, and with it the queue pair");
            }
        };
        Self::new(kind, "post", error)
    }
}

/// A refusal that hands back the memory that was moved in. `?` drops the memory and keeps the error.
pub struct Rejected<T, E = PostError> {
    /// Why it was refused.
    pub error: E,
    /// The memory, as it was.
    pub memory: T,
}

#[cfg(feature = "tokio")]
impl<T> Rejected<T> {
    pub(crate) fn widen(self) -> Rejected<T, Error> {
        Rejected { error: self.error.into(), memory: self.memory }
    }
}

impl<T, E: fmt::Display> fmt::Display for Rejected<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Rejected<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: std::error::Error> std::error::Error for Rejected<T, E> {}

impl<T, E: Into<Error>> From<Rejected<T, E>> for Error {
    fn from(rejected: Rejected<T, E>) -> Self {
        rejected.error.into()
    }
}
