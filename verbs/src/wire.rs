//! What the byte forms that cross processes have in common.

use crate::Result;
use crate::limits::invalid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first three bytes of a byte form: which it is, and which version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Label {
    pub(crate) magic: [u8; 2],
    pub(crate) version: u8,
}

impl Label {
    /// Reads a `T`, which starts with this label, from exactly these bytes.
    pub(crate) fn parse<T: FromBytes>(self, verb: &'static str, bytes: &[u8]) -> Result<T> {
        if let Ok((found, _)) = Self::read_from_prefix(bytes) {
            if found.magic != self.magic {
                let (found, wanted) = (found.magic.escape_ascii(), self.magic.escape_ascii());
                return Err(invalid(
                    verb,
                    format_args!(
                        "the bytes start with \"{found}\", not \"{wanted}\", so they are something else"
                    ),
                ));
            }
            if found.version != self.version {
                let (found, known) = (found.version, self.version);
                return Err(invalid(
                    verb,
                    format_args!(
                        "the format version is {found}, but this release reads version {known}; run the same release at both ends"
                    ),
                ));
            }
        }
        T::read_from_bytes(bytes).map_err(|_| {
            invalid(
                verb,
                format_args!("the length is {} bytes, but must be {}", bytes.len(), size_of::<T>()),
            )
        })
    }
}

/// Gives a type with `to_bytes` and `from_bytes` a serde form: those same, versioned bytes.
macro_rules! serde_as_bytes {
    ($name:ty) => {
        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(self.to_bytes())
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use serde_as_bytes;
