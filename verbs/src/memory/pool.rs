//! Many buffers in one registration.
//!
//! The pool takes from a list of its own. Dropped buffers push themselves on a second, atomic list,
//! which the pool takes over whole when its own runs out. Nothing is ever popped from the atomic
//! list, so it has no ABA problem, and no buffer is counted until the pool itself has gone.
#![allow(unsafe_code)]

use super::buffer::Header;
use super::registered::View;
use crate::limits::{at_most, not_zero};
use crate::lock;
use crate::{Access, Buffer, Error, ErrorKind, Memory, ProtectionDomain, Rejected, Result};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::task::{self, Poll, Waker};
use std::{fmt, iter};

const VERB: &str = "buffer_pool";
const CACHE_LINE: usize = 64;
/// The longest message of any transport.
pub(super) const MAX_CAPACITY: usize = 1 << 31;
/// Stands in the atomic list once the pool has gone.
const CLOSED: *mut Header = ptr::without_provenance_mut(1);
/// Stands in the atomic list, which is empty, while a task waits for a buffer.
const AWAITED: *mut Header = ptr::without_provenance_mut(3);

/// Headers are aligned, so only the two marks are odd.
#[inline(always)]
fn is_mark(first: *mut Header) -> bool {
    first.addr() % 2 == 1
}

fn unmarked(first: *mut Header) -> *mut Header {
    if is_mark(first) { ptr::null_mut() } else { first }
}

/// Equal [`Buffer`]s that share one registration. A buffer may outlive its pool.
///
/// ```no_run
/// # fn run(pd: rdma_verbs::ProtectionDomain) -> rdma_verbs::Result<()> {
/// let mut pool = pd.buffer_pool(1, 4096)?;
/// let buffer = pool.take()?;
/// assert!(pool.take().is_err());
/// drop(buffer);
/// assert!(pool.take().is_ok());
/// # Ok(()) }
/// ```
pub struct BufferPool {
    free: *mut Header,
    store: NonNull<Store>,
}

/// What the pool and its buffers share. The last of them to go frees it.
pub(super) struct Store {
    returned: AtomicPtr<Header>,
    /// The pool, plus every buffer that has not been seen to be back since the pool went.
    owners: AtomicUsize,
    /// Reached only through pointers, so that each buffer can own its element.
    headers: Vec<Header>,
    capacity: usize,
    waiting: Mutex<Option<Waker>>,
    _memory: View,
}

// SAFETY: the pool owns the headers on its list, and shares the rest through atomics.
unsafe impl Send for BufferPool {}
// SAFETY: `&BufferPool` reads only what never changes.
unsafe impl Sync for BufferPool {}

/// Every buffer of a pool is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "all {count} buffers of the pool are in use; poll and drop completions, or make a larger pool"
)]
#[non_exhaustive]
pub struct PoolEmpty {
    /// The number of buffers in the pool.
    pub count: usize,
}

impl From<PoolEmpty> for Error {
    fn from(error: PoolEmpty) -> Self {
        Self::new(ErrorKind::Exhausted, "take_buffer", error)
    }
}

fn check_capacity(capacity: usize) -> Result<()> {
    not_zero(VERB, "capacity", capacity)?;
    at_most(VERB, ("capacity", capacity), ("the longest message", MAX_CAPACITY))
}

impl BufferPool {
    pub(crate) fn allocate(pd: &ProtectionDomain, count: usize, capacity: usize) -> Result<Self> {
        not_zero(VERB, "count", count)?;
        check_capacity(capacity)?;
        // Buffers on different threads then never share a cache line.
        let stride = capacity.next_multiple_of(CACHE_LINE);
        at_most(
            VERB,
            ("count", count),
            ("the most that the address space holds", isize::MAX as usize / stride),
        )?;
        Ok(Self::carve(pd, pd.alloc_memory(count * stride)?, capacity, stride)?)
    }

    pub(super) fn carve(
        pd: &ProtectionDomain,
        memory: Memory,
        capacity: usize,
        stride: usize,
    ) -> Result<Self, Rejected<Memory, Error>> {
        let mut headers = Vec::new();
        let prepared = check_capacity(capacity)
            .and_then(|()| {
                at_most(VERB, ("capacity", capacity), ("the length of the memory", memory.len()))
            })
            .and_then(|()| {
                let reserved =
                    rdma_verbs_providers::heap::make_room(&mut headers, memory.len() / stride);
                reserved.map_err(|cause| Error::os(VERB, cause))
            });
        if let Err(error) = prepared {
            return Err(Rejected { error, memory });
        }
        let count = memory.len() / stride;
        let memory = memory.register(pd, Access::LOCAL_WRITE)?;
        let (start, key) = (memory.start(), memory.span().key);
        let returned = AtomicPtr::default();
        let store = Store {
            returned,
            owners: AtomicUsize::new(count + 1),
            headers,
            capacity,
            waiting: Mutex::default(),
            _memory: memory,
        };
        let store = NonNull::from(Box::leak(Box::new(store)));
        // SAFETY: nothing else has seen the store yet.
        let headers = unsafe { &mut (*store.as_ptr()).headers };
        headers.extend((0..count).map(|index| Header {
            start: start.wrapping_add(index * stride),
            length: 0,
            capacity: capacity as u32,
            key,
            domain: pd.id(),
            store: store.as_ptr(),
            next: ptr::null_mut(),
        }));
        let first = headers.as_mut_ptr();
        for index in 1..count {
            // SAFETY: both headers exist.
            unsafe { (*first.add(index - 1)).next = first.add(index) };
        }
        Ok(Self { free: first, store })
    }

    /// Takes an empty buffer.
    #[inline(always)]
    pub fn take(&mut self) -> Result<Buffer, PoolEmpty> {
        // Only the pool sets a mark, so none can come between the load and the swap.
        if self.free.is_null() && self.store().returned.load(Ordering::Relaxed) != AWAITED {
            // Acquire: pairs with the release in `give_back`, after the last owner's writes.
            self.free = self.store().returned.swap(ptr::null_mut(), Ordering::Acquire);
        }
        let header = NonNull::new(self.free).ok_or_else(|| PoolEmpty { count: self.count() })?;
        // SAFETY: the pool owns every header on its list, and gives this one up.
        let mut buffer = unsafe {
            self.free = header.as_ref().next;
            Buffer::from_header(header)
        };
        buffer.clear();
        Ok(buffer)
    }

    /// Takes an empty buffer, or has the task woken when one comes back. Only the latest task is woken.
    pub fn poll_take(&mut self, cx: &mut task::Context<'_>) -> Poll<Buffer> {
        loop {
            if let Ok(buffer) = self.take() {
                return Poll::Ready(buffer);
            }
            let store = self.store();
            let _replaced = store.waiting().replace(cx.waker().clone());
            // Whoever replaces the mark wakes the task afterwards, and so finds this waker.
            let (empty, order) = (ptr::null_mut(), Ordering::AcqRel);
            let marked = store.returned.compare_exchange(empty, AWAITED, order, Ordering::Acquire);
            if marked.is_ok() || marked == Err(AWAITED) {
                return Poll::Pending;
            }
        }
    }

    /// The number of buffers, in use or not.
    pub fn count(&self) -> usize {
        self.store().headers.len()
    }

    /// The capacity of each buffer.
    pub fn buffer_capacity(&self) -> usize {
        self.store().capacity
    }

    #[inline(always)]
    fn store(&self) -> &Store {
        // SAFETY: the pool is one of the store's owners.
        unsafe { self.store.as_ref() }
    }
}

impl Drop for BufferPool {
    fn drop(&mut self) {
        let returned = self.store().returned.swap(CLOSED, Ordering::Acquire);
        let walk = |first| {
            iter::successors(NonNull::new(first), |header: &NonNull<Header>| {
                // SAFETY: the pool owns every header on both lists.
                NonNull::new(unsafe { header.as_ref().next })
            })
        };
        let back = walk(self.free).count() + walk(unmarked(returned)).count();
        // SAFETY: the pool gives up its own share, and those of the buffers that it holds.
        unsafe { Store::release(self.store.as_ptr(), back + 1) }
    }
}

impl Store {
    /// # Safety
    ///
    /// The caller owns the header, and does not use it again.
    #[inline(always)]
    pub(super) unsafe fn give_back(header: NonNull<Header>) {
        let header = header.as_ptr();
        // SAFETY: the buffer is an owner of the store until the exchange succeeds, and nothing
        // here touches either after that.
        unsafe {
            let store = (*header).store;
            let returned = &raw const (*store).returned;
            let mut first = (*returned).load(Ordering::Relaxed);
            while !is_mark(first) {
                (*header).next = first;
                match (*returned).compare_exchange_weak(
                    first,
                    header,
                    Ordering::Release,
                    Ordering::Relaxed,
                ) {
                    Ok(_) => return,
                    Err(current) => first = current,
                }
            }
            Self::give_back_at_mark(header);
        }
    }

    /// # Safety
    ///
    /// As for [`give_back`](Self::give_back).
    #[cold]
    #[inline(never)]
    unsafe fn give_back_at_mark(header: *mut Header) {
        // SAFETY: the buffer is an owner of the store, and takes a second share for the time after
        // it is back on the list.
        unsafe {
            let store = (*header).store;
            (*store).owners.fetch_add(1, Ordering::Relaxed);
            let push = |first| {
                (*header).next = unmarked(first);
                (first != CLOSED).then_some(header)
            };
            let is_back =
                (*store).returned.fetch_update(Ordering::AcqRel, Ordering::Acquire, push).is_ok();
            let waiting = (*store).waiting().take();
            Self::release(store.cast_mut(), if is_back { 1 } else { 2 });
            waiting.into_iter().for_each(Waker::wake);
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Option<Waker>> {
        lock(&self.waiting)
    }

    /// # Safety
    ///
    /// The caller holds `shares` of the store's owners, and does not use it again.
    #[cold]
    unsafe fn release(store: *mut Self, shares: usize) {
        // SAFETY: the store lives until the count is zero, and then nobody else has it.
        unsafe {
            if (*store).owners.fetch_sub(shares, Ordering::AcqRel) == shares {
                drop(Box::from_raw(store));
            }
        }
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("count", &self.count())
            .field("buffer_capacity", &self.buffer_capacity())
            .finish()
    }
}
