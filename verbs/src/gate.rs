//! Words that say what a queue may do now, and that read as zero in a forked child.
//!
//! A child shares its parent's rings, so it must not post or poll. The kernel wipes these words
//! on fork, so the state check that the data path makes anyway also turns the child away.
#![allow(unsafe_code)]

use crate::lock;
use crate::{Error, Result};
use memmap2::{MmapMut, MmapRaw};
use nix::sys::mman::{MmapAdvise, madvise};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

/// What every gate holds in a forked child, and never otherwise.
pub(crate) const FORKED: u32 = 0;

const WORDS_PER_MAPPING: usize = 1024;

#[derive(Clone, Copy)]
struct Word(NonNull<AtomicU32>);

// SAFETY: it points to an atomic.
unsafe impl Send for Word {}
// SAFETY: it points to an atomic.
unsafe impl Sync for Word {}

/// A context's supply of gates.
#[derive(Clone, Default)]
pub(crate) struct Gates(Arc<Mutex<Supply>>);

#[derive(Default)]
struct Supply {
    free: Vec<Word>,
    mappings: Vec<MmapRaw>,
}

impl Gates {
    pub(crate) fn take(&self, value: u32) -> Result<Gate> {
        let mut supply = lock(&self.0);
        let word = loop {
            match supply.free.pop() {
                Some(word) => break word,
                None => supply.grow().map_err(|cause| Error::os("mmap", cause))?,
            }
        };
        let gate = Gate { word, _lease: Arc::new(Lease { word, gates: self.clone() }) };
        gate.set(value);
        Ok(gate)
    }
}

impl Supply {
    fn grow(&mut self) -> std::io::Result<()> {
        let mut mapping = MmapMut::map_anon(WORDS_PER_MAPPING * size_of::<AtomicU32>())?;
        let start = NonNull::from(&mut mapping[..]).cast::<AtomicU32>();
        // SAFETY: the advice covers this mapping only, and zero is a valid value of its words.
        unsafe { madvise(start.cast(), mapping.len(), MmapAdvise::MADV_WIPEONFORK) }?;
        // SAFETY: each word lies within the mapping.
        self.free.extend((0..WORDS_PER_MAPPING).map(|index| Word(unsafe { start.add(index) })));
        self.mappings.push(mapping.into());
        Ok(())
    }
}

/// One word, shared by its clones.
#[derive(Clone)]
pub(crate) struct Gate {
    word: Word,
    _lease: Arc<Lease>,
}

impl Gate {
    #[inline(always)]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the lease keeps the supply, and so the mapping.
        unsafe { self.word.0.as_ref() }
    }

    /// A gate guards no data of its own: a lock or the device orders what follows from it.
    #[inline(always)]
    pub(crate) fn get(&self) -> u32 {
        self.word().load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, value: u32) {
        self.word().store(value, Ordering::Relaxed);
    }

    /// Refuses a verb in a forked child, before it takes a lock that another thread held at the fork.
    pub(crate) fn check_process(&self, verb: &'static str) -> Result<()> {
        if self.get() == FORKED { Err(Error::forked(verb)) } else { Ok(()) }
    }
}

struct Lease {
    word: Word,
    gates: Gates,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: `gates` keeps the mapping.
        if unsafe { self.word.0.as_ref() }.load(Ordering::Relaxed) != FORKED {
            lock(&self.gates.0).free.push(self.word);
        }
    }
}
