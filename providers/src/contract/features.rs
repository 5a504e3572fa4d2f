use super::{Error, ErrorKind};
use std::fmt;

/// Declares each feature once, with the words that a refusal uses for it.
macro_rules! features {
    ($($(#[doc = $doc:tt])* $name:ident = $bit:literal, $words:literal;)*) => {
        bitflags::bitflags! {
            /// Operations and promises that some devices lack. They display as words.
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct Features: u32 {
                $($(#[doc = $doc])* const $name = 1 << $bit;)*
            }
        }

        const WORDS: &[(Features, &str)] = &[$((Features::$name, $words)),*];
    };
}

features! {
    /// Immediate data on sends and writes.
    IMMEDIATE_DATA = 0, "immediate data";
    /// Fetch-and-add and compare-and-swap.
    ATOMICS = 1, "atomics";
    /// Queue pairs connect by exchanging endpoints, with no connection manager.
    ENDPOINT_CONNECT = 2, "connecting without the connection manager";
    /// A completion proves that every earlier request of its send queue is done with its memory.
    ORDERED_COMPLETIONS = 3, "ordered completions";
    /// Unreliable connected queue pairs.
    UNRELIABLE_CONNECTED = 4, "UC queue pairs";
    /// Unreliable datagram queue pairs, and address handles.
    DATAGRAMS = 5, "UD queue pairs and address handles";
    /// Multicast groups.
    MULTICAST = 6, "multicast";
    /// Shared receive queues, with their limit event.
    SHARED_RECV_QUEUES = 7, "shared receive queues";
    /// Changing the depth of a shared receive queue.
    SRQ_RESIZE = 8, "resizing a shared receive queue";
    /// Changing the capacity of a completion queue.
    CQ_RESIZE = 9, "resizing a completion queue";
    /// Memory windows of both types, and invalidating one locally.
    MEMORY_WINDOWS = 10, "memory windows";
    /// A send that invalidates a key of the peer's.
    SEND_WITH_INVALIDATE = 11, "send with invalidate";
    /// Flushing earlier writes to global visibility.
    FLUSH = 12, "flush requests";
    /// Writing 8 bytes as one.
    ATOMIC_WRITE = 13, "atomic writes";
    /// Changing a registration's rights or protection domain.
    REREGISTER = 14, "re-registration";
    /// The SQD state, in which a send queue finishes what it has started and starts nothing new.
    DRAIN = 15, "draining a send queue";
    /// Going back to RESET, in order to connect again.
    RESET = 16, "resetting a queue pair";
    /// A read that waits for earlier reads.
    FENCED_READS = 17, "fenced reads";
    /// A send waits for a late receive. Without this, a send that finds none ends the connection.
    RNR_RETRY = 18, "waiting for a receive";
    /// No peer writes memory once its registration has ended, even through an open queue pair.
    DEREGISTER_IS_BARRIER = 19, "revoking access at once";
    /// Once a move to the error state has returned, the device no longer touches the memory of that
    /// queue pair's requests. Those that have no completion by then may never get one, or may be
    /// flushed at any time until the queue pair is destroyed, a read even twice.
    ERROR_IS_FINAL = 20, "a final error state";
    /// A send with invalidate may be inline.
    INLINE_INVALIDATE = 21, "inline data in a send with invalidate";
    /// A read may land in memory that peers cannot write. On iWARP adapters its sink needs
    /// [`REMOTE_WRITE`](super::Access::REMOTE_WRITE).
    PRIVATE_READ_SINKS = 22, "reads into memory without REMOTE_WRITE";
    /// Registering a dma-buf, such as memory of a GPU.
    DMA_BUF = 23, "dma-buf registration";
    /// Registrations with [`ON_DEMAND`](super::Access::ON_DEMAND).
    ON_DEMAND_PAGING = 24, "on-demand paging";
    /// The device is told of [`RELAXED_ORDERING`](super::Access::RELAXED_ORDERING). Any other ignores it.
    RELAXED_ORDERING = 25, "relaxed ordering";
}

impl Features {
    /// The refusal of a verb that needs these features.
    #[doc(hidden)]
    pub fn missing(self, verb: &'static str) -> Error {
        Error::new(ErrorKind::Unsupported, verb, format_args!("the device does not support {self}"))
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = WORDS.iter().filter(|(feature, _)| self.contains(*feature));
        f.write_str(&words.map(|(_, words)| *words).collect::<Vec<_>>().join(", "))
    }
}
