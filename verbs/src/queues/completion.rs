use super::held::Held;
use crate::{
    Buffer, Error, ErrorKind, Frozen, Opcode, Payload, Piece, QueuePairId, Region, Status,
};
use std::{fmt, io};

/// The end of an operation, with the memory that was posted for it. Dropping it drops the memory,
/// so a buffer returns to its pool.
#[derive(Debug)]
pub struct Completion {
    pub(super) tag: u64,
    pub(super) queue_pair: QueuePairId,
    pub(super) opcode: Opcode,
    pub(super) outcome: Outcome,
    pub(super) payload: Held,
}

/// A struct, as the overlapping fields of an enum would keep it out of registers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    status: Status,
    length: usize,
    imm: Option<u32>,
    confirmed: u32,
    cause: Option<Cause>,
}

impl Outcome {
    #[inline(always)]
    pub(super) fn done(length: usize, imm: Option<u32>) -> Self {
        Self { status: Status::SUCCESS, length, imm, confirmed: 0, cause: None }
    }

    pub(super) fn failed(status: Status, confirmed: u32, cause: Option<Cause>) -> Self {
        Self { status, length: 0, imm: None, confirmed, cause }
    }
}

/// The first thing that went wrong on a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Request { opcode: Opcode, status: Status },
    Doorbell { errno: i32 },
}

impl Completion {
    /// The same completion, moved field by field. One that a call returns lives on the stack, and
    /// without this it would take along every completion that shares a variable with it.
    #[inline(always)]
    pub(super) fn moved(self) -> Self {
        let Self { tag, queue_pair, opcode, outcome, payload } = self;
        let Outcome { status, length, imm, confirmed, cause } = outcome;
        let outcome = Outcome { status, length, imm, confirmed, cause };
        Self { tag, queue_pair, opcode, outcome, payload: payload.moved() }
    }

    /// The tag that the request was posted with.
    #[inline(always)]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The queue pair that it was posted on, which may have closed since.
    #[inline(always)]
    pub fn queue_pair(&self) -> QueuePairId {
        self.queue_pair
    }

    /// The kind of operation. It is right for a failure too.
    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// The number of bytes that were moved, or why the operation failed.
    #[inline(always)]
    pub fn result(&self) -> Result<usize, CompletionError> {
        let Outcome { status, length, confirmed, cause, .. } = self.outcome;
        if status != Status::SUCCESS {
            std::hint::cold_path();
            return Err(CompletionError { opcode: self.opcode, status, confirmed, cause });
        }
        Ok(length)
    }

    /// The immediate data that came with a receive, in host order.
    #[inline(always)]
    pub fn imm(&self) -> Option<u32> {
        self.outcome.imm
    }

    /// The bytes of its buffer or frozen memory, and none for any other payload.
    ///
    /// A buffer that was to be filled is empty after a failure.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self.payload() {
            Payload::Buffer(buffer) => buffer,
            Payload::Frozen(frozen) => frozen,
            _ => &[],
        }
    }

    /// The value that the remote word had before an atomic that succeeded.
    pub fn fetched(&self) -> Option<u64> {
        if !matches!(self.opcode, Opcode::FETCH_ADD | Opcode::COMPARE_SWAP)
            || self.result().is_err()
        {
            return None;
        }
        let of_buffer = |buffer: &Buffer| buffer.first_chunk().copied();
        let of_region = |region: &Region| {
            let mut word = [0; 8];
            region.read(0, &mut word).ok().map(|()| word)
        };
        let word = match self.payload() {
            Payload::Buffer(buffer) => of_buffer(buffer),
            Payload::Region(region) => of_region(region),
            Payload::List(pieces) => pieces.iter().find_map(|piece| match piece {
                Piece::Buffer(buffer) => of_buffer(buffer),
                Piece::Region(region) => of_region(region),
                Piece::Frozen(_) => None,
            }),
            _ => None,
        };
        word.map(u64::from_ne_bytes)
    }

    /// The memory that was posted.
    #[inline(always)]
    pub fn payload(&self) -> &Payload {
        &self.payload
    }

    /// Takes the memory that was posted.
    #[inline(always)]
    pub fn into_payload(self) -> Payload {
        self.payload.into_inner()
    }
}

macro_rules! take_payload {
    ($($(#[$doc:meta])* $name:ident: $variant:ident($memory:ty);)*) => {
        impl Completion {
            $(
                $(#[$doc])*
                #[inline(always)]
                pub fn $name(self) -> Option<$memory> {
                    // Looking first leaves any other payload to the cheap drop of `Held`.
                    if !matches!(self.payload(), Payload::$variant(_)) {
                        std::hint::cold_path();
                        return None;
                    }
                    match self.into_payload() {
                        Payload::$variant(memory) => Some(memory),
                        _ => None,
                    }
                }
            )*
        }
    };
}

take_payload! {
    /// Takes the buffer, if that is what was posted.
    into_buffer: Buffer(Buffer);
    /// Takes the frozen memory, if that is what was posted.
    into_frozen: Frozen(Frozen);
    /// Takes the region, if that is what was posted.
    into_region: Region(Region);
    /// Takes the scatter list, if that is what was posted.
    into_list: List(Vec<Piece>);
}

/// Why an operation failed. Its queue pair has failed with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CompletionError {
    opcode: Opcode,
    status: Status,
    confirmed: u32,
    cause: Option<Cause>,
}

impl CompletionError {
    /// How this operation ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The first real failure that was polled on the queue pair. It is why the rest were flushed.
    pub fn first_failure(&self) -> Option<Status> {
        match self.cause? {
            Cause::Request { status, .. } => Some(status),
            Cause::Doorbell { .. } => Some(Status::LOCAL_OPERATION),
        }
    }

    /// How many [segments](crate::Segment), from the first, are known to be done.
    pub fn confirmed(&self) -> usize {
        self.confirmed as usize
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} failed", self.opcode)?;
        if self.confirmed > 0 {
            write!(f, " after {} segments", self.confirmed)?;
        }
        write!(f, ": {}", self.status)?;
        match self.cause.filter(|_| matches!(self.status, Status::FLUSHED | Status::CANCELLED)) {
            Some(Cause::Request { opcode, status }) => {
                write!(f, "; its first failure was a {opcode:?}: {status}")
            }
            Some(Cause::Doorbell { errno }) => {
                write!(f, "; its doorbell failed: {}", io::Error::from_raw_os_error(errno))
            }
            None => Ok(()),
        }
    }
}

impl fmt::Debug for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.status)
    }
}

impl std::error::Error for CompletionError {}

impl From<CompletionError> for Error {
    fn from(error: CompletionError) -> Self {
        Self::new(ErrorKind::WorkFailed, "completion", error)
    }
}
