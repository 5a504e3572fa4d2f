//! What the kinds of memory share: a mapping, its registrations, and ranges of them.
//!
//! Registered memory is always a mapping of its own, and never a heap block. If a deregistration
//! fails the mapping is leaked, so that neither its pages nor its addresses are used again.
#![allow(unsafe_code)]

use super::{Memory, OutOfRange, RemoteRegion, Span, checked_range};
use crate::contract::{Mapping, copy_shared};
use crate::domain::OpenQueuePairs;
use crate::limits::invalid;
use crate::lock;
use crate::raw::{MemoryRegion, Sge};
use crate::{Access, Error, ErrorKind, Features, ProtectionDomain, Result};

use std::mem::ManuallyDrop;
use std::ops::{Deref, RangeBounds};
use std::sync::{Arc, Mutex, MutexGuard};

struct Backing {
    mapping: Mapping,
    writable: bool,
    /// Domains whose peers had rights, on devices where ending a registration does not shut them out.
    exposed: Mutex<Vec<OpenQueuePairs>>,
}

impl Backing {
    fn exposed(&self) -> MutexGuard<'_, Vec<OpenQueuePairs>> {
        lock(&self.exposed)
    }

    fn note_rights(&self, region: &MemoryRegion) {
        let pd = region.pd();
        if region.access().intersects(Access::REMOTE_ALL)
            && !pd.context().has(Features::DEREGISTER_IS_BARRIER)
        {
            let mut exposed = self.exposed();
            if !exposed.iter().any(|known| known.is(pd.open_queue_pairs())) {
                exposed.push(pd.open_queue_pairs().clone());
            }
        }
    }
}

struct Registration {
    /// `None` only while this is dropped.
    region: Option<MemoryRegion>,
    /// The whole mapping, as the data path needs it.
    whole: Span,
    backing: Arc<Backing>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.region.take().is_some_and(|region| region.deregister().is_err()) {
            std::mem::forget(self.backing.clone());
        }
    }
}

/// An `Arc` whose drop is a call by value. An `Arc`'s own drop takes its address, which keeps every
/// handle on the stack, where moving it stalls on the words that were just stored.
#[derive(Clone)]
struct Share(ManuallyDrop<Arc<Registration>>);

impl Share {
    fn new(registration: Arc<Registration>) -> Self {
        Self(ManuallyDrop::new(registration))
    }

    fn into_inner(self) -> Arc<Registration> {
        // SAFETY: `self` is not dropped, so this is the only owner.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for Share {
    type Target = Registration;

    #[inline(always)]
    fn deref(&self) -> &Registration {
        &self.0
    }
}

impl Drop for Share {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(_: Arc<Registration>) {}
        // SAFETY: this is the last use.
        release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// A range of a registration. It keeps the whole mapping registered.
#[derive(Clone)]
pub(super) struct View {
    registration: Share,
    start: *mut u8,
    length: usize,
}

// SAFETY: the pointer is into a mapping that the view keeps alive. The kinds of memory that wrap a
// view each argue their own accesses.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// Registers a whole mapping, or hands it back.
    pub(super) fn register(
        pd: &ProtectionDomain,
        mapping: Mapping,
        writable: bool,
        access: Access,
    ) -> Result<Self, (Error, Mapping)> {
        let (start, length) = (mapping.as_mut_ptr(), mapping.len());
        match register_mapping(pd, &mapping, access) {
            Ok(region) => {
                let backing = Arc::new(Backing { mapping, writable, exposed: Mutex::default() });
                Ok(Self { registration: Registration::share(region, backing), start, length })
            }
            Err(error) => Err((error, mapping)),
        }
    }

    /// The same range, in a new registration of the whole mapping.
    pub(super) fn register_with(&self, pd: &ProtectionDomain, access: Access) -> Result<Self> {
        let backing = self.registration.backing.clone();
        let region = register_mapping(pd, &backing.mapping, access)?;
        Ok(Self {
            registration: Registration::share(region, backing),
            start: self.start,
            length: self.length,
        })
    }

    pub(super) fn reregister(&mut self, pd: &ProtectionDomain, access: Access) -> Result<()> {
        let Some(Registration { region: Some(region), whole, backing }) =
            Arc::get_mut(&mut self.registration.0)
        else {
            let message = "the registration is still in use; drop its other handles, and poll the requests that hold it";
            return Err(Error::new(ErrorKind::InvalidState, "rereg_mr", message));
        };
        // SAFETY: as in `register_mapping`, and no request holds it, as this is its only handle.
        unsafe { region.reregister(pd, access) }?;
        backing.note_rights(region);
        *whole = Span::of(region);
        Ok(())
    }

    /// Ends the last registration. The view comes back unless it was the device that refused.
    pub(super) fn into_memory(self) -> Result<Memory, (Error, Option<Self>)> {
        let refusal = |kind, message| Error::new(kind, "into_memory", message);
        let in_use = "the memory is still in use; drop its other handles and registrations, and poll the requests that hold it";
        if !self.registration.backing.writable {
            return Err((
                refusal(ErrorKind::InvalidArgument, "the mapping is read-only"),
                Some(self),
            ));
        }
        let Self { registration, start, length } = self;
        // Only a handle can make another, so both counts stay at 1 once ours is the last.
        let registration = match Arc::try_unwrap(registration.into_inner()) {
            Ok(last) if Arc::strong_count(&last.backing) == 1 => last,
            other => {
                let registration = Share::new(other.map_or_else(|shared| shared, Arc::new));
                return Err((
                    refusal(ErrorKind::InvalidState, in_use),
                    Some(Self { registration, start, length }),
                ));
            }
        };
        let backing = registration.backing.clone();
        // This domain's count stays locked, so that no peer gets in before the key is gone.
        let own = registration.region().pd().open_queue_pairs().clone();
        let mut others = backing.exposed().clone();
        let is_exposed_here = others.extract_if(.., |other| other.is(&own)).count() > 0;
        let is_open_elsewhere = others.iter().any(|other| *other.lock() > 0);
        let open_here = is_exposed_here.then(|| own.lock());
        if is_open_elsewhere || open_here.as_deref().is_some_and(|count| *count > 0) {
            let still_open = "this device shuts a peer out only when its queue pair closes; close those of the memory's protection domain first";
            let view = Self { registration: Share::new(Arc::new(registration)), start, length };
            return Err((refusal(ErrorKind::InvalidState, still_open), Some(view)));
        }
        drop(registration);
        drop(open_here);
        match Arc::into_inner(backing) {
            Some(backing) => Ok(Memory(backing.mapping)),
            _ => Err((
                refusal(
                    ErrorKind::Other,
                    "the device did not end the registration, so the memory is lost",
                ),
                None,
            )),
        }
    }

    #[inline]
    pub(super) fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, OutOfRange> {
        let range = checked_range(range, self.length)?;
        Ok(Self {
            registration: self.registration.clone(),
            start: self.start.wrapping_add(range.start),
            length: range.len(),
        })
    }

    /// The same registration at another range, given from the start of the whole mapping.
    #[inline(always)]
    pub(super) fn select(&mut self, range: impl RangeBounds<usize>) -> Result<(), OutOfRange> {
        let mapping = &self.registration.backing.mapping;
        let range = checked_range(range, mapping.len())?;
        (self.start, self.length) = (mapping.as_mut_ptr().wrapping_add(range.start), range.len());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub(super) fn length(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Span {
        Span {
            address: self.start.expose_provenance() as u64,
            length: self.length,
            ..self.registration.whole
        }
    }

    #[inline]
    pub(super) fn locate(&self, offset: usize, length: usize) -> Result<*mut u8, OutOfRange> {
        checked_range(offset..offset.saturating_add(length), self.length)?;
        Ok(self.start.wrapping_add(offset))
    }

    #[inline]
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), OutOfRange> {
        let from = self.locate(offset, into.len())?;
        // SAFETY: the range is mapped, and the copy allows for bytes that change meanwhile.
        unsafe { copy_shared(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    pub(super) fn sge(&self) -> Result<Sge, OutOfRange> {
        let offset = self.offset();
        self.region().sge(offset..offset + self.length)
    }

    pub(super) fn remote(&self) -> Result<RemoteRegion> {
        remote_part(self.region(), self.offset(), self.length)
    }

    /// Where the view starts in its mapping.
    pub(super) fn offset(&self) -> usize {
        self.start.addr() - self.registration.backing.mapping.as_ptr().addr()
    }

    pub(super) fn region(&self) -> &MemoryRegion {
        self.registration.region()
    }
}

impl Registration {
    fn region(&self) -> &MemoryRegion {
        self.region.as_ref().expect("only Drop takes the region")
    }

    fn share(region: MemoryRegion, backing: Arc<Backing>) -> Share {
        backing.note_rights(&region);
        Share::new(Arc::new(Self { whole: Span::of(&region), region: Some(region), backing }))
    }
}

/// What a peer needs in order to reach a range of a registration.
pub(super) fn remote_part(
    region: &MemoryRegion,
    offset: usize,
    length: usize,
) -> Result<RemoteRegion> {
    if !region.access().intersects(Access::REMOTE_ALL) {
        return Err(invalid(
            "remote",
            "the memory grants peers nothing; register it with REMOTE_READ, REMOTE_WRITE or REMOTE_ATOMIC",
        ));
    }
    Ok(region.remote().slice(offset as u64..(offset + length) as u64)?)
}

fn register_mapping(
    pd: &ProtectionDomain,
    mapping: &Mapping,
    access: Access,
) -> Result<MemoryRegion> {
    // SAFETY: the registration ends before the mapping does, and each request holds a view. Only a
    // region lets peers write, and it hands out no references.
    unsafe { MemoryRegion::register(pd, mapping.as_mut_ptr(), mapping.len(), access) }
}

/// The methods that frozen memory, regions and mapped files share.
macro_rules! shared_methods {
    () => {
        /// A handle to a range of this one. It costs one atomic increment.
        #[inline]
        pub fn slice(
            &self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> Result<Self, crate::OutOfRange> {
            self.0.slice(range).map(Self)
        }

        /// Points this handle at any range of the whole mapping. Unlike `slice`, it costs nothing,
        /// so a handle that a completion gives back can serve the next request.
        #[inline(always)]
        pub fn select(
            &mut self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> Result<(), crate::OutOfRange> {
            self.0.select(range)
        }

        /// Where this handle's range starts in the whole mapping.
        pub fn offset(&self) -> usize {
            self.0.offset()
        }

        /// What a peer needs in order to reach this range.
        ///
        /// The key in it opens the whole mapping, not only the range.
        pub fn remote(&self) -> Result<crate::RemoteRegion> {
            self.0.remote()
        }

        /// This range, if it is under 4 GiB, as a piece of a [raw](crate::raw) request.
        pub fn sge(&self) -> Result<crate::raw::Sge, crate::OutOfRange> {
            self.0.sge()
        }

        /// Its `ibv_mr`, for a vendor's own calls, if libibverbs drives the device. It stays this
        /// library's to change and to destroy.
        pub fn native_handle(&self) -> crate::NativeHandle {
            self.0.region().native_handle()
        }

        /// Registers the whole mapping again, for another device or with other rights, and gives
        /// the same range of it.
        pub fn register_with(&self, pd: &crate::ProtectionDomain, access: Access) -> Result<Self> {
            self.0.register_with(pd, Self::rights(access)?).map(Self)
        }

        /// Gives this registration other rights, or moves it to another protection domain of its
        /// context, without pinning the memory again. It must be the registration's only handle.
        pub fn reregister(&mut self, pd: &crate::ProtectionDomain, access: Access) -> Result<()> {
            self.0.reregister(pd, Self::rights(access)?)
        }

        /// Shuts peers out, and turns the whole mapping back into exclusive memory.
        ///
        /// # Errors
        ///
        /// While another handle or a request holds the memory, this handle comes back in the error.
        /// So it does while a peer that had rights is connected, on a device where
        /// [deregistration is no barrier](crate::Features::DEREGISTER_IS_BARRIER).
        /// It is `None` only if the device refuses to end the registration.
        pub fn into_memory(
            self,
        ) -> Result<crate::Memory, crate::Rejected<Option<Self>, crate::Error>> {
            self.0
                .into_memory()
                .map_err(|(error, view)| crate::Rejected { error, memory: view.map(Self) })
        }
    };
}

pub(super) use shared_methods;
