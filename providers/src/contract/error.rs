use rustix::process::{Resource, getrlimit};
use std::{fmt, io};

/// The result of a control verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed verb: which one, why, and where known what to do about it.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    verb: &'static str,
    message: String,
    remedy: Option<String>,
    errno: i32,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The device does not exist, or has gone.
    NoDevice,
    /// The process may not do this.
    PermissionDenied,
    /// An argument is malformed, missing or out of place.
    InvalidArgument,
    /// A size or count is above what the device or the queue allows.
    LimitExceeded,
    /// The object's state does not allow the verb.
    InvalidState,
    /// The device or its provider lacks the feature.
    Unsupported,
    /// Memory, locked memory, descriptors, buffers or queue room ran out.
    Exhausted,
    /// There is no path to the peer.
    Unreachable,
    /// Nobody listens at the address, or the listener said no.
    Refused,
    /// The connection has ended.
    Disconnected,
    /// Something else has the port.
    AddressInUse,
    /// The wait ended with nothing to report.
    TimedOut,
    /// The object belongs to the process that this one was forked from.
    Forked,
    /// A work request completed with an error.
    WorkFailed,
    /// Any other failure. See [`Error::errno`].
    Other,
}

impl ErrorKind {
    fn of(errno: i32) -> Self {
        match errno {
            libc::ENODEV | libc::ENXIO => Self::NoDevice,
            libc::EACCES | libc::EPERM => Self::PermissionDenied,
            libc::EINVAL | libc::EFAULT => Self::InvalidArgument,
            libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS => Self::Unsupported,
            libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOBUFS => Self::Exhausted,
            libc::EHOSTUNREACH | libc::ENETUNREACH => Self::Unreachable,
            libc::ECONNREFUSED => Self::Refused,
            libc::EADDRINUSE => Self::AddressInUse,
            libc::ETIMEDOUT => Self::TimedOut,
            _ => Self::Other,
        }
    }

    fn errno(self) -> i32 {
        match self {
            Self::NoDevice => libc::ENODEV,
            Self::PermissionDenied | Self::Forked => libc::EACCES,
            Self::InvalidArgument | Self::LimitExceeded | Self::InvalidState => libc::EINVAL,
            Self::Unsupported => libc::EOPNOTSUPP,
            Self::Exhausted => libc::ENOMEM,
            Self::Unreachable => libc::EHOSTUNREACH,
            Self::Refused => libc::ECONNREFUSED,
            Self::Disconnected => libc::ECONNRESET,
            Self::AddressInUse => libc::EADDRINUSE,
            Self::TimedOut => libc::ETIMEDOUT,
            Self::WorkFailed | Self::Other => libc::EIO,
        }
    }
}

impl Error {
    /// A failure that the library found by itself.
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, verb: &'static str, message: impl fmt::Display) -> Self {
        let (message, errno) = (message.to_string(), kind.errno());
        Self(Box::new(Details { kind, verb, message, remedy: None, errno }))
    }

    /// A failed system call, or one of these that has travelled as an `io::Error`.
    #[doc(hidden)]
    #[cold]
    pub fn os(verb: &'static str, cause: impl Into<io::Error>) -> Self {
        let cause = match cause.into().downcast::<Self>() {
            Ok(Self(details)) => return Self(Box::new(Details { verb, ..*details })),
            Err(cause) => cause,
        };
        let errno = cause.raw_os_error().unwrap_or(libc::EIO);
        let mut error = Self::new(ErrorKind::of(errno), verb, cause);
        error.0.errno = errno;
        error.with_limits()
    }

    /// Names the limit of the process's that may be behind its errno.
    pub(crate) fn with_limits(mut self) -> Self {
        match self.0.errno {
            libc::EMFILE => self.0.message += "; raise the limit with `ulimit -n`",
            libc::ENOMEM => {
                if let Some(bytes) = getrlimit(Resource::As).current {
                    self.0.message += &format!("; `ulimit -v` allows only {} KiB", bytes >> 10);
                }
            }
            _ => {}
        }
        self
    }

    /// Turns a failure that is an answer into `None`. Running out of something answers nothing.
    #[doc(hidden)]
    pub fn unless_exhausted<T>(result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Exhausted => Err(error),
            result => Ok(result.ok()),
        }
    }

    /// The refusal of a verb on an object that was inherited through `fork`.
    #[doc(hidden)]
    pub fn forked(verb: &'static str) -> Self {
        let message = "this object belongs to the parent process; open the device again after fork";
        Self::new(ErrorKind::Forked, verb, message)
    }

    /// The refusal to open a device whose name or node is another one's by now.
    pub(crate) fn gone(name: &str) -> Self {
        let message = format_args!("{name:?} has gone since it was listed; list the devices again");
        Self::new(ErrorKind::NoDevice, "open_device", message)
    }

    /// Puts an explanation before the cause, and keeps the errno.
    #[doc(hidden)]
    #[must_use]
    pub fn explain(mut self, kind: ErrorKind, explanation: impl fmt::Display) -> Self {
        self.0.kind = kind;
        self.0.message = format!("{explanation} [{}]", self.0.message);
        self
    }

    /// Like [`explain`](Self::explain), but keeps the kind too.
    #[doc(hidden)]
    #[must_use]
    pub fn context(self, explanation: impl fmt::Display) -> Self {
        let kind = self.kind();
        self.explain(kind, explanation)
    }

    /// Adds the shell command that mends the failure.
    #[must_use]
    pub(crate) fn with_remedy(mut self, command: impl fmt::Display) -> Self {
        self.0.remedy = Some(command.to_string());
        self
    }

    /// Takes over the kind, the reason and the remedy of the fault behind it, and keeps the errno.
    #[doc(hidden)]
    #[must_use]
    pub fn caused_by(mut self, cause: &Self) -> Self {
        self.0.remedy.clone_from(&cause.0.remedy);
        self.explain(cause.kind(), cause.reason())
    }

    /// What went wrong, without the [verb](Self::verb) and the [remedy](Self::remedy).
    pub fn reason(&self) -> &str {
        &self.0.message
    }

    /// The shell command that mends a fault of the machine's set-up. Most need root.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The verb that failed, such as `modify_qp`.
    pub fn verb(&self) -> &'static str {
        self.0.verb
    }

    /// The kernel's errno or, where the library refused first, the one that libibverbs gives.
    pub fn errno(&self) -> i32 {
        self.0.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.verb, self.0.message)?;
        self.remedy().map_or(Ok(()), |command| write!(f, "; run `{command}`"))
    }
}

// `main` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
