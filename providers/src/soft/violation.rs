use crate::contract::{EventKind, Status};

/// A rule that a request broke, and the error completions that follow at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A piece of the request is not covered by its key.
    LocalKey,
    /// A datagram is longer than the port's MTU.
    DatagramTooLong,
    /// A window cannot be bound as asked.
    Binding,
    /// A local key cannot be invalidated.
    Invalidation,
    /// The responder's queue pair does not allow the operation.
    OperationForbidden,
    /// The remote key, its range or its rights do not allow the access.
    RemoteKey,
    /// The message is longer than the receive that it met.
    ReceiveTooShort,
    /// A piece of that receive is not covered by its key.
    ReceiveKey,
}

impl Violation {
    pub(crate) fn at_requester(self) -> Status {
        match self {
            Self::LocalKey => Status::LOCAL_PROTECTION,
            Self::DatagramTooLong => Status::LOCAL_LENGTH,
            Self::Binding => Status::WINDOW_BIND,
            Self::Invalidation => Status::LOCAL_OPERATION,
            Self::OperationForbidden | Self::ReceiveTooShort => Status::REMOTE_INVALID_REQUEST,
            Self::RemoteKey => Status::REMOTE_ACCESS,
            Self::ReceiveKey => Status::REMOTE_OPERATION,
        }
    }

    /// Whether the responder saw the request. On a reliable connection it then fails too.
    pub(crate) fn reaches_responder(self) -> bool {
        self.event().is_some() || self.at_receive().is_some()
    }

    /// How a responder reports it, having no receive to report it on.
    pub(crate) fn event(self) -> Option<EventKind> {
        match self {
            Self::OperationForbidden => Some(EventKind::QP_REQ_ERR),
            Self::RemoteKey => Some(EventKind::QP_ACCESS_ERR),
            _ => None,
        }
    }

    /// The status of the receive that the request used up, if it did.
    pub(crate) fn at_receive(self) -> Option<Status> {
        match self {
            Self::ReceiveTooShort => Some(Status::LOCAL_LENGTH),
            Self::ReceiveKey => Some(Status::LOCAL_PROTECTION),
            _ => None,
        }
    }
}
