use super::open_enum::open_enum;
use std::fmt;

open_enum! {
    /// What a device reports outside its completion queues. It displays as words.
    #[doc(alias = "ibv_event_type", alias = "ibv_event_type_str")]
    EventKind(u32) {
        /// A completion queue overran, and lost a completion.
        CQ_ERR = 0,
        /// A queue pair failed, with no request to report it on.
        QP_FATAL = 1,
        /// A queue pair failed because the peer sent an invalid request.
        QP_REQ_ERR = 2,
        /// A queue pair failed because the peer broke its access rights.
        QP_ACCESS_ERR = 3,
        /// A queue pair that is only ready to receive got its first packet.
        COMM_EST = 4,
        /// A send queue has drained.
        SQ_DRAINED = 5,
        /// A queue pair moved to its alternate path.
        PATH_MIG = 6,
        /// A queue pair failed to move to its alternate path.
        PATH_MIG_ERR = 7,
        /// The device has failed or gone.
        DEVICE_FATAL = 8,
        /// A port came up.
        PORT_ACTIVE = 9,
        /// A port went down.
        PORT_ERR = 10,
        /// A port's LID changed.
        LID_CHANGE = 11,
        /// A port's partition keys changed.
        PKEY_CHANGE = 12,
        /// A port's subnet manager changed.
        SM_CHANGE = 13,
        /// A shared receive queue failed.
        SRQ_ERR = 14,
        /// A shared receive queue holds fewer receives than its limit.
        SRQ_LIMIT_REACHED = 15,
        /// A failed queue pair takes no more from its shared receive queue.
        QP_LAST_WQE_REACHED = 16,
        /// The subnet manager asks clients to register again.
        CLIENT_REREGISTER = 17,
        /// A port's GID table changed.
        GID_CHANGE = 18,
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
