//! The objects that C holds pointers to, and the register of them that each context keeps.

use crate::boundary::failure;
use crate::verbs::{Context, ContextHandle};
use crate::wait::Unacknowledged;
use nix::errno::Errno;
use parking_lot::Mutex;
use rdma_verbs::{Result, Subject};
use std::any::Any;
use std::cell::UnsafeCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A pointer to a live object of ours, as C has it.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    /// # Safety
    ///
    /// The handle is used only while the object lives.
    pub unsafe fn to(object: &Arc<T>) -> Self {
        Self(NonNull::new(Arc::as_ptr(object).cast_mut()).expect("an Arc is never null"))
    }

    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: C does not use an object that it has destroyed.
        unsafe { self.0.as_ref() }
    }
}

/// The struct at the start of an object, which the program reads and writes too.
#[repr(transparent)]
pub struct Public<C>(UnsafeCell<C>);

// SAFETY: as in rdma-core, the program keeps its own use of a field apart from a verb that changes it.
unsafe impl<C> Send for Public<C> {}
// SAFETY: as above.
unsafe impl<C> Sync for Public<C> {}

impl<C> Public<C> {
    pub fn new(fields: C) -> Self {
        Self(UnsafeCell::new(fields))
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut C {
        self.0.get()
    }
}

/// Reads or writes one field of an object's [`Public`] struct, and touches no other.
macro_rules! field {
    ($object:expr, $($field:ident).+) => {{
        let public = $object.public.as_ptr();
        // SAFETY: see `Public`.
        unsafe { (*public).$($field).+ }
    }};
    ($object:expr, $($field:ident).+ = $value:expr) => {{
        let (public, value) = ($object.public.as_ptr(), $value);
        // SAFETY: see `Public`.
        unsafe { (*public).$($field).+ = value }
    }};
}

pub(crate) use field;

/// Keeps an object from being destroyed.
pub struct Claim {
    _count: Arc<()>,
}

/// Anything that is made from a context. It derefs to its private part.
#[repr(C)]
pub struct Object<C, T> {
    pub public: Public<C>,
    body: T,
    pub context: ContextHandle,
    pub unacknowledged: Unacknowledged,
    pub serial: u64,
    subject: Option<Subject>,
    claims: Arc<()>,
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

impl<C, T> Object<C, T> {
    pub fn claim(&self) -> Claim {
        Claim { _count: self.claims.clone() }
    }

    pub fn claims(&self) -> usize {
        Arc::strong_count(&self.claims) - 1
    }
}

impl<C, T> Handle<Object<C, T>> {
    /// Destroys it, once the events that name it have been acknowledged.
    pub fn destroy(self, verb: &'static str) -> Result<()> {
        if let users @ 1.. = self.claims() {
            return Err(failure(
                verb,
                Errno::EBUSY,
                format_args!("it is still in use (users: {users})"),
            ));
        }
        let mut table = self.context.objects.0.lock();
        self.subject.and_then(|subject| table.subjects.remove(&subject));
        let owner = table.objects.remove(&self.serial);
        drop(table);
        self.unacknowledged.wait_for_none();
        drop(owner);
        Ok(())
    }
}

/// A number that no other object has, in the order of making.
pub fn fresh_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Owns a context's objects.
#[derive(Default)]
pub struct Register(Mutex<Table>);

#[derive(Default)]
struct Table {
    objects: BTreeMap<u64, Arc<dyn Any + Send + Sync>>,
    subjects: HashMap<Subject, u64>,
}

impl Context {
    /// Makes an object. `subject` is what its events call it.
    pub fn adopt<C: 'static, T: Send + Sync + 'static>(
        &self,
        subject: Option<Subject>,
        public: C,
        body: T,
    ) -> Handle<Object<C, T>> {
        let (serial, public, context) = (fresh_serial(), Public::new(public), self.handle());
        let (unacknowledged, claims) = Default::default();
        let object =
            Arc::new(Object { public, body, context, unacknowledged, serial, subject, claims });
        // SAFETY: the register keeps it until C destroys it.
        let handle = unsafe { Handle::to(&object) };
        let mut table = self.objects.0.lock();
        table.subjects.extend(subject.map(|subject| (subject, serial)));
        table.objects.insert(serial, object);
        handle
    }
}

impl Register {
    /// The object that an event is about, which then stays until the event is acknowledged.
    pub fn report<C: 'static, T: Send + Sync + 'static>(
        &self,
        subject: Subject,
    ) -> Option<Handle<Object<C, T>>> {
        let table = self.0.lock();
        let object = table.objects.get(table.subjects.get(&subject)?)?.clone();
        let object = object.downcast::<Object<C, T>>().ok()?;
        object.unacknowledged.add();
        // SAFETY: `destroy` now waits.
        Some(unsafe { Handle::to(&object) })
    }

    /// The first answer that an object of one kind gives.
    pub fn find_map<O: Any, R>(&self, ask: impl FnMut(&O) -> Option<R>) -> Option<R> {
        self.0.lock().objects.values().filter_map(|object| object.downcast_ref()).find_map(ask)
    }

    /// Destroys what the program has left, newest first, as the kernel does for a closed context.
    pub fn clear(&self) {
        let table = std::mem::take(&mut *self.0.lock());
        table.objects.into_values().rev().for_each(drop);
    }
}
