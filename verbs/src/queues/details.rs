//! What only some completions have, in a form that costs the others nothing.
//!
//! The compiler copies byte arrays through the stack, on every path and whether or not anything
//! reads them. Single words it keeps apart, and drops where they are not read.
#![allow(unsafe_code)]

use crate::Diagnosis;
use crate::contract::Origin;
use crate::raw::HEADER_LEN;
use std::mem::MaybeUninit;
use std::{fmt, ptr};

type Word = MaybeUninit<u64>;

#[derive(Clone, Copy)]
#[repr(C)]
struct Words(Word, Word, Word, Word, Word, Word, Word, Word, Word);

#[repr(C)]
union Failure {
    words: Words,
    parts: (Diagnosis, u32),
}

const _: () = assert!(size_of::<Failure>() == size_of::<Words>());

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    None,
    Datagram,
    Failure,
}

/// Nothing, a datagram's header and origin, or a failure's diagnosis and confirmed segments.
#[derive(Clone, Copy)]
pub(super) struct Details {
    kind: Kind,
    words: Words,
}

impl Details {
    #[inline(always)]
    pub(super) fn none() -> Self {
        let none = Word::uninit();
        Self {
            kind: Kind::None,
            words: Words(none, none, none, none, none, none, none, none, none),
        }
    }

    #[inline(always)]
    pub(super) fn of_datagram(origin: Origin, [a, b, c, d, e]: [u64; HEADER_LEN / 8]) -> Self {
        let Origin { qp_number, lid, pkey_index, service_level, path_bits, has_header } = origin;
        let wide = u64::from(qp_number) | u64::from(lid) << 32 | u64::from(pkey_index) << 48;
        let narrow =
            u64::from(service_level) | u64::from(path_bits) << 8 | u64::from(has_header) << 16;
        let (word, none) = (Word::new, Word::uninit());
        let words = Words(
            word(a),
            word(b),
            word(c),
            word(d),
            word(e),
            word(wide),
            word(narrow),
            none,
            none,
        );
        Self { kind: Kind::Datagram, words }
    }

    pub(super) fn of_failure(diagnosis: Diagnosis, confirmed: u32) -> Self {
        // SAFETY: words hold any bytes.
        let words = unsafe { Failure { parts: (diagnosis, confirmed) }.words };
        Self { kind: Kind::Failure, words }
    }

    #[inline(always)]
    pub(super) fn datagram(self) -> Option<(Origin, [u8; HEADER_LEN])> {
        let Words(a, b, c, d, e, wide, narrow, ..) = self.words;
        let words = (self.kind == Kind::Datagram).then_some([a, b, c, d, e, wide, narrow])?;
        // SAFETY: `of_datagram` wrote these.
        let [header @ .., wide, narrow] = words.map(|word| unsafe { word.assume_init() });
        let origin = Origin {
            qp_number: wide as u32,
            lid: (wide >> 32) as u16,
            pkey_index: (wide >> 48) as u16,
            service_level: narrow as u8,
            path_bits: (narrow >> 8) as u8,
            has_header: narrow >> 16 != 0,
        };
        Some((origin, zerocopy::transmute!(header)))
    }

    #[inline(always)]
    pub(super) fn failure(self) -> Option<(Diagnosis, u32)> {
        #[cold]
        #[inline(never)]
        #[expect(clippy::too_many_arguments, reason = "a struct would go through the stack")]
        fn join(
            a: Word,
            b: Word,
            c: Word,
            d: Word,
            e: Word,
            f: Word,
            g: Word,
            h: Word,
            i: Word,
        ) -> Failure {
            Failure { words: Words(a, b, c, d, e, f, g, h, i) }
        }
        let Words(a, b, c, d, e, f, g, h, i) = self.words;
        if self.kind != Kind::Failure {
            return None;
        }
        // SAFETY: `of_failure` made the words from these parts.
        Some(unsafe { join(a, b, c, d, e, f, g, h, i).parts })
    }

    /// The same details, read word by word. The compiler would merge plain reads into one copy.
    #[inline(always)]
    pub(super) fn moved(&self) -> Self {
        // SAFETY: it is a reference.
        let read = |word: &Word| unsafe { ptr::read_volatile(word) };
        let Words(a, b, c, d, e, f, g, h, i) = &self.words;
        let words =
            Words(read(a), read(b), read(c), read(d), read(e), read(f), read(g), read(h), read(i));
        Self { kind: self.kind, words }
    }
}

impl fmt::Debug for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.datagram().map(|(origin, _)| origin);
        f.debug_struct("Details")
            .field("origin", &origin)
            .field("failure", &self.failure())
            .finish()
    }
}
