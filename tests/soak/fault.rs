//! Tells a fault of the device from what a disturbance may cause.

use std::fmt;

/// What nothing excuses, such as a wrong byte. Any other error may follow from a disturbance.
#[derive(Debug)]
pub struct Fault(pub String);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fault {}

/// Returns a [`Fault`].
macro_rules! fault {
    ($($message:tt)*) => {
        return Err($crate::fault::Fault(format!($($message)*)).into())
    };
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! demand {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            $crate::fault::fault!($($message)*);
        }
    };
}

pub(crate) use {demand, fault};
