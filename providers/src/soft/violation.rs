use crate::contract::Status;

/// A rule that a request broke, and the error completions that follow at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A piece of the request is not covered by its key.
    LocalKey,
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
            Self::OperationForbidden | Self::ReceiveTooShort => Status::REMOTE_INVALID_REQUEST,
            Self::RemoteKey => Status::REMOTE_ACCESS,
            Self::ReceiveKey => Status::REMOTE_OPERATION,
        }
    }

    /// Whether the responder saw the request, and so fails too.
    pub(crate) fn fails_responder(self) -> bool {
        self != Self::LocalKey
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
