//! The list of devices, and their files in sysfs.

use crate::abi;
use crate::boundary::{guard, null_terminated, or_null, text};
use crate::object::{Handle, Public};
use parking_lot::Mutex;
use rdma_verbs::{Error, Result};
use std::env;
use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;
use std::sync::Arc;

#[repr(C)]
pub struct Device {
    public: Public<abi::Device>,
    /// Vendor libraries know their devices by a pointer here.
    vendor_ops: usize,
    pub raw: rdma_verbs::Device,
}

pub type DeviceHandle = Handle<Device>;

/// The one `ibv_device` of a device. Programs compare their addresses, so they last for ever.
pub fn intern(raw: &rdma_verbs::Device) -> DeviceHandle {
    static KNOWN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());
    fn identity(device: &rdma_verbs::Device) -> (&str, u64, Option<u32>) {
        (device.name(), device.guid(), device.kernel_index())
    }
    let mut known = KNOWN.lock();
    let place = known.iter().position(|old| identity(&old.raw) == identity(raw));
    let place = place.unwrap_or_else(|| {
        let public = Public::new(describe(raw));
        known.push(Arc::new(Device { public, vendor_ops: 0, raw: raw.clone() }));
        known.len() - 1
    });
    // SAFETY: none is ever removed.
    unsafe { Handle::to(&known[place]) }
}

fn describe(raw: &rdma_verbs::Device) -> abi::Device {
    let mut nodes = fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten();
    let node = nodes.find(|node| {
        fs::read_to_string(node.path().join("ibdev")).is_ok_and(|name| name.trim() == raw.name())
    });
    let mut public = abi::Device {
        node_type: raw.node_type().0.into(),
        transport_type: raw.transport().0.into(),
        name: text(raw.name()),
        ibdev_path: text(&format!("/sys/class/infiniband/{}", raw.name())),
        ..Default::default()
    };
    if let Some(node) = node {
        public.dev_name = text(&node.file_name().to_string_lossy());
        public.dev_path = text(&node.path().to_string_lossy());
    }
    public
}

/// The name of the default device. Programs count on one order in every listing, so it is chosen
/// again only when the devices or the environment's choice have changed.
fn default_among(devices: &[DeviceHandle]) -> Result<String> {
    type Grounds = (Vec<usize>, Option<OsString>);
    static CHOSEN: Mutex<Option<(Grounds, String)>> = Mutex::new(None);
    let handles = devices.iter().map(|device| device.as_ptr().addr()).collect();
    let (grounds, mut chosen) = ((handles, env::var_os("RDMA_VERBS_DEVICE")), CHOSEN.lock());
    if let Some((_, name)) = chosen.as_ref().filter(|(last, _)| *last == grounds) {
        return Ok(name.clone());
    }
    let name = rdma_verbs::Device::find_default()?.name().to_owned();
    *chosen = Some((grounds, name.clone()));
    Ok(name)
}

/// The devices that a provider drives. The default one comes first, as programs take the first.
pub fn list() -> Result<Vec<DeviceHandle>> {
    let mut devices: Vec<_> = rdma_verbs::Device::list()?.iter().map(intern).collect();
    let default = default_among(&devices)?;
    // One that cannot be opened stays if it is the default, so that nobody gets `shm0` unnoticed.
    devices.retain(|device| device.raw.provider().is_some() || device.raw.name() == default);
    devices.sort_by_key(|device| device.raw.name() != default);
    Ok(devices)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut Device {
    let count = count.map(|count| {
        *count = 0;
        count
    });
    or_null(|| null_terminated(&Vec::from_iter(list()?.into_iter().map(Handle::as_ptr)), count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut Device) {
    // SAFETY: it came from `null_terminated`.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: DeviceHandle) -> *const c_char {
    device.public.as_ptr().wrapping_byte_add(std::mem::offset_of!(abi::Device, name)).cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: DeviceHandle) -> u64 {
    device.raw.guid().to_be()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(device: DeviceHandle) -> c_int {
    device.raw.kernel_index().map_or(-1, u32::cast_signed)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Gives the length without the last newline, whose place the terminator takes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the caller gives two strings and a buffer of that size.
    let ([folder, file], buffer) = unsafe {
        let names = [folder, file].map(|name| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()));
        (names, slice::from_raw_parts_mut(buffer, size))
    };
    let read = || {
        let path = Path::new(folder).join(file);
        let outcome = File::open(&path).and_then(|mut opened| opened.read(buffer));
        let unread = |cause| Error::os("read_sysfs_file", cause).context(format_args!("{path:?}"));
        let length = outcome.map_err(unread)?;
        let length = length - usize::from(buffer[..length].ends_with(b"\n"));
        let too_long = || Error::os("read_sysfs_file", nix::errno::Errno::EOVERFLOW);
        *buffer.get_mut(length).ok_or_else(too_long)? = 0;
        Ok(length as c_int)
    };
    guard(read).unwrap_or(-1)
}

// Since Linux 5.12 a fork copies pinned pages for the child, so nothing needs to be kept from it.

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    abi::IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range(_start: *mut u8, _length: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range(_start: *mut u8, _length: usize) -> c_int {
    0
}
