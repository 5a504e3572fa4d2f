//! Protection domains, and their registrations, windows and address handles.
#![allow(unsafe_code)]

use super::context::Home;
use super::protocol::Route;
use super::queue_pair::{QueuePair, SharedRecvQueue};
use crate::contract::{
    self, Access, AddressVector, Error, ErrorKind, Features, LocalKey, NewQueuePair,
    NewSharedRecvQueue, QpRequest, RemoteKey, Result, SrqRequest, WindowType, downcast,
};
use crate::soft::{Admission, Object, Ticket, window_is_bound};
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(super) struct ProtectionDomain {
    home: Arc<Home>,
    id: u32,
    _ticket: Ticket,
}

impl ProtectionDomain {
    pub(super) fn new(home: &Arc<Home>) -> Result<Self> {
        let port = home.enter("alloc_pd")?;
        let _ticket = port.quota.take("alloc_pd", Object::Domain)?;
        Ok(Self {
            home: home.clone(),
            id: port.last_domain.fetch_add(1, Ordering::Relaxed),
            _ticket,
        })
    }
}

impl contract::ProtectionDomain for ProtectionDomain {
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        let port = self.home.enter("reg_mr")?;
        let memory = Admission::new(&port.quota, start, length, access)?;
        // SAFETY: the caller's contract is passed on, and the registration ends when this object does.
        let keys = unsafe { port.driver.lock().engine.register(self.id, memory.range, access) };
        Ok(Box::new(Registration { home: self.home.clone(), memory, keys }))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        QueuePair::create(&self.home, self.id, request)
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        SharedRecvQueue::create(&self.home, self.id, request)
    }

    fn create_ah(&self, path: &AddressVector) -> Result<Box<dyn contract::AddressHandle>> {
        const VERB: &str = "create_ah";
        let (port, route) = (self.home.enter(VERB)?, route_of(VERB, &self.home, path)?);
        let _ticket = port.quota.take(VERB, Object::AddressHandle)?;
        let id = port.driver.lock().engine.create_route(route);
        Ok(Box::new(AddressHandle { home: self.home.clone(), id, _ticket }))
    }

    fn alloc_window(&self, kind: WindowType) -> Result<Box<dyn contract::Window>> {
        let port = self.home.enter("alloc_mw")?;
        let _ticket = port.quota.take("alloc_mw", Object::Window)?;
        let first_key = port.driver.lock().engine.keys().add_window(kind, self.id);
        Ok(Box::new(Window { home: self.home.clone(), first_key, _ticket }))
    }
}

/// Refuses a path that the port's socket cannot take.
pub(super) fn route_of(verb: &'static str, home: &Home, path: &AddressVector) -> Result<Route> {
    let global = path.route.filter(|route| route.source_gid_index == 0);
    let invalid = |message| Error::new(ErrorKind::InvalidArgument, verb, message);
    let route = Route::from(global.ok_or_else(|| invalid("the port's only GID has index 0"))?);
    let (own, peer) = (home.port.address(), route.peer);
    if peer.is_multicast() {
        Err(Features::MULTICAST.missing(verb))
    } else if own.is_ipv4() != peer.is_ipv4() || peer.is_unspecified() {
        Err(invalid("the port cannot send to that GID"))
    } else if own.is_loopback() != peer.is_loopback() {
        let message = format_args!("{own} cannot reach {peer}, as only one is a loopback address");
        Err(Error::new(ErrorKind::Unreachable, verb, message))
    } else {
        Ok(route)
    }
}

struct Registration {
    home: Arc<Home>,
    memory: Admission,
    keys: (LocalKey, RemoteKey),
}

impl Registration {
    fn end(&mut self) -> Result<()> {
        const VERB: &str = "dereg_mr";
        let port = self.home.enter(VERB)?;
        let Some(_ticket) = self.memory.end() else { return Ok(()) };
        let mut state = port.driver.lock();
        let keys = state.engine.keys();
        keys.deregister(self.keys.0);
        if keys.has_window_on(self.keys.0) { Err(window_is_bound(VERB)) } else { Ok(()) }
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
        self.end()
    }

    unsafe fn reregister(
        &mut self,
        pd: &dyn contract::ProtectionDomain,
        access: Access,
    ) -> Result<()> {
        const VERB: &str = "rereg_mr";
        let (port, domain) = (self.home.enter(VERB)?, downcast::<ProtectionDomain>(VERB, pd)?.id);
        self.memory.check(VERB, access)?;
        let mut state = port.driver.lock();
        let keys = state.engine.keys();
        if keys.has_window_on(self.keys.0) {
            return Err(window_is_bound(VERB));
        }
        // SAFETY: the caller's contract is passed on.
        unsafe { keys.reregister(self.keys.0, domain, access) };
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

struct Window {
    home: Arc<Home>,
    first_key: RemoteKey,
    _ticket: Ticket,
}

impl contract::Window for Window {
    fn first_key(&self) -> RemoteKey {
        self.first_key
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Ok(port) = self.home.enter("dealloc_mw") {
            port.driver.lock().engine.keys().remove_window(self.first_key);
        }
    }
}

struct AddressHandle {
    home: Arc<Home>,
    id: u32,
    _ticket: Ticket,
}

impl contract::AddressHandle for AddressHandle {
    fn id(&self) -> u64 {
        self.id.into()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if let Ok(port) = self.home.enter("destroy_ah") {
            port.driver.lock().engine.destroy_route(self.id);
        }
    }
}
