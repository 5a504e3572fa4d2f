//! Turning posted memory into a scatter list.

use crate::PostError;
use crate::domain::DomainId;
use crate::memory::{Postable, Role};
use crate::raw::{Sge, refuse_if};

/// The number of pieces and bytes in `memory`, if it may play `role` in this protection domain.
#[inline(always)]
pub(super) fn measure<M: Postable>(
    memory: &M,
    role: Role,
    domain: DomainId,
) -> Result<(usize, u64), PostError> {
    refuse_if(role == Role::Sink && memory.has_frozen_piece(), PostError::ReadOnlySink)?;
    let (mut pieces, mut length) = (0, 0u64);
    for span in memory.spans(role) {
        // Keys of another device could name other memory here, so this check is for soundness too.
        refuse_if(!M::INLINE && span.domain != domain, PostError::ForeignMemory)?;
        pieces += 1;
        length = length.saturating_add(span.length as u64);
    }
    Ok((pieces, length))
}

/// All of `memory`, whose length has been checked to fit a message.
#[inline(always)]
pub(super) fn whole(memory: &impl Postable, role: Role) -> impl Iterator<Item = Sge> {
    memory.spans(role).map(|span| Sge {
        address: span.address,
        length: span.length as u32,
        key: span.key,
    })
}

/// The first `length` bytes of a sink.
#[inline(always)]
pub(super) fn leading(memory: &impl Postable, mut length: u32) -> impl Iterator<Item = Sge> {
    memory.spans(Role::Sink).map(move |span| {
        let taken = span.length.min(length as usize) as u32;
        length -= taken;
        Sge { address: span.address, length: taken, key: span.key }
    })
}
