//! The one context that all ids on a device share, and its default protection domain.

use crate::boundary::{null_terminated, or_null};
use crate::object::Handle;
use crate::verbs::{Context, ContextHandle, DeviceHandle, Pd, device, memory};
use parking_lot::Mutex;
use rdma_verbs::Result;
use std::ffi::{c_int, c_void};
use std::process;

/// Programs go on using these after their last id has gone, so they stay open.
struct Opened {
    /// A forked child opens its own.
    process: u32,
    device: DeviceHandle,
    context: ContextHandle,
    pd: Handle<Pd>,
}

// SAFETY: any thread may use what the handles point to.
unsafe impl Send for Opened {}

pub fn open(device: DeviceHandle) -> Result<(ContextHandle, Handle<Pd>)> {
    static OPENED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());
    let (mut opened, process) = (OPENED.lock(), process::id());
    let is_wanted =
        |old: &&Opened| old.process == process && old.device.as_ptr() == device.as_ptr();
    if let Some(old) = opened.iter().find(is_wanted) {
        return Ok((old.context, old.pd));
    }
    let context = Context::open(device)?;
    let pd = memory::alloc_pd(context).inspect_err(|_| context.close())?;
    opened.push(Opened { process, device, context, pd });
    Ok((context, pd))
}

/// A device that cannot be opened is left out, unless it is the default.
#[unsafe(export_name = "rdma_verbs_cm_rdma_get_devices")]
extern "C" fn get_devices(count: Option<&mut c_int>) -> *mut *mut c_void {
    or_null(|| {
        let opened = device::list()?.into_iter().map(open).enumerate();
        let usable = opened.filter(|(place, outcome)| *place == 0 || outcome.is_ok());
        let contexts = usable.map(|(_, outcome)| Ok(outcome?.0.as_ptr().cast_mut()));
        null_terminated(&contexts.collect::<Result<Vec<_>>>()?, count)
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_free_devices")]
unsafe extern "C" fn free_devices(list: *mut *mut c_void) {
    // SAFETY: it came from `null_terminated`.
    unsafe { libc::free(list.cast()) }
}
