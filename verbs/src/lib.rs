//! RDMA verbs in pure Rust: no C toolchain, no libibverbs, and a safe API that posts and polls
//! without a copy, a lock or an allocation.
//!
//! Memory moves into a queue with the request that uses it, and comes back in the request's
//! completion. So a program cannot touch memory that the device is using.
//!
//! ```
//! use rdma_verbs::Context;
//! use std::time::Duration;
//!
//! let context = Context::open_default()?;
//! let pd = context.alloc_pd()?;
//! let mut cq = context.create_cq(256)?;
//! let mut alice = pd.rc_queue_pair(&cq).build()?;
//! let mut bob = pd.rc_queue_pair(&cq).build()?;
//!
//! // Between machines, the two endpoints travel as bytes over any channel.
//! alice.connect(&bob.endpoint()?)?;
//! bob.connect(&alice.endpoint()?)?;
//!
//! let mut pool = pd.buffer_pool(16, 4096)?;
//! bob.post_recv(pool.take()?, 0)?;
//! let mut greeting = pool.take()?;
//! greeting.extend_from_slice(b"hello")?;
//! alice.post_send(greeting, 0)?;
//!
//! for _ in 0..2 {
//!     let completion = cq.wait_one(Duration::from_secs(5))?.checked()?;
//!     if completion.queue_pair() == bob.id() {
//!         assert_eq!(completion.bytes(), b"hello");
//!     }
//! }
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! # Memory
//!
//! | kind | the CPU gets | in requests | peers |
//! |---|---|---|---|
//! | [`Buffer`], from a [`BufferPool`] | `&mut [u8]` | source or sink, one request at a time | nothing |
//! | [`Frozen`] | `&[u8]` | source, any range, many at once | read, if granted |
//! | [`Region`] | copies and atomic words | source or sink, any range, many at once | as granted |
//! | [`MappedFile`] | copies | source, any range, many at once | read, if granted |
//! | [`DmaBuf`] | nothing | source or sink, any range, many at once | as granted |
//!
//! # Two levels
//!
//! The types at the top of this crate are the safe level. [`raw`] is libibverbs in Rust: any
//! memory, caller-chosen ids and `unsafe` posting. Both share devices, contexts, protection
//! domains and [`QueuePairHandle`].

pub mod cm;
mod connect;
mod context;
mod control;
mod datagram;
mod device;
pub mod diagnosis;
mod domain;
mod events;
mod gate;
mod limits;
pub mod link;
mod memory;
mod queues;
pub mod raw;
mod refusal;
pub mod testing;
#[cfg(feature = "tokio")]
pub mod tokio;
mod wait;
mod wire;

pub use connect::{ConnectOptions, Endpoint};
pub use context::Context;
pub use control::{Diagnosis, Link, QueuePairHandle, QueuePairId, SharedRecvQueueId};
pub use datagram::{AddressHandle, Destination, Sender};
pub use device::Device;
pub use domain::ProtectionDomain;
pub use events::{Event, Subject};
pub use memmap2;
pub use memory::{
    Buffer, BufferFull, BufferPool, DmaBuf, Frozen, Inline, MappedFile, Memory, OutOfRange,
    Payload, Piece, PoolEmpty, Postable, Region, RemoteRegion, Shared, Sink, Source,
};
pub use queues::{
    Completion, CompletionError, CompletionQueue, CompletionQueueHandle, Completions, QueuePair,
    QueuePairBuilder, RecvQueue, Request, Segment, SendBatch, SendQueue, SharedRecvQueue,
    SharedRecvQueueHandle, kind, service,
};
pub use rdma_verbs_providers::contract::Native as NativeHandle;
pub use rdma_verbs_providers::contract::{
    Access, AckTimeout, AddressVector, AtomicSupport, Capabilities, CommandPath, DeviceAttributes,
    Error, ErrorKind, EventKind, Features, Gid, GidEntry, GidType, GlobalRoute, LinkLayer, Mtu,
    Opcode, OpenOptions, Placement, PortAttributes, PortState, Provider, QpAttributes, QpState,
    QpType, QueueLimits, RemoteKey, Result, RnrTimer, Status, Transport,
};
pub use rdma_verbs_providers::contract::{
    CqModerationCaps, NodeType, OdpCaps, PacketPacingCaps, RssCaps, TagMatchingCaps, TsoCaps,
};
pub use refusal::{PostError, Rejected};

use rdma_verbs_providers::contract;
use rdma_verbs_providers::soft::lock;
