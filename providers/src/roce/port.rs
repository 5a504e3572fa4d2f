//! One address of this process: its socket, its engine and its thread. Contexts share it.
#![allow(unsafe_code)]

use super::driver::Driver;
use super::protocol::wire::UDP_PORT;
use super::protocol::{Mad, Route};
use super::socket::Socket;
use crate::contract::{Error, ErrorKind, Features, Result};
use crate::machine;
use crate::process::{PerProcess, Process};
use crate::soft::{Limits, Quota, lock, spawn_unsignalled};
use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// Keys are drawn at random, so most of their table stays free.
pub(super) const LIMITS: Limits = Limits {
    features: Limits::HIGHEST.features.difference(Features::MULTICAST),
    max_mr: 1 << 17,
    max_mw: 1 << 16,
    max_cq: 1 << 14,
    ..Limits::HIGHEST
};

/// An entry stays until its port has let go of the address.
static PORTS: PerProcess<Mutex<HashMap<IpAddr, Weak<Port>>>> = PerProcess::new();

/// What listens on a port's queue pair 1. It must not hold its port, whose thread calls it.
pub trait Manager: Any + Send + Sync {
    /// Runs with each datagram, which anyone may have sent, and at the times asked for. It gives the
    /// next such time. No lock is held, but traffic that nobody polls for waits meanwhile.
    fn serve(&self, mad: Option<(IpAddr, Mad)>, send: &dyn Fn(&Route, &Mad)) -> Option<Instant>;
}

/// An open address.
pub struct Port {
    address: IpAddr,
    pub(super) process: Process,
    pub(super) driver: Arc<Driver>,
    pub(super) quota: Quota,
    pub(super) last_domain: AtomicU32,
    thread: Option<JoinHandle<()>>,
    /// Last, as fields are dropped in order, and the driver closes the socket.
    _entry: Entry,
}

struct Entry(IpAddr, Process);

impl Port {
    /// This process's port at an address of the interface with that index.
    pub(super) fn open(verb: &'static str, address: IpAddr, interface: u32) -> Result<Arc<Self>> {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler is sound on any thread, at any time.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(settle_all) });
        loop {
            let mut ports = lock(PORTS.get());
            match ports.get(&address).map(Weak::upgrade) {
                Some(Some(port)) => return Ok(port),
                Some(None) => drop(ports),
                None => {
                    let port = Self::start(address, interface);
                    let port = Arc::new(port.map_err(|cause| explain(verb, address, cause))?);
                    ports.insert(address, Arc::downgrade(&port));
                    return Ok(port);
                }
            }
            thread::yield_now();
        }
    }

    fn start(address: IpAddr, interface: u32) -> io::Result<Self> {
        let driver = Arc::new(Driver::new(address, Socket::bind(address, interface)?)?);
        let (runner, process) = (driver.clone(), Process::current());
        Ok(Self {
            address,
            process,
            thread: Some(spawn_unsignalled("rdma-verbs-roce", move || runner.run())?),
            driver,
            quota: Quota::new(LIMITS, None),
            last_domain: AtomicU32::new(0),
            _entry: Entry(address, process),
        })
    }

    /// The address that it is bound to.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// What has queue pair 1, from the first call until the port closes. Not for a forked child.
    pub fn manager(&self, make: impl FnOnce() -> Arc<dyn Manager>) -> Arc<dyn Manager> {
        let mut state = self.driver.lock();
        state.engine.listen_for_mads();
        state.manager.get_or_insert_with(make).clone()
    }

    /// Sends a datagram to a peer's queue pair 1, at once. Not for a forked child.
    pub fn send_mad(&self, route: &Route, mad: &Mad) {
        self.driver.act(|state| state.engine.send_mad(route, mad));
    }

    /// Has the manager [serve](Manager::serve) no later than `time`. Not for a forked child.
    pub fn serve_by(&self, time: Instant) {
        let time = self.driver.time_of(time);
        self.driver.act(|state| state.manager_due = state.manager_due.min(time));
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            // The thread is the parent's. Its share keeps the driver, whatever its state, untouched.
            return std::mem::forget(thread);
        }
        self.driver.close();
        if let Some(thread) = thread {
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.1.is_current() {
            lock(PORTS.get()).remove(&self.0);
        }
    }
}

/// A program may exit as soon as it has a message, whose acknowledgement still waits for a reply.
extern "C" fn settle_all() {
    let ports: Vec<_> = lock(PORTS.get()).values().filter_map(Weak::upgrade).collect();
    ports.iter().for_each(|port| port.driver.settle());
}

fn explain(verb: &'static str, address: IpAddr, cause: io::Error) -> Error {
    let error = Error::os(verb, cause);
    match error.errno() {
        libc::EADDRINUSE if machine::has_wildcard_roce_socket(address) => error.context(format_args!(
            "UDP port {UDP_PORT} is taken on every address, as it is while the kernel's rdma_rxe \
             module is loaded; use an rxe device, or unload the module, or run in another network \
             namespace"
        )),
        libc::EADDRINUSE => error.context(format_args!(
            "another process has UDP port {UDP_PORT} of {address}, and an address serves one \
             process; give this one another address of this machine in {}",
            super::VARIABLE
        )),
        libc::EADDRNOTAVAIL => error
            .explain(ErrorKind::NoDevice, format_args!("{address} is not usable on this machine now")),
        _ => error,
    }
}
