//! libibverbs, through a build of `peer.c`. Loading it keeps libibverbs out of cargo's builds.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::ptr;

use anyhow::Result;
use libloading::Library;
use nix::libc::sockaddr;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use crate::path;
use crate::side::{Routines, Side, Tally};

/// `struct peer` of `peer.c`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interface {
    /// By shape.
    routines: [Routines; 3],
    open: unsafe extern "C" fn(
        device: *const c_char,
        shape: u8,
        mirror: *const sockaddr,
    ) -> *mut c_void,
    prepare: unsafe extern "C" fn(state: *mut c_void, stamp: u8, wanted: usize),
    outcome: unsafe extern "C" fn(state: *mut c_void, stamp: u8, tally: &mut Tally) -> usize,
}

pub struct Peer {
    interface: Interface,
    routines: Routines,
    state: *mut c_void,
    _library: Library,
}

impl Peer {
    pub fn open(library: &Path, path: &path::Path) -> Result<Self> {
        let device = CString::new(path.device)?;
        let mirror = path.mirror()?.map(SockaddrStorage::from);
        let mirror = mirror.as_ref().map_or(ptr::null(), SockaddrLike::as_ptr);
        // SAFETY: the library is a build of `peer.c`, whose `peer` has this layout.
        unsafe {
            let library = Library::new(library)?;
            let interface = **library.get::<*const Interface>(b"peer")?;
            let state = (interface.open)(device.as_ptr(), path.shape, mirror);
            let routines = interface.routines[usize::from(path.shape)];
            Ok(Self { interface, routines, state, _library: library })
        }
    }
}

impl Side for Peer {
    fn routines(&mut self) -> (Routines, *mut c_void) {
        (self.routines, self.state)
    }

    fn prepare(&mut self, stamp: u8, wanted: usize) {
        // SAFETY: the state came from this library's `open`.
        unsafe { (self.interface.prepare)(self.state, stamp, wanted) }
    }

    fn outcome(&mut self, stamp: u8) -> (Tally, usize) {
        let mut tally = Tally::default();
        // SAFETY: as in `prepare`.
        let delivered = unsafe { (self.interface.outcome)(self.state, stamp, &mut tally) };
        (tally, delivered)
    }
}
