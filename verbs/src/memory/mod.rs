//! Memory that is safe to post: exclusive buffers, frozen bytes and shared regions.

mod buffer;
mod dma_buf;
mod file;
mod frozen;
mod payload;
mod pool;
mod region;
mod registered;
mod remote;
mod unregistered;

pub use buffer::{Buffer, BufferFull};
pub use dma_buf::DmaBuf;
pub use file::MappedFile;
pub use frozen::Frozen;
pub use payload::{Inline, Payload, Piece, Postable, Shared, Sink, Source};
pub(crate) use payload::{Role, Span};
pub use pool::{BufferPool, PoolEmpty};
pub use region::Region;
pub use remote::RemoteRegion;
pub use unregistered::Memory;

use crate::{Error, ErrorKind};
use std::ops::{Bound, Range, RangeBounds};

/// A range that does not lie within its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the range {start}..{end} does not lie within {length} bytes")]
#[non_exhaustive]
pub struct OutOfRange {
    /// The start of the range.
    pub start: u64,
    /// Its end.
    pub end: u64,
    /// The length of the memory.
    pub length: u64,
}

impl From<OutOfRange> for Error {
    fn from(error: OutOfRange) -> Self {
        Self::new(ErrorKind::InvalidArgument, "slice", error)
    }
}

#[inline]
pub(crate) fn checked_range(
    range: impl RangeBounds<usize>,
    length: usize,
) -> Result<Range<usize>, OutOfRange> {
    let widen = |bound: Bound<&usize>| bound.map(|value| *value as u64);
    let range =
        checked_range_u64((widen(range.start_bound()), widen(range.end_bound())), length as u64)?;
    Ok(range.start as usize..range.end as usize)
}

#[inline]
fn checked_range_u64(range: impl RangeBounds<u64>, length: u64) -> Result<Range<u64>, OutOfRange> {
    let start = match range.start_bound() {
        Bound::Included(start) => Some(*start),
        Bound::Excluded(start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.checked_add(1),
        Bound::Excluded(end) => Some(*end),
        Bound::Unbounded => Some(length),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= length => Ok(start..end),
        _ => Err(OutOfRange {
            start: start.unwrap_or(u64::MAX),
            end: end.unwrap_or(u64::MAX),
            length,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_wrap() {
        assert_eq!(checked_range(2.., 8), Ok(2..8));
        assert_eq!(checked_range(8..8, 8), Ok(8..8));
        assert!(checked_range(..=8, 8).is_err());
        assert!(checked_range(9.., 8).is_err());
        assert!(checked_range_u64(..=u64::MAX, u64::MAX).is_err());
    }
}
