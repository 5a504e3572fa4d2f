//! Registrations and memory windows.

use super::Library;
use super::domain::ProtectionDomain;
use super::object::{Object, function};
use crate::contract::{self, Access, Binding, LocalKey, Native, RemoteKey, Result, WindowType};
use crate::process::Process;
use crate::soft::lock;
use rdma_verbs_sys::libibverbs as abi;
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::ptr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

type AllocWindow = unsafe extern "C" fn(*mut abi::Pd, c_uint) -> *mut abi::Mw;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Registration(u32),
    /// Without the low 8 bits, which each binding changes.
    Window(u32),
}

impl Key {
    fn of_window(key: RemoteKey) -> Self {
        Self::Window(key.0 >> 8)
    }
}

/// The addresses of a domain's objects that a binding can name. libibverbs takes no keys for that.
#[derive(Default)]
pub(super) struct Bindable(Mutex<BTreeMap<Key, usize>>);

impl Bindable {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Key, usize>> {
        lock(&self.0)
    }

    /// The operands of a binding, if its keys are known.
    pub(super) fn operands(&self, binding: Binding) -> Option<abi::Bind> {
        let objects = self.lock();
        let mw = ptr::with_exposed_provenance_mut::<abi::Mw>(
            *objects.get(&Key::of_window(binding.window))?,
        );
        let mr =
            ptr::with_exposed_provenance_mut(*objects.get(&Key::Registration(binding.region.0))?);
        // SAFETY: a listed window lives. Keeping this field current is left to libibverbs' caller.
        unsafe { (*mw).rkey = binding.window.0 };
        let Binding { address: addr, length, access, new_key, .. } = binding;
        let bind_info = abi::BindInfo { mr, addr, length, mw_access_flags: access.bits() };
        Some(abi::Bind { mw, rkey: new_key.0, bind_info })
    }
}

/// An object's place in [`Bindable`].
struct Listing {
    key: Key,
    bindable: Arc<Bindable>,
    owner: Process,
}

impl Listing {
    fn new<T>(pd: &ProtectionDomain, key: Key, object: &Object<T>) -> Self {
        pd.bindable.lock().insert(key, object.pointer.expose_provenance());
        Self { key, bindable: Arc::clone(&pd.bindable), owner: object.session.owner }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // In a child, a thread that no longer exists may hold the lock.
        if self.owner.is_current() {
            self.bindable.lock().remove(&self.key);
        }
    }
}

pub(super) struct Registration {
    // First, so that it is unlisted before its key is free.
    listing: Option<Listing>,
    object: Object<abi::Mr>,
    keys: (LocalKey, RemoteKey),
}

impl Registration {
    /// # Safety
    ///
    /// `create` calls one of the functions that register memory with `pd`.
    pub(super) unsafe fn new(
        pd: &ProtectionDomain,
        verb: &'static str,
        access: Access,
        create: impl FnOnce(&Library) -> *mut abi::Mr,
    ) -> Result<Self> {
        let session = &pd.object.session;
        // SAFETY: the caller vouches for `create`, so the result is a registration.
        let (object, abi::Mr { lkey, rkey, .. }) = unsafe {
            let object = Object::new(session, verb, create, session.library.ibv_dereg_mr)?;
            let fields = object.pointer.read();
            (object, fields)
        };
        let listing = (access.contains(Access::WINDOW_BIND))
            .then(|| Listing::new(pd, Key::Registration(lkey), &object));
        Ok(Self { listing, object, keys: (LocalKey(lkey), RemoteKey(rkey)) })
    }
}

impl contract::Registration for Registration {
    fn local_key(&self) -> LocalKey {
        self.keys.0
    }

    fn remote_key(&self) -> RemoteKey {
        self.keys.1
    }

    fn deregister(mut self: Box<Self>) -> Result<()> {
        self.listing = None;
        self.object.destroy("dereg_mr")
    }

    fn native(&self) -> Native {
        NonNull::new(self.object.pointer.cast())
    }
}

pub(super) struct Window {
    _listing: Listing,
    _object: Object<abi::Mw>,
    first_key: RemoteKey,
}

impl Window {
    pub(super) fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        const VERB: &str = "alloc_mw";
        let session = &pd.object.session;
        // SAFETY: those are the types of the slots, which are a pair.
        let (object, first_key) = unsafe {
            let create: AllocWindow = function(VERB, session.table().alloc_mw)?;
            let destroy = function(VERB, session.table().dealloc_mw)?;
            let object =
                Object::new(session, VERB, |_| create(pd.object.pointer, kind as c_uint), destroy)?;
            let key = RemoteKey((*object.pointer).rkey);
            (object, key)
        };
        let _listing = Listing::new(pd, Key::of_window(first_key), &object);
        Ok(Self { _listing, _object: object, first_key })
    }
}

impl contract::Window for Window {
    fn first_key(&self) -> RemoteKey {
        self.first_key
    }
}
