use super::details::Details;
use super::held::Held;
use super::slots::QueueId;
use crate::contract::{Origin, WorkCompletion};
use crate::raw::HEADER_LEN;
use crate::{
    Buffer, Diagnosis, Error, ErrorKind, Frozen, Opcode, Payload, Piece, QueuePairId, Region,
    RemoteKey, Sender, Status,
};
use std::fmt;
use std::ops::Deref;

/// The end of an operation, with the memory that was posted for it. Dropping it drops the memory,
/// so a buffer returns to its pool.
#[derive(Debug)]
pub struct Completion {
    pub(super) tag: u64,
    pub(super) queue_pair: QueuePairId,
    pub(crate) queue: QueueId,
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
    invalidated: Option<RemoteKey>,
    details: Details,
}

impl Outcome {
    #[inline(always)]
    pub(super) fn done(length: usize) -> Self {
        Self {
            status: Status::SUCCESS,
            length,
            imm: None,
            invalidated: None,
            details: Details::none(),
        }
    }

    #[inline(always)]
    pub(super) fn received(entry: &WorkCompletion, length: u32) -> Self {
        let (imm, invalidated) = (entry.has_imm.then_some(entry.imm), entry.invalidated);
        Self { imm, invalidated, ..Self::done(length as usize) }
    }

    #[inline(always)]
    pub(super) fn with_header(self, origin: Origin, header: [u64; HEADER_LEN / 8]) -> Self {
        Self { details: Details::of_datagram(origin, header), ..self }
    }

    pub(super) fn failed(diagnosis: Diagnosis, confirmed: u32) -> Self {
        let details = Details::of_failure(diagnosis, confirmed);
        Self { status: diagnosis.status(), details, ..Self::done(0) }
    }

    #[inline(always)]
    pub(super) fn length(&self) -> usize {
        self.length
    }
}

impl Completion {
    /// The same completion, moved field by field. One that a call returns lives on the stack, and
    /// without this it would take along every completion that shares a variable with it.
    #[inline(always)]
    pub(super) fn moved(self) -> Self {
        let Self { tag, queue_pair, queue, opcode, outcome, payload } = self;
        let Outcome { status, length, imm, invalidated, details } = outcome;
        let outcome = Outcome { status, length, imm, invalidated, details: details.moved() };
        Self { tag, queue_pair, queue, opcode, outcome, payload: payload.moved() }
    }

    /// The tag that the request was posted with.
    #[inline(always)]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The queue pair that it was posted on or, for a shared receive, that took it. That one may have closed since.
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
        if self.outcome.status != Status::SUCCESS {
            std::hint::cold_path();
            if let Some((diagnosis, confirmed)) = self.outcome.details.failure() {
                return Err(CompletionError { opcode: self.opcode, confirmed, diagnosis });
            }
        }
        Ok(self.outcome.length)
    }

    /// Itself if the operation succeeded. Otherwise the error, and the memory is dropped.
    #[inline(always)]
    pub fn checked(self) -> Result<Self, CompletionError> {
        self.result().map(|_| self)
    }

    /// The immediate data that came with a receive, in host order.
    #[inline(always)]
    pub fn imm(&self) -> Option<u32> {
        self.outcome.imm
    }

    /// The key of this side's that the peer's send invalidated.
    #[inline(always)]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        self.outcome.invalidated
    }

    /// Where a datagram came from.
    #[inline(always)]
    pub fn sender(&self) -> Option<Sender> {
        let (origin, header) = self.outcome.details.datagram()?;
        Some(Sender::parse(origin, &header))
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

    /// The value that the remote word had before an atomic that succeeded, unless it landed in a
    /// [`DmaBuf`](crate::DmaBuf).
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
            Payload::List(pieces) => match pieces.iter().find(|piece| piece.has_room())? {
                Piece::Buffer(buffer) => of_buffer(buffer),
                Piece::Region(region) => of_region(region),
                _ => None,
            },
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
    /// Takes the dma-buf, if that is what was posted.
    into_dma_buf: DmaBuf(crate::DmaBuf);
    /// Takes the scatter list, if that is what was posted.
    into_list: List(Vec<Piece>);
}

/// Why an operation failed. Its queue pair has failed with it, unless that is UC or UD and only
/// got a message that was too long.
///
/// It derefs to its [`Diagnosis`]: the status, the first failure, the peer and the likely cause.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CompletionError {
    opcode: Opcode,
    pub(super) confirmed: u32,
    diagnosis: Diagnosis,
}

impl Deref for CompletionError {
    type Target = Diagnosis;

    fn deref(&self) -> &Diagnosis {
        &self.diagnosis
    }
}

impl CompletionError {
    /// How many [segments](crate::Segment), from the first, are known to be done. On iWARP no
    /// write ever is.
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
        write!(f, ": {}", self.diagnosis)
    }
}

impl fmt::Debug for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.status())
    }
}

impl std::error::Error for CompletionError {}

impl From<CompletionError> for Error {
    fn from(error: CompletionError) -> Self {
        Self::new(ErrorKind::WorkFailed, "completion", error)
    }
}
