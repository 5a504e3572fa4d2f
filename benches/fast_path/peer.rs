//! libibverbs, through a build of `peer.c`. Loading it keeps libibverbs out of cargo's builds.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::path::Path;

use anyhow::Result;
use libloading::Library;

use crate::side::{DEVICE, Routines, Side, Tally};

/// `struct peer` of `peer.c`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interface {
    routines: Routines,
    open: unsafe extern "C" fn(device: *const c_char) -> *mut c_void,
    prepare: unsafe extern "C" fn(state: *mut c_void, stamp: u8, wanted: usize),
    outcome: unsafe extern "C" fn(state: *mut c_void, stamp: u8, tally: &mut Tally) -> usize,
}

pub struct Peer {
    interface: Interface,
    state: *mut c_void,
    _library: Library,
}

impl Peer {
    pub fn open(library: &Path) -> Result<Self> {
        let device = CString::new(DEVICE)?;
        // SAFETY: the library is a build of `peer.c`, whose `peer` has this layout.
        unsafe {
            let library = Library::new(library)?;
            let interface = **library.get::<*const Interface>(b"peer")?;
            Ok(Self { interface, state: (interface.open)(device.as_ptr()), _library: library })
        }
    }
}

impl Side for Peer {
    fn routines(&mut self) -> (Routines, *mut c_void) {
        (self.interface.routines, self.state)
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
