use crate::raw::{SendFlags, SendOperation};
use crate::{Opcode, RemoteRegion, Sink, Source};
use std::marker::PhantomData;

/// The kinds of [`Request`], which decide what options each has.
pub mod kind {
    /// A send.
    #[derive(Debug)]
    pub enum Send {}

    /// A write.
    #[derive(Debug)]
    pub enum Write {}

    /// A read or an atomic.
    #[derive(Debug)]
    pub enum Fetch {}

    /// A kind that carries data to the peer.
    pub trait Outgoing: sealed::Sealed {}

    impl Outgoing for Send {}
    impl Outgoing for Write {}

    mod sealed {
        pub trait Sealed {}
        impl Sealed for super::Send {}
        impl Sealed for super::Write {}
    }
}

/// An operation for a send queue, with its memory and its options.
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn run(mut qp: QueuePair, data: Buffer, old: Buffer, remote: RemoteRegion) -> Result<()> {
/// qp.post(Request::write(data, remote.slice(8..)?).with_imm(7), 1)?;
/// qp.post(Request::fetch_add(old, remote, 1), 2)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<K, M> {
    pub(super) memory: M,
    pub(super) operation: SendOperation,
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    /// The length of the remote range. A send has none, and so no bound.
    pub(super) remote_length: u64,
    kind: PhantomData<K>,
}

impl<K, M> Request<K, M> {
    #[inline(always)]
    fn new(memory: M, opcode: Opcode, operation: SendOperation, remote_length: u64) -> Self {
        Self {
            memory,
            operation,
            opcode,
            flags: SendFlags::SIGNALED,
            remote_length,
            kind: PhantomData,
        }
    }

    /// Starts only when the queue's earlier reads and atomics are done.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.flags |= SendFlags::FENCE;
        self
    }
}

impl<M: Source> Request<kind::Send, M> {
    /// Sends `source` into the peer's next receive.
    #[inline(always)]
    pub fn send(source: M) -> Self {
        Self::new(source, Opcode::SEND, SendOperation::Send { imm: None }, u64::MAX)
    }
}

impl<M: Source> Request<kind::Write, M> {
    /// Writes all of `source` to the start of `to`.
    #[inline(always)]
    pub fn write(source: M, to: RemoteRegion) -> Self {
        Self::new(
            source,
            Opcode::WRITE,
            SendOperation::Write { to: to.start(), imm: None },
            to.len(),
        )
    }
}

impl<K: kind::Outgoing, M> Request<K, M> {
    /// Adds a value for the peer's completion. A write with one uses up a receive of the peer's.
    #[inline(always)]
    pub fn with_imm(mut self, value: u32) -> Self {
        if let SendOperation::Send { imm } | SendOperation::Write { imm, .. } = &mut self.operation
        {
            *imm = Some(value);
        }
        self
    }

    /// Wakes a peer that waits for solicited completions only.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.flags |= SendFlags::SOLICITED;
        self
    }
}

impl<M: Sink> Request<kind::Fetch, M> {
    /// Reads all of `from` into the start of `sink`.
    ///
    /// On rxe a dishonest peer can acknowledge a read and send nothing, which leaves the sink's old
    /// bytes in place. Before you show such a peer what it read to you, zero the sink.
    #[inline(always)]
    pub fn read(sink: M, from: RemoteRegion) -> Self {
        Self::new(sink, Opcode::READ, SendOperation::Read { from: from.start() }, from.len())
    }

    /// Adds to the word at the start of `word`. Its [old value](crate::Completion::fetched) lands in `sink`.
    #[inline(always)]
    pub fn fetch_add(sink: M, word: RemoteRegion, add: u64) -> Self {
        Self::new(
            sink,
            Opcode::FETCH_ADD,
            SendOperation::FetchAdd { word: word.start(), add },
            word.len(),
        )
    }

    /// Stores `new` in the word at the start of `word` if that holds `expected`. Its
    /// [old value](crate::Completion::fetched) lands in `sink`.
    #[inline(always)]
    pub fn compare_swap(sink: M, word: RemoteRegion, expected: u64, new: u64) -> Self {
        let operation = SendOperation::CompareSwap { word: word.start(), expected, new };
        Self::new(sink, Opcode::COMPARE_SWAP, operation, word.len())
    }
}
