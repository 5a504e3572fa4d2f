use crate::raw::{FlushExtent, RemoteAddress, SendFlags, SendOperation};
use crate::{Destination, Opcode, Placement, RemoteKey, RemoteRegion, Sink, Source};

/// The kinds of [`Request`], which decide what options each has and which services carry it.
pub mod kind {
    use crate::Destination;
    use crate::service::{Rc, Uc, Ud};

    /// A send to the connected peer.
    #[derive(Clone, Copy, Debug)]
    pub struct Send;

    /// A write.
    #[derive(Clone, Copy, Debug)]
    pub struct Write;

    /// A read, an atomic, or any other request that needs a reliable connection.
    #[derive(Clone, Copy, Debug)]
    pub struct Reliable;

    /// A send to a destination.
    #[derive(Clone, Copy, Debug)]
    pub struct Datagram<'a>(pub(super) &'a Destination);

    /// A kind that the [service](crate::service) `T` has.
    #[diagnostic::on_unimplemented(
        message = "a `{T}` queue pair does not take this request",
        note = "UC only sends and writes, and UD only sends, with `post_send_to` or `Request::send(..).to(..)`"
    )]
    pub trait CarriedBy<T = Rc>: sealed::Sealed {}

    /// A kind that can carry immediate data.
    pub trait Outgoing: sealed::Sealed {}

    impl CarriedBy<Rc> for Send {}
    impl CarriedBy<Rc> for Write {}
    impl CarriedBy<Rc> for Reliable {}
    impl CarriedBy<Uc> for Send {}
    impl CarriedBy<Uc> for Write {}
    impl CarriedBy<Ud> for Datagram<'_> {}

    impl Outgoing for Send {}
    impl Outgoing for Write {}
    impl Outgoing for Datagram<'_> {}

    pub(in crate::queues) mod sealed {
        pub trait Sealed: Copy + std::marker::Send + Sync {
            #[inline(always)]
            fn destination(&self) -> Option<&crate::Destination> {
                None
            }
        }

        impl Sealed for super::Send {}
        impl Sealed for super::Write {}
        impl Sealed for super::Reliable {}

        impl Sealed for super::Datagram<'_> {
            #[inline(always)]
            fn destination(&self) -> Option<&crate::Destination> {
                Some(self.0)
            }
        }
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

    pub(super) flags: SendFlags,
    /// The length of the remote range. A send has none, and so no bound.
    pub(super) remote_length: u64,
    pub(super) kind: K,
}

impl<K, M> Request<K, M> {
    #[inline(always)]
    fn new(kind: K, memory: M, operation: SendOperation, remote_length: u64) -> Self {
        Self { memory, operation, flags: SendFlags::SIGNALED, remote_length, kind }
    }

    #[inline(always)]
    pub(super) fn opcode(&self) -> Opcode {
        self.operation.opcode()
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
        Self::new(kind::Send, source, SendOperation::Send { imm: None }, u64::MAX)
    }

    /// Makes it a datagram, for a UD queue pair. `destination` may be dropped once it is posted.
    #[inline(always)]
    pub fn to(self, destination: &Destination) -> Request<kind::Datagram<'_>, M> {
        let Self { memory, operation, flags, remote_length, .. } = self;
        let imm = if let SendOperation::Send { imm } = operation { imm } else { None };
        let operation = SendOperation::SendTo { to: destination.target(), imm };
        Request { memory, operation, flags, remote_length, kind: kind::Datagram(destination) }
    }
}

impl<M: Source> Request<kind::Reliable, M> {
    /// Sends `source`, and revokes the peer's [window](crate::raw::MemoryWindow) that has `key`.
    ///
    /// Do so once for each binding: the kernel of an rxe peer crashes if the window is not bound.
    #[inline(always)]
    pub fn send_and_invalidate(source: M, key: RemoteKey) -> Self {
        Self::new(kind::Reliable, source, SendOperation::SendInvalidate { key }, u64::MAX)
    }
}

impl<M: Source> Request<kind::Write, M> {
    /// Writes all of `source` to the start of `to`.
    #[inline(always)]
    pub fn write(source: M, to: RemoteRegion) -> Self {
        Self::new(kind::Write, source, SendOperation::Write { to: to.start(), imm: None }, to.len())
    }
}

impl<K: kind::Outgoing, M> Request<K, M> {
    /// Adds a value for the peer's completion. A write with one uses up a receive of the peer's.
    #[inline(always)]
    pub fn with_imm(mut self, value: u32) -> Self {
        if let SendOperation::Send { imm }
        | SendOperation::Write { imm, .. }
        | SendOperation::SendTo { imm, .. } = &mut self.operation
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

impl<M: Sink> Request<kind::Reliable, M> {
    /// Reads all of `from` into the start of `sink`.
    ///
    /// On rxe a dishonest peer can acknowledge a read and send nothing, which leaves the sink's old
    /// bytes in place. Before you show such a peer what it read to you, zero the sink.
    #[inline(always)]
    pub fn read(sink: M, from: RemoteRegion) -> Self {
        Self::new(kind::Reliable, sink, SendOperation::Read { from: from.start() }, from.len())
    }

    /// Adds to the word at the start of `word`. Its [old value](crate::Completion::fetched) lands in `sink`.
    #[inline(always)]
    pub fn fetch_add(sink: M, word: RemoteRegion, add: u64) -> Self {
        Self::new(
            kind::Reliable,
            sink,
            SendOperation::FetchAdd { word: word.start(), add },
            word.len(),
        )
    }

    /// Stores `new` in the word at the start of `word` if that holds `expected`. Its
    /// [old value](crate::Completion::fetched) lands in `sink`.
    #[inline(always)]
    pub fn compare_swap(sink: M, word: RemoteRegion, expected: u64, new: u64) -> Self {
        let operation = SendOperation::CompareSwap { word: word.start(), expected, new };
        Self::new(kind::Reliable, sink, operation, word.len())
    }
}

impl Request<kind::Reliable, ()> {
    /// Asks the peer's device for a sign of life, which its program does not notice: a read of no bytes.
    ///
    /// If the peer is gone the request fails, and the queue pair with it. iWARP takes as long over
    /// that as TCP does, so give up after a time of your own. The peer must allow reads.
    ///
    /// Probe only a peer that is silent. Linux's siw answers an empty read wrongly if it is in the
    /// middle of sending, and that ends the connection.
    #[inline(always)]
    pub fn probe() -> Self {
        Self::new(kind::Reliable, (), SendOperation::Read { from: RemoteAddress::default() }, 0)
    }

    /// Stores `value` in the word at the start of `word`, as one and after all earlier requests.
    #[inline(always)]
    pub fn atomic_write(word: RemoteRegion, value: u64) -> Self {
        let operation = SendOperation::AtomicWrite { word: word.start(), value };
        Self::new(kind::Reliable, (), operation, word.len())
    }

    /// Completes when earlier writes to `range` have got as far as `placement`. The peer's memory
    /// must grant that [kind of flush](crate::Access::FLUSH_GLOBAL).
    #[inline(always)]
    pub fn flush(range: RemoteRegion, placement: Placement) -> Self {
        let extent =
            u32::try_from(range.len()).map_or(FlushExtent::Registration, FlushExtent::Bytes);
        let operation = SendOperation::Flush { at: range.start(), extent, placement };
        Self::new(kind::Reliable, (), operation, range.len())
    }
}
