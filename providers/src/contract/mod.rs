//! What a provider implements, and the values that cross that boundary.
//!
//! The control path is trait objects. The data path is two small traits that
//! [`crate::queues`] dispatches by enum, so that they inline, and the ring of [`crate::completions`].
//!
//! The caller checks arguments, states and limits before it calls, and keeps each parent
//! object alive for longer than its children. A provider repeats none of that.

mod address;
mod completion;
mod control;
mod device;
mod error;
mod event;
mod features;
mod memory;
mod offloads;
pub(crate) mod open_enum;
mod queue_pair;
mod rings;
mod timers;
mod work;

pub use address::{AddressVector, Gid, GidEntry, GidType, GlobalRoute};
pub use completion::{Opcode, Origin, Status, WorkCompletion};
pub use control::{
    AddressHandle, CompletionChannel, CompletionQueue, Context, CqRequest, Device, DmaBufRange,
    Native, NewCompletionQueue, NewQueuePair, NewSharedRecvQueue, ProtectionDomain, QpRequest,
    QueuePair, Registration, SharedRecvQueue, SrqRequest, Window, downcast,
};
pub use device::{
    AtomicSupport, Capabilities, CommandPath, DeviceAttributes, DeviceInfo, LinkLayer, Mtu,
    NodeType, OpenOptions, PciLocation, PortAttributes, PortState, Provider, Transport,
};
pub use error::{Error, ErrorKind, Result};
pub use event::{DeviceEvent, EventKind};
pub use features::Features;
pub use memory::{Mapping, copy_shared};
pub use offloads::{
    CqModerationCaps, OdpCaps, PacketPacingCaps, RssCaps, TagMatchingCaps, TsoCaps,
};
pub use queue_pair::{QpAttributes, QpState, QpType, QueueLimits};
pub use rings::{RecvRing, SendHeader, SendRing};
pub use timers::{AckTimeout, RnrTimer};
pub use work::{
    Access, Binding, DatagramTarget, FlushExtent, LocalKey, Placement, RemoteAddress, RemoteKey,
    SendFlags, SendOperation, Sge, WindowType,
};
