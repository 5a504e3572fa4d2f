//! Settings that suit every tool and every device.

/// Up to this size, copying a message into the request costs less than fetching it.
pub const INLINE_LIMIT: u32 = 256;
/// Empty polls before a peer or a kernel worker on this core gets a turn: some microseconds' worth.
pub const POLLS_PER_YIELD: u32 = 4096;

/// The slowest link that is not taken for a dead peer, in bytes a second.
pub const SLOWEST_LINK: u64 = 2 << 20;
