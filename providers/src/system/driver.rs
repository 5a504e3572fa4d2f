//! What is known of the kernel driver beneath the library.

use crate::contract::{AtomicSupport, DeviceAttributes, Features, Transport};
use crate::{rxe, siw};
use rdma_verbs_sys::libibverbs::IBV_ODP_SUPPORT;
use rdma_verbs_sys::uverbs::{device_cap, driver_id};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    Rxe,
    Siw,
    /// Any other, which is taken to keep its transport's specification.
    Adapter,
}

/// What the InfiniBand specification demands of every adapter, and so of RoCE's.
const OF_INFINIBAND: Features = Features::IMMEDIATE_DATA
    .union(Features::ENDPOINT_CONNECT)
    .union(Features::ORDERED_COMPLETIONS)
    .union(Features::RESET)
    .union(Features::FENCED_READS)
    .union(Features::RNR_RETRY)
    .union(Features::DEREGISTER_IS_BARRIER)
    .union(Features::PRIVATE_READ_SINKS);

/// `ibv_post_send` has no room for the operands of these.
const OUT_OF_REACH: Features = Features::FLUSH.union(Features::ATOMIC_WRITE);

impl Driver {
    pub(crate) fn with_id(id: u32) -> Self {
        match id {
            driver_id::RXE => Self::Rxe,
            driver_id::SIW => Self::Siw,
            _ => Self::Adapter,
        }
    }

    pub(super) fn id(self) -> u32 {
        match self {
            Self::Rxe => driver_id::RXE,
            Self::Siw => driver_id::SIW,
            Self::Adapter => driver_id::UNKNOWN,
        }
    }

    /// The features that need no [probe](super::probe).
    pub(super) fn features(self, transport: Transport, device: &DeviceAttributes) -> Features {
        match self {
            Self::Rxe => rxe::announced_features(device) - OUT_OF_REACH,
            Self::Siw => siw::FEATURES,
            Self::Adapter => of_adapter(transport, device),
        }
    }

    /// The requests that a queue holds, if the driver has replied with `granted`. siw and older rxe
    /// reply before they round up.
    pub(super) fn depth(self, granted: u32) -> u32 {
        match self {
            Self::Rxe => (granted + 1).next_power_of_two() - 1,
            Self::Siw => granted.next_power_of_two(),
            Self::Adapter => granted,
        }
    }
}

fn of_adapter(transport: Transport, device: &DeviceAttributes) -> Features {
    let mut features = match transport {
        Transport::INFINIBAND => OF_INFINIBAND,
        Transport::IWARP => Features::FENCED_READS | Features::DEREGISTER_IS_BARRIER,
        _ => Features::empty(),
    };
    let flagged = |flag| device.device_cap_flags & flag != 0;
    for (feature, is_there) in [
        (Features::RELAXED_ORDERING, true),
        (Features::ATOMICS, device.atomic_cap != AtomicSupport::NONE),
        (Features::MULTICAST, transport == Transport::INFINIBAND && device.max_mcast_grp > 0),
        (Features::SHARED_RECV_QUEUES, device.max_srq > 0),
        (Features::SRQ_RESIZE, flagged(device_cap::SRQ_RESIZE)),
        (Features::MEMORY_WINDOWS, flagged(device_cap::MEM_WINDOW_TYPE_2B)),
        (
            Features::SEND_WITH_INVALIDATE | Features::INLINE_INVALIDATE,
            flagged(device_cap::MEM_MGT_EXTENSIONS),
        ),
        (
            Features::ON_DEMAND_PAGING,
            device.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT) != 0,
        ),
    ] {
        features.set(feature, is_there);
    }
    features
}
