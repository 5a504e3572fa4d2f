bitflags::bitflags! {
    /// What the device and its peers may do with memory. Reading it locally is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land in it.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

impl Access {
    /// Every right that a peer can have.
    pub const REMOTE_ALL: Self = Self::all().difference(Self::LOCAL_WRITE);
}

bitflags::bitflags! {
    /// Options of a send request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[doc(alias = "ibv_send_flags")]
    pub struct SendFlags: u32 {
        /// Start only when earlier reads and atomics are done.
        const FENCE = 1 << 0;
        /// Report success too. Failure is always reported.
        const SIGNALED = 1 << 1;
        /// Wake a receiver that waits for solicited completions only.
        const SOLICITED = 1 << 2;
        /// Copy the data during the post. It needs no key, and is free again at once.
        const INLINE = 1 << 3;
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
}
