//! The one sparse memory file from which a process takes all that its peers may map.
//!
//! A peer receives the file once, and maps any part without asking again, so memory costs no
//! descriptor. Offsets are never reused, so a stale mapping never shows other data. The file has
//! no name, and goes when the last process that knows it does.
#![allow(unsafe_code)]

use super::{lock, random};
use crate::contract::Mapping;
use crate::os::page_size;
use crate::process::Process;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::{io, mem, ptr};

/// The file grows by at least this much.
const STRETCH: u64 = 4 << 20;

pub(super) struct Arena {
    pub(super) file: OwnedFd,
    /// Names this process to its peers, whatever pid namespace they are in.
    pub(super) process: u64,
    room: Mutex<Room>,
}

#[derive(Default)]
struct Room {
    end: u64,
    /// What is left of the last stretch.
    spare: Range<u64>,
}

struct Registry {
    arena: Weak<Arena>,
    /// The length and the file offset of each part, by its address.
    parts: BTreeMap<usize, (usize, u64)>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { arena: Weak::new(), parts: BTreeMap::new() });

/// Zeroed memory in the arena.
pub(super) struct Part {
    pub(super) mapping: Mapping,
    pub(super) offset: u64,
    pub(super) arena: Arc<Arena>,
}

pub(super) fn allocate(length: usize) -> io::Result<Part> {
    static HANDLERS: Once = Once::new();

    HANDLERS.call_once(|| {
        // SAFETY: the handlers are sound at any fork, and take no lock but the registry's.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });

    let mut registry = lock(&REGISTRY);
    let arena = registry.arena.upgrade().map_or_else(Arena::create, Ok)?;
    registry.arena = Arc::downgrade(&arena);
    let offset = arena.take(length)?;
    let raw = MmapOptions::new().offset(offset).len(length).map_raw(&arena.file)?;
    let address = raw.as_ptr().expose_provenance();
    registry.parts.insert(address, (length, offset));
    let lease = Lease { arena: arena.clone(), address, length, offset, owner: Process::current() };
    Ok(Part { mapping: Mapping::leased(raw, lease), offset, arena })
}

/// The file offset of a range of addresses, if all of it lies in one part.
pub(super) fn locate(address: usize, length: usize) -> Option<u64> {
    let registry = lock(&REGISTRY);
    let (start, (part_length, offset)) = registry.parts.range(..=address).next_back()?;
    let skipped = address - start;
    (skipped.checked_add(length)? <= *part_length).then_some(offset + skipped as u64)
}

/// Maps a range of a peer's arena. The file cannot shrink, so the range stays valid.
pub(super) fn map_window(
    file: &OwnedFd,
    offset: u64,
    length: usize,
    populate: bool,
) -> io::Result<MmapRaw> {
    let size = rustix::fs::fstat(file)?.st_size as u64;
    if offset.checked_add(length as u64).is_none_or(|end| end > size) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut options = MmapOptions::new();
    if populate {
        options.populate();
    }
    options.offset(offset).len(length).map_raw(file.as_raw_fd())
}

/// Gives a part's pages back to the system.
pub(super) fn discard(file: impl AsFd, offset: u64, length: usize) {
    let length = length.next_multiple_of(page_size()) as u64;
    // If it fails, the pages stay until the file goes.
    let _ = rustix::fs::fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        offset,
        length,
    );
}

impl Arena {
    fn create() -> io::Result<Arc<Self>> {
        let file = rustix::fs::memfd_create(
            "rdma-verbs",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Arc::new(Self { file, process: random(), room: Mutex::default() }))
    }

    /// Small parts come from the top of a stretch down, as the kernel's addresses do. So neighbours
    /// merge into one mapping, and `vm.max_map_count` does not limit their number.
    fn take(&self, length: usize) -> io::Result<u64> {
        let Room { end, spare } = &mut *lock(&self.room);
        let length = length.checked_next_multiple_of(page_size()).ok_or(Errno::NOMEM)? as u64;
        if length > STRETCH / 4 {
            return Ok(self.grow(end, length)?.start);
        } else if length > spare.end - spare.start {
            *spare = self.grow(end, STRETCH)?;
        }
        spare.end -= length;
        Ok(spare.end)
    }

    fn grow(&self, end: &mut u64, length: u64) -> io::Result<Range<u64>> {
        // A file's pages are not charged until they are touched. A private mapping is, so the
        // system refuses it if it could never supply that much.
        drop(Mapping::anonymous(length as usize)?);
        let grown = *end + length;
        // Past the limit the kernel would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| grown > limit) {
            return Err(io::Error::other(
                "shared memory counts as a file, and has reached the limit of `ulimit -f`",
            ));
        }
        rustix::fs::ftruncate(&self.file, grown)?;
        Ok(mem::replace(end, grown)..grown)
    }
}

struct Lease {
    arena: Arc<Arena>,
    address: usize,
    length: usize,
    offset: u64,
    owner: Process,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.owner.is_current() {
            lock(&REGISTRY).parts.remove(&self.address);
            discard(&self.arena.file, self.offset, self.length);
        }
    }
}

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    let _ = HELD_OVER_FORK.try_with(|held| held.replace(Some(lock(&REGISTRY))));
}

extern "C" fn in_parent() {
    let _ = HELD_OVER_FORK.try_with(RefCell::take);
}

/// Makes the child's view of every part private, so that nothing it writes reaches the parent.
extern "C" fn in_child() {
    let Ok(Some(mut registry)) = HELD_OVER_FORK.try_with(RefCell::take) else { return };
    let Some(arena) = mem::take(&mut registry.arena).upgrade() else { return };
    for (address, (length, offset)) in mem::take(&mut registry.parts) {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
        );
        // SAFETY: the range is a live part, and is replaced by a mapping of the same bytes.
        let _ = unsafe {
            rustix::mm::mmap(
                ptr::with_exposed_provenance_mut(address),
                length,
                access,
                flags,
                &arena.file,
                offset,
            )
        };
    }
}
