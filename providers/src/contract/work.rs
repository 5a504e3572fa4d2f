use super::Opcode;
use rdma_verbs_sys::uverbs::{access_flags, send_flags};

bitflags::bitflags! {
    /// What the device and its peers may do with memory. Reading it locally is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land in it.
        const LOCAL_WRITE = access_flags::LOCAL_WRITE;
        /// Peers may write it.
        const REMOTE_WRITE = access_flags::REMOTE_WRITE;
        /// Peers may read it.
        const REMOTE_READ = access_flags::REMOTE_READ;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = access_flags::REMOTE_ATOMIC;
        /// Memory windows may be bound to it.
        #[doc(alias = "IBV_ACCESS_MW_BIND")]
        const WINDOW_BIND = access_flags::MW_BIND;
        /// Of a type 2 window only: peers address it from 0.
        const ZERO_BASED = access_flags::ZERO_BASED;
        /// Of a registration only: pages are not pinned, but brought in as the device needs them.
        const ON_DEMAND = access_flags::ON_DEMAND;
        /// Peers may flush it to global visibility.
        const FLUSH_GLOBAL = 1 << 8;
        /// Peers may flush it to persistence. It must be persistent memory.
        const FLUSH_PERSISTENT = 1 << 9;
        /// Of a registration only: the device may place bytes in any order, which is faster on some
        /// machines. Then only a completion tells that they have all arrived, and no later word does.
        const RELAXED_ORDERING = access_flags::RELAXED_ORDERING;
    }
}

impl Access {
    /// Peers may read, write and run atomics.
    pub const REMOTE_ALL: Self =
        Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);
    /// The flags that grant no right, but say how the device reaches a registration.
    pub const TUNING: Self = Self::ON_DEMAND.union(Self::RELAXED_ORDERING);
    /// Both kinds of flush.
    pub const FLUSH_ALL: Self = Self::FLUSH_GLOBAL.union(Self::FLUSH_PERSISTENT);
}

bitflags::bitflags! {
    /// Options of a send request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[doc(alias = "ibv_send_flags")]
    pub struct SendFlags: u32 {
        /// Start only when earlier reads and atomics are done.
        const FENCE = send_flags::FENCE;
        /// Report success too. Failure is always reported.
        const SIGNALED = send_flags::SIGNALED;
        /// Wake a receiver that waits for solicited completions only.
        const SOLICITED = send_flags::SOLICITED;
        /// Copy the data during the post. It needs no key, and is free again at once.
        const INLINE = send_flags::INLINE;
    }
}

/// The key by which the local device reaches a registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
#[doc(alias = "lkey")]
pub struct LocalKey(pub u32);

/// The key by which a peer reaches a registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
#[doc(alias = "rkey")]
pub struct RemoteKey(pub u32);

/// One piece of local memory in a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[doc(alias = "ibv_sge")]
pub struct Sge {
    /// The address of the first byte.
    pub address: u64,
    /// The number of bytes.
    pub length: u32,
    /// The key of the registration that covers them. Inline requests ignore it.
    pub key: LocalKey,
}

impl Sge {
    /// The piece of `length` bytes from `start`.
    #[inline]
    pub fn new(start: *const u8, length: u32, key: LocalKey) -> Self {
        Self { address: start.expose_provenance() as u64, length, key }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The address in the peer's registration.
    pub address: u64,
    /// That registration's key.
    pub key: RemoteKey,
}

/// Where a datagram goes. An address handle makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramTarget {
    /// The provider's own name for the address handle.
    #[doc(hidden)]
    pub handle: u64,
    /// The peer's queue pair.
    pub qp_number: u32,
    /// The key that it expects. With the top bit set, the sending queue pair's own is used.
    pub qkey: u32,
}

/// How a memory window is granted and revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_mw_type")]
pub enum WindowType {
    /// It serves the whole protection domain. Binding it again, or to no bytes, revokes it.
    One = 1,
    /// It serves only the queue pair that bound it, until either end invalidates its key.
    Two = 2,
}

/// What a memory window is to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_mw_bind_info")]
pub struct Binding {
    /// The window's key now.
    pub window: RemoteKey,
    /// Its key afterwards, which differs in the low 8 bits only.
    pub new_key: RemoteKey,
    /// The registration that holds the range.
    pub region: LocalKey,
    /// The rights that peers get.
    pub access: Access,
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
}

/// How far a flush takes earlier writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_placement_type")]
pub enum Placement {
    /// Until every CPU and device of the peer sees them.
    Global = 1,
    /// Until they survive a loss of power.
    Persistent = 2,
}

/// Which bytes a flush covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_selectivity_level")]
pub enum FlushExtent {
    /// This many, from the address.
    Bytes(u32),
    /// All of the registration that the address lies in.
    Registration,
}

/// What a send request does. Immediate data is in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_wr_opcode")]
pub enum SendOperation {
    /// Sends the pieces into the peer's next receive.
    Send {
        /// A value for the peer's completion.
        imm: Option<u32>,
    },
    /// Writes the pieces into the peer's memory.
    Write {
        /// Where the first byte goes.
        to: RemoteAddress,
        /// A value for the peer. With it, the write uses up a receive and completes there.
        imm: Option<u32>,
    },
    /// Fills the pieces from the peer's memory.
    Read {
        /// Where the first byte comes from.
        from: RemoteAddress,
    },
    /// Adds to a word of the peer's, and fetches its old value into one 8-byte piece.
    FetchAdd {
        /// The word, aligned to 8 bytes.
        word: RemoteAddress,
        /// The amount. The sum wraps.
        add: u64,
    },
    /// Replaces a word of the peer's if it matches, and fetches its old value into one 8-byte piece.
    CompareSwap {
        /// The word, aligned to 8 bytes.
        word: RemoteAddress,
        /// The value that it must hold.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
    /// Sends the pieces as a datagram. It is the only operation of a UD queue pair.
    SendTo {
        /// The receiver.
        to: DatagramTarget,
        /// A value for the peer's completion.
        imm: Option<u32>,
    },
    /// Sends the pieces, and invalidates a key of the peer's.
    SendInvalidate {
        /// The key of a type 2 window.
        key: RemoteKey,
    },
    /// Invalidates a local key. It has no pieces.
    Invalidate {
        /// The key of a type 2 window.
        key: RemoteKey,
    },
    /// Binds a memory window. It has no pieces.
    Bind(Binding),
    /// Completes when earlier writes to the peer's memory have been placed. It has no pieces.
    Flush {
        /// The first byte.
        at: RemoteAddress,
        /// The bytes that it covers.
        extent: FlushExtent,
        /// How far it takes them.
        placement: Placement,
    },
    /// Stores a word of the peer's as one, after all earlier requests. It has no pieces.
    AtomicWrite {
        /// The word, aligned to 8 bytes.
        word: RemoteAddress,
        /// The value, in host order.
        value: u64,
    },
}

impl SendOperation {
    /// What its completion reports.
    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send { .. } | Self::SendTo { .. } | Self::SendInvalidate { .. } => Opcode::SEND,
            Self::Write { .. } => Opcode::WRITE,
            Self::Read { .. } => Opcode::READ,
            Self::FetchAdd { .. } => Opcode::FETCH_ADD,
            Self::CompareSwap { .. } => Opcode::COMPARE_SWAP,
            Self::Invalidate { .. } => Opcode::INVALIDATE,
            Self::Bind(_) => Opcode::BIND,
            Self::Flush { .. } => Opcode::FLUSH,
            Self::AtomicWrite { .. } => Opcode::ATOMIC_WRITE,
        }
    }
}
