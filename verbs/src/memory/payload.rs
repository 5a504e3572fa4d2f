//! What a request can carry, and how it comes back.

use crate::domain::DomainId;
use crate::raw::{LocalKey, MemoryRegion};
use crate::{Access, Buffer, DmaBuf, Frozen, MappedFile, Opcode, Region};
use std::any::TypeId;
use std::iter;

/// Memory that a send or a write can take its bytes from.
///
/// That is a [`Buffer`], [`Frozen`] memory, a [`Region`], a [`MappedFile`], a [`DmaBuf`], a `Vec` of
/// [`Piece`]s, [`Inline`] bytes, or `()` for an empty message.
#[diagnostic::on_unimplemented(
    note = "post a `Buffer`, `Frozen` or `Region` by value, a `Vec<Piece>`, or `Inline(bytes)`"
)]
pub trait Source: Postable {}

/// Memory that a receive, a read or an atomic can fill.
///
/// That is a [`Buffer`], a [`Region`], a [`DmaBuf`], a `Vec` of [`Piece`]s of those kinds, or `()`
/// for a receive that needs no memory. A receive refuses a dma-buf.
#[diagnostic::on_unimplemented(
    note = "only a `Buffer`, a `Region`, a `DmaBuf` or a `Vec<Piece>` of them can be filled, and it is posted by value"
)]
pub trait Sink: Postable<Returned = Self> {}

/// Memory that many requests can use at once: [`Frozen`] memory, a [`Region`], a [`MappedFile`] or
/// a [`DmaBuf`].
pub trait Shared: Source<Returned = Self> {}

/// Any [`Source`] or [`Sink`].
pub trait Postable: Spans {
    /// What a refusal hands back: the memory itself, or `()` for [`Inline`] bytes, which never left.
    type Returned: Send + Sync + 'static;

    #[doc(hidden)]
    fn hand_back(self) -> Self::Returned;
}

macro_rules! handed_back_whole {
    ($($memory:ty),*) => {$(
        impl Postable for $memory {
            type Returned = Self;

            #[inline(always)]
            fn hand_back(self) -> Self {
                self
            }
        }
    )*};
}

handed_back_whole!(Buffer, Frozen, Region, MappedFile, DmaBuf, Vec<Piece>, ());

// An error that borrowed the bytes could not pass through `?` into a boxed error.
impl Postable for Inline<'_> {
    type Returned = ();

    #[inline(always)]
    fn hand_back(self) {}
}

/// Bytes that are copied during the post, so they need no registration and stay the caller's.
///
/// The queue pair's [`inline_bytes`](crate::QueueLimits::inline_bytes) limits their length.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// One entry of a scatter list.
///
/// A list is a `Vec<Piece>`. Its completion hands the `Vec` back, so using it again allocates nothing.
#[derive(Debug)]
#[non_exhaustive]
pub enum Piece {
    /// A buffer.
    Buffer(Buffer),
    /// Frozen memory, as a source only.
    Frozen(Frozen),
    /// A region.
    Region(Region),
    /// A file, as a source only.
    MappedFile(MappedFile),
    /// Memory of another device.
    DmaBuf(DmaBuf),
}

/// The memory that a completion hands back.
#[derive(Debug, Default)]
#[non_exhaustive]
#[repr(usize)] // a plain tag is cheaper to write and test than one folded into the `Vec`
pub enum Payload {
    /// The request was empty or inline.
    #[default]
    None,
    /// A buffer.
    Buffer(Buffer),
    /// Frozen memory.
    Frozen(Frozen),
    /// A region.
    Region(Region),
    /// A file.
    MappedFile(MappedFile),
    /// A scatter list.
    List(Vec<Piece>),
    /// Memory of another device.
    DmaBuf(DmaBuf),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Source,
    Sink,
}

impl Role {
    #[inline(always)]
    pub(crate) fn in_request(opcode: Opcode) -> Self {
        match opcode {
            Opcode::READ | Opcode::FETCH_ADD | Opcode::COMPARE_SWAP => Self::Sink,
            _ => Self::Source,
        }
    }
}

/// One stretch of memory, as a post sees it.
#[derive(Clone, Copy)]
pub struct Span {
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) key: LocalKey,
    pub(crate) domain: DomainId,
    pub(crate) peers_may_write: bool,
}

impl Span {
    /// All of a registration.
    pub(super) fn of(region: &MemoryRegion) -> Self {
        Self {
            address: region.address(),
            length: region.length(),
            key: region.local_key(),
            domain: region.pd().id(),
            peers_may_write: region.access().contains(Access::REMOTE_WRITE),
        }
    }
}

/// Seals [`Postable`]: it cannot be named outside this crate.
///
/// Unless `INLINE`, the payload owns the spans, and they do not move when it does.
pub trait Spans {
    const INLINE: bool = false;

    fn spans(&self, role: Role) -> impl Iterator<Item = Span>;

    /// Whether it holds a dma-buf. A list finds out by looking.
    #[inline(always)]
    fn has_dma_buf(&self) -> bool {
        false
    }

    /// Whether a sink turns out to hold frozen memory.
    #[inline(always)]
    fn has_frozen_piece(&self) -> bool {
        false
    }

    fn into_payload(self) -> Payload;
}

macro_rules! single_piece {
    ($($kind:ident: |$memory:ident, $role:pat_param| $span:expr;)*) => {
        $(
            impl Spans for $kind {
                #[inline(always)]
                fn spans(&self, $role: Role) -> impl Iterator<Item = Span> {
                    let $memory = self;
                    iter::once($span)
                }

                #[inline(always)]
                fn has_dma_buf(&self) -> bool {
                    TypeId::of::<Self>() == TypeId::of::<DmaBuf>()
                }

                #[inline(always)]
                fn into_payload(self) -> Payload {
                    Payload::$kind(self)
                }
            }

            impl From<$kind> for Piece {
                #[inline]
                fn from(memory: $kind) -> Self {
                    Self::$kind(memory)
                }
            }

            impl Source for $kind {}
        )*

        impl Piece {
            #[inline]
            fn span(&self, role: Role) -> Span {
                match (self, role) {
                    $((Self::$kind($memory), $role) => $span,)*
                }
            }
        }
    };
}

single_piece! {
    Buffer: |buffer, role| buffer.span(role);
    Frozen: |frozen, _| frozen.0.span();
    Region: |region, _| region.0.span();
    MappedFile: |file, _| file.0.span();
    DmaBuf: |memory, _| memory.span();
}

impl Piece {
    pub(crate) fn has_room(&self) -> bool {
        self.span(Role::Sink).length > 0
    }
}

impl Sink for Buffer {}
impl Sink for Region {}
impl Sink for DmaBuf {}
impl Shared for Frozen {}
impl Shared for Region {}
impl Shared for MappedFile {}
impl Shared for DmaBuf {}

impl Spans for Vec<Piece> {
    #[inline]
    fn spans(&self, role: Role) -> impl Iterator<Item = Span> {
        self.iter().map(move |piece| piece.span(role)).filter(|span| span.length > 0)
    }

    #[inline]
    fn has_dma_buf(&self) -> bool {
        self.iter().any(|piece| matches!(piece, Piece::DmaBuf(_)))
    }

    #[inline]
    fn has_frozen_piece(&self) -> bool {
        self.iter().any(|piece| matches!(piece, Piece::Frozen(_) | Piece::MappedFile(_)))
    }

    #[inline(always)]
    fn into_payload(self) -> Payload {
        Payload::List(self)
    }
}

impl Source for Vec<Piece> {}
impl Sink for Vec<Piece> {}

impl Spans for () {
    #[inline(always)]
    fn spans(&self, _: Role) -> impl Iterator<Item = Span> {
        iter::empty()
    }

    #[inline(always)]
    fn into_payload(self) -> Payload {
        Payload::None
    }
}

impl Source for () {}
impl Sink for () {}

impl Spans for Inline<'_> {
    const INLINE: bool = true;

    #[inline(always)]
    fn spans(&self, _: Role) -> impl Iterator<Item = Span> {
        let address = self.0.as_ptr().expose_provenance() as u64;
        iter::once(Span {
            address,
            length: self.0.len(),
            key: LocalKey(0),
            domain: DomainId::default(),
            peers_may_write: false,
        })
    }

    #[inline(always)]
    fn into_payload(self) -> Payload {
        Payload::None
    }
}

impl Source for Inline<'_> {}

impl Payload {
    /// Gives a sink's buffers the lengths that `length` bytes, laid in order, leave them with.
    #[inline(always)]
    pub(crate) fn set_filled(&mut self, length: usize) {
        if let Self::Buffer(buffer) = self {
            buffer.set_filled(length);
        } else if let Self::List(pieces) = self {
            set_list_filled(pieces, length);
        }
    }
}

#[cold]
#[inline(never)]
fn set_list_filled(pieces: &mut [Piece], mut length: usize) {
    for piece in pieces {
        length -= match piece {
            Piece::Buffer(buffer) => buffer.set_filled(length),
            shared => shared.span(Role::Sink).length.min(length),
        };
    }
}
