//! Laying a message from one scatter list over another.

use crate::contract::Sge;

/// A run of bytes that is contiguous in both lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    /// Where it starts in the message.
    pub(crate) offset: u32,
    pub(crate) local: u64,
    /// Its address, its length and the key of the far list's piece.
    pub(crate) far: Sge,
}

/// The stretches of a message, in order, until either list ends. Empty pieces yield none.
#[inline(always)]
pub(crate) fn stretches(
    local: impl IntoIterator<Item = Sge>,
    far: impl IntoIterator<Item = Sge>,
) -> impl Iterator<Item = Stretch> {
    let (mut locals, mut fars) = (local.into_iter(), far.into_iter());
    let (mut local, mut far, mut offset) = (Sge::default(), Sge::default(), 0u32);
    std::iter::from_fn(move || {
        while local.length == 0 {
            local = locals.next()?;
        }
        while far.length == 0 {
            far = fars.next()?;
        }
        let length = local.length.min(far.length);
        let stretch = Stretch { offset, local: local.address, far: Sge { length, ..far } };
        for piece in [&mut local, &mut far] {
            piece.address = piece.address.wrapping_add(length.into());
            piece.length -= length;
        }
        offset = offset.wrapping_add(length);
        Some(stretch)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_cut_at_the_edges_of_both_lists() {
        let piece = |address, length| Sge { address, length, ..Sge::default() };
        let cut = stretches(
            [piece(100, 3), piece(0, 0), piece(200, 4)],
            [piece(0, 0), piece(500, 5), piece(600, 9)],
        );
        let cut: Vec<_> = cut.map(|s| (s.offset, s.local, s.far.address, s.far.length)).collect();
        assert_eq!(cut, [(0, 100, 500, 3), (3, 200, 503, 2), (5, 202, 600, 2)]);
    }
}
