//! An end's memory, and the checks of what is in it.
#![allow(unsafe_code)]

use crate::fault::{demand, fault};
use crate::plan::Plan;
use crate::script::{Request, Span, WORDS, noise_length};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::raw::{HEADER_LEN, MemoryRegion, MemoryWindow};
use rdma_verbs::{Access, Features, Frozen, ProtectionDomain, Region, RemoteRegion};
use rdma_verbs_tests::{Result, pattern};
use std::sync::OnceLock;

/// Every payload is a part of this, so that nothing has to be generated or hashed on the way.
#[inline(always)]
pub fn noise() -> &'static [u8] {
    static NOISE: OnceLock<Vec<u8>> = OnceLock::new();
    NOISE.get_or_init(|| pattern(0, 640 << 10))
}

#[inline(always)]
pub fn is_payload(bytes: &[u8], payload: Span) -> bool {
    let [first, second] = payload.parts();
    bytes.len() == payload.length
        && bytes[..first.len()] == noise()[first.clone()]
        && (payload.cut == 0 || bytes[first.len()..] == noise()[second])
}

fn bytes_of(payload: Span) -> impl Iterator<Item = u8> {
    payload.parts().into_iter().flat_map(|part| &noise()[part]).copied()
}

#[inline(always)]
pub fn check_payload(bytes: &[u8], payload: Span) -> Result<()> {
    if is_payload(bytes, payload) {
        return Ok(());
    }
    demand!(bytes.len() == payload.length, "{} bytes came, not {}", bytes.len(), payload.length);
    check_equal(bytes, &bytes_of(payload).collect::<Vec<_>>())
}

fn check_equal(found: &[u8], wanted: &[u8]) -> Result<()> {
    if found == wanted {
        return Ok(());
    }
    let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != wanted[at]).collect();
    let (count, at, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
    fault!(
        "wrong bytes: {count} of {}, from {at} to {last}; the first is {:#04x}, not {:#04x}",
        found.len(),
        found[at],
        wanted[at]
    )
}

/// Its fields are dropped in the order that works.
pub struct Memory {
    pub window: Option<MemoryWindow>,
    /// At the raw level, the registration through which the peer reaches the target.
    pub grant: Option<MemoryRegion>,
    /// The source of every payload, which the peer may read.
    pub noise: Frozen,
    /// The sinks of reads and atomics, then the slots of receives, then room for route headers.
    pub local: Region,
    /// What the peer writes.
    target: Region,
    access: Access,
    /// What the target held when it was last checked, and the writes that it has to expect since.
    image: Vec<u8>,
    writes: Vec<(usize, Span)>,
    words: usize,
    scratch: Vec<u8>,
}

impl Memory {
    pub fn new(pd: &ProtectionDomain, plan: &Plan, side: usize) -> Result<Self> {
        let end = &plan.ends[side];
        let map = |length| -> Result<rdma_verbs::Memory> {
            if end.has_foreign_memory {
                return Ok(MmapMut::map_anon(length)?.into());
            }
            Ok(pd.alloc_memory(length)?)
        };
        let region = |length, access| -> Result<Region> {
            Ok(map(length)?.into_region(pd, access).map_err(|rejected| rejected.error)?)
        };
        let mut source = map(noise_length(plan))?;
        source.copy_from_slice(&noise()[..noise_length(plan)]);
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_ALL;
        access.set(Access::FLUSH_GLOBAL, plan.has(Features::FLUSH));
        access.set(Access::WINDOW_BIND, end.window.is_some());
        let slots = plan.receive_queues(side) * plan.recv_depth * plan.longest;
        let mut memory = Self {
            window: end.window.map(|window| MemoryWindow::alloc(pd, window.kind())).transpose()?,
            grant: None,
            noise: source
                .into_frozen(pd, Access::REMOTE_READ)
                .map_err(|rejected| rejected.error)?,
            local: region(plan.area + slots + HEADER_LEN, Access::empty())?,
            target: region(plan.area, if end.is_raw { Access::empty() } else { access })?,
            access,
            image: vec![0; plan.area],
            writes: Vec::new(),
            words: plan.strands * WORDS * 8,
            scratch: vec![0; plan.area.max(plan.longest)],
        };
        memory.grant = end.is_raw.then(|| memory.register(pd)).transpose()?;
        Ok(memory)
    }

    fn register(&self, pd: &ProtectionDomain) -> Result<MemoryRegion> {
        let (start, length) = (self.target.as_ptr(), self.target.len());
        // SAFETY: a region lends no references, and this one outlives the grant.
        Ok(unsafe { MemoryRegion::register(pd, start, length, self.access) }?)
    }

    /// Gives the target a new registration, and ends the old one. The peer is idle.
    pub fn register_anew(&mut self, pd: &ProtectionDomain) -> Result<()> {
        match self.grant {
            Some(_) => {
                self.grant.replace(self.register(pd)?).map_or(Ok(()), MemoryRegion::deregister)?
            }
            None => self.target = self.target.register_with(pd, self.access)?,
        }
        Ok(())
    }

    /// Takes the target's rights away, and gives them back. The peer is idle.
    pub fn reregister(&mut self, pd: &ProtectionDomain) -> Result<()> {
        for access in [Access::LOCAL_WRITE, self.access] {
            match &mut self.grant {
                // SAFETY: as for its registration, and no request of this end names the target.
                Some(grant) => unsafe { grant.reregister(pd, access) }?,
                None => self.target.reregister(pd, access)?,
            }
        }
        Ok(())
    }

    pub fn remote_target(&self) -> Result<RemoteRegion> {
        Ok(self.grant.as_ref().map_or_else(|| self.target.remote(), |grant| Ok(grant.remote()))?)
    }

    /// The first `length` bytes that landed in `sink`.
    #[inline(always)]
    pub fn landed(&mut self, sink: Span, length: usize) -> Result<&[u8]> {
        demand!(length <= sink.length, "{length} bytes came for a sink of {}", sink.length);
        let [first, second] = sink.parts();
        let (head, tail) = self.scratch[..length].split_at_mut(first.len().min(length));
        self.local.read(first.start, head)?;
        if !tail.is_empty() {
            self.local.read(second.start, tail)?;
        }
        Ok(&self.scratch[..length])
    }

    /// What the target holds where `write` goes.
    pub fn written(&mut self, write: &Request) -> Result<&[u8]> {
        let bytes = &mut self.scratch[..write.payload.length];
        self.target.read(write.remote, bytes)?;
        Ok(bytes)
    }

    pub fn expect(&mut self, write: &Request) {
        self.writes.push((write.remote, write.payload));
    }

    /// Checks that every write has landed, that the atomics left `words`, and that all else is as it was.
    pub fn check_complete(&mut self, words: &[u64]) -> Result<()> {
        for (offset, payload) in self.writes.drain(..) {
            let [first, second] = payload.parts();
            let (head, tail) = self.image[offset..][..payload.length].split_at_mut(first.len());
            head.copy_from_slice(&noise()[first]);
            tail.copy_from_slice(&noise()[second]);
        }
        for (place, word) in self.image.chunks_mut(8).zip(words) {
            place.copy_from_slice(&word.to_ne_bytes());
        }
        let found = &mut self.scratch[..self.image.len()];
        self.target.read(0, found)?;
        check_equal(found, &self.image)
    }

    /// Checks that each byte is as it was, or as a write would make it.
    pub fn check_partial(&mut self) -> Result<()> {
        let found = &mut self.scratch[..self.image.len()];
        self.target.read(0, found)?;
        for (offset, payload) in self.writes.drain(..) {
            let range = offset..offset + payload.length;
            let (found, image) = (&found[range.clone()], &mut self.image[range]);
            if is_payload(found, payload) {
                image.copy_from_slice(found);
            } else if found != image {
                let bytes = image.iter_mut().zip(found).zip(bytes_of(payload));
                bytes
                    .filter(|((_, found), new)| *found == new)
                    .for_each(|((old, _), new)| *old = new);
            }
        }
        self.image[..self.words].copy_from_slice(&found[..self.words]);
        check_equal(found, &self.image)
    }
}
