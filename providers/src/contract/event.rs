use super::open_enum::open_enum;
use rdma_verbs_sys::uverbs::event_type;
use std::fmt;

open_enum! {
    /// What a device reports outside its completion queues. It displays as words.
    #[doc(alias = "ibv_event_type", alias = "ibv_event_type_str")]
    EventKind(u32) {
        /// A completion queue overran, and lost a completion.
        CQ_ERR = event_type::CQ_ERR,
        /// A queue pair failed, with no request to report it on.
        QP_FATAL = event_type::QP_FATAL,
        /// A queue pair failed because the peer sent an invalid request.
        QP_REQ_ERR = event_type::QP_REQ_ERR,
        /// A queue pair failed because the peer broke its access rights.
        QP_ACCESS_ERR = event_type::QP_ACCESS_ERR,
        /// A queue pair that is only ready to receive got its first packet.
        COMM_EST = event_type::COMM_EST,
        /// A send queue has drained.
        SQ_DRAINED = event_type::SQ_DRAINED,
        /// A queue pair moved to its alternate path.
        PATH_MIG = event_type::PATH_MIG,
        /// A queue pair failed to move to its alternate path.
        PATH_MIG_ERR = event_type::PATH_MIG_ERR,
        /// The device has failed or gone.
        DEVICE_FATAL = event_type::DEVICE_FATAL,
        /// A port came up.
        PORT_ACTIVE = event_type::PORT_ACTIVE,
        /// A port went down.
        PORT_ERR = event_type::PORT_ERR,
        /// A port's LID changed.
        LID_CHANGE = event_type::LID_CHANGE,
        /// A port's partition keys changed.
        PKEY_CHANGE = event_type::PKEY_CHANGE,
        /// A port's subnet manager changed.
        SM_CHANGE = event_type::SM_CHANGE,
        /// A shared receive queue failed.
        SRQ_ERR = event_type::SRQ_ERR,
        /// A shared receive queue holds fewer receives than its limit.
        SRQ_LIMIT_REACHED = event_type::SRQ_LIMIT_REACHED,
        /// A failed queue pair takes no more from its shared receive queue.
        QP_LAST_WQE_REACHED = event_type::QP_LAST_WQE_REACHED,
        /// The subnet manager asks clients to register again.
        CLIENT_REREGISTER = event_type::CLIENT_REREGISTER,
        /// A port's GID table changed.
        GID_CHANGE = event_type::GID_CHANGE,
    }
}

impl EventKind {
    /// Whether its element is a queue pair.
    #[doc(hidden)]
    pub fn is_about_queue_pair(self) -> bool {
        (Self::QP_FATAL..=Self::PATH_MIG_ERR).contains(&self) || self == Self::QP_LAST_WQE_REACHED
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::CQ_ERR => "a completion queue overran; make it larger, or poll it sooner",
            Self::QP_FATAL => "the queue pair failed",
            Self::QP_REQ_ERR => "the queue pair failed on an invalid request from its peer",
            Self::QP_ACCESS_ERR => {
                "the queue pair failed on an access that its peer had no right to"
            }
            Self::COMM_EST => "the first packet arrived",
            Self::SQ_DRAINED => "the send queue has drained",
            Self::PATH_MIG => "the path migrated",
            Self::PATH_MIG_ERR => "the path failed to migrate",
            Self::DEVICE_FATAL => "the device has failed or gone",
            Self::PORT_ACTIVE => "the port is up",
            Self::PORT_ERR => "the port is down",
            Self::LID_CHANGE => "the LID changed",
            Self::PKEY_CHANGE => "the partition keys changed",
            Self::SM_CHANGE => "the subnet manager changed",
            Self::SRQ_ERR => "the shared receive queue failed",
            Self::SRQ_LIMIT_REACHED => "the shared receive queue is below its limit",
            Self::QP_LAST_WQE_REACHED => "the queue pair takes no more shared receives",
            Self::CLIENT_REREGISTER => "the subnet manager asks clients to register again",
            Self::GID_CHANGE => "the GID table changed",
            Self(code) => return write!(f, "unknown event {code}"),
        })
    }
}

/// An event as the device reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceEvent {
    /// What happened.
    pub kind: EventKind,
    /// The token of the object that `kind` is about, or the number of the port.
    pub element: u64,
}
