//! The services of safe queue pairs, as types. Each takes only the requests that it can carry.

use crate::QpType;

/// Reliable connected: every operation, in order, or an error.
#[derive(Clone, Copy, Debug)]
pub enum Rc {}

/// Unreliable connected: sends and writes, which may be lost without a word.
#[derive(Clone, Copy, Debug)]
pub enum Uc {}

/// Unreliable datagram: sends of one packet to any peer, which may be lost without a word.
#[derive(Clone, Copy, Debug)]
pub enum Ud {}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Service: sealed::Sealed + Copy + std::fmt::Debug + Send + Sync + 'static {
    /// The same, as a value.
    const TYPE: QpType;
}

impl Service for Rc {
    const TYPE: QpType = QpType::RC;
}

impl Service for Uc {
    const TYPE: QpType = QpType::UC;
}

impl Service for Ud {
    const TYPE: QpType = QpType::UD;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Rc {}
    impl Sealed for super::Uc {}
    impl Sealed for super::Ud {}
}
