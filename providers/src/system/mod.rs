//! Any kernel device, through the machine's libibverbs.
//!
//! The library is loaded when a device is opened, and not before. It hides no fault of the kernel's
//! software drivers, so those get the same care here as in their own providers.
#![allow(unsafe_code)]

mod attributes;
mod context;
mod cq;
mod domain;
mod driver;
mod library;
mod list;
mod object;
mod probe;
mod qp;
mod recv;
mod registration;
mod send;
mod siw;
mod srq;

pub(crate) use context::open;
pub(crate) use cq::Poller;
pub(crate) use driver::Driver;
pub(crate) use library::Library;
pub use recv::RecvQueue;
pub use send::SendQueue;

use crate::contract::{Context, Device, DeviceInfo, OpenOptions, Result};
use std::path::PathBuf;
use std::sync::Arc;

/// An adapter that the kernel does not list, and that only the libibverbs in `library` knows.
///
/// # Safety
///
/// The library keeps libibverbs' ABI and promises.
pub unsafe fn unlisted_adapter(info: DeviceInfo, library: PathBuf) -> Arc<dyn Device> {
    Arc::new(Unlisted { info, library })
}

struct Unlisted {
    info: DeviceInfo,
    library: PathBuf,
}

impl Device for Unlisted {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_active(&self) -> bool {
        true
    }

    fn open(&self, _options: &OpenOptions) -> Result<Box<dyn Context>> {
        open(Library::load_from(&self.library)?, &self.info, Driver::Adapter, None)
    }
}
