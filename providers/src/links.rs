//! Makes and deletes the kernel's software devices.

use crate::contract::{DeviceInfo, Error, ErrorKind, Provider, Result};
use crate::machine::{Quoted, interface, modules};
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::nldev::Socket;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

const ADD: &str = "add_link";
const DELETE: &str = "delete_link";

/// The kernel would cut a longer name short, and make a device that nobody asked for.
const LONGEST_NAME: usize = 63;

/// How long a device stays held after the last process that had it open was told to end.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// How long the kernel may take to delete a device that nothing held.
const DELETING_TIME: Duration = Duration::from_secs(30);

/// Makes the device `name` on `interface`.
pub fn add(name: &str, provider: Provider, interface: &str) -> Result<()> {
    let (driver, module) = driver_of(provider)?;
    let c_name = device_name(name)?;
    let c_interface = interface_name(interface)?;
    let mut socket = Socket::open().map_err(|cause| match cause {
        Errno::PROTONOSUPPORT => no_driver(provider, module),
        _ => Error::os(ADD, cause),
    })?;
    if let Err(cause) = socket.add_link(&c_name, driver, &c_interface) {
        return Err(match cause {
            Errno::INVAL if !modules::is_loaded(module) => no_driver(provider, module),
            _ => explain_add(cause, name, provider, interface),
        });
    }
    // The kernel makes such a device without a word. Only now is its module sure to be loaded.
    if provider == Provider::Rxe && interface::lacks_roce_socket() {
        let devices = crate::kernel::devices()?;
        let mut made = devices.iter().filter(|device| device.info().name == name);
        made.try_for_each(|device| delete(device.info()))?;
        return Err(Error::new(ErrorKind::Unsupported, ADD, interface::ROCE_IS_DEAF));
    }
    Ok(())
}

fn driver_of(provider: Provider) -> Result<(&'static CStr, &'static str)> {
    match provider {
        Provider::Rxe => Ok((c"rxe", "rdma_rxe")),
        Provider::Siw => Ok((c"siw", "siw")),
        _ => {
            let message = format_args!("the kernel makes rxe and siw devices, but not {provider}");
            Err(Error::new(ErrorKind::InvalidArgument, ADD, message))
        }
    }
}

fn no_driver(provider: Provider, module: &str) -> Error {
    let consequence = format!("the kernel cannot make {provider} devices");
    modules::not_loaded(ErrorKind::Unsupported, ADD, module, &consequence)
}

fn device_name(name: &str) -> Result<CString> {
    let is_fit = |c: char| c.is_ascii_graphic() && !"%/".contains(c);
    let fault = if name.len() > LONGEST_NAME {
        "is longer than 63 bytes"
    } else if matches!(name, "" | "." | "..") || !name.chars().all(is_fit) {
        "must be a file name in printable ASCII, without spaces and `%`"
    } else if name == "shm0" {
        "belongs to the built-in device"
    } else {
        return Ok(CString::new(name).expect("it is printable"));
    };
    Err(Error::new(ErrorKind::InvalidArgument, ADD, format_args!("the name {name:?} {fault}")))
}

/// The kernel would cut a long name short, and might then find another interface.
fn interface_name(name: &str) -> Result<CString> {
    let known = nix::net::if_::if_nametoindex(name).is_ok() && name.len() < libc::IFNAMSIZ;
    CString::new(name).ok().filter(|_| known).ok_or_else(|| no_interface(name))
}

fn no_interface(name: &str) -> Error {
    let (name, others) = (Quoted(name), interface::names());
    let message = format!("this network namespace has no interface {name}; it has {others}");
    Error::new(ErrorKind::NoDevice, ADD, message)
}

fn explain_add(cause: Errno, name: &str, provider: Provider, interface: &str) -> Error {
    let (quoted_name, quoted) = (Quoted(name), Quoted(interface));
    let error = Error::os(ADD, cause);
    let invalid = |explanation| error.clone().explain(ErrorKind::InvalidArgument, explanation);
    match cause {
        Errno::NODEV => no_interface(interface),
        Errno::PERM if provider == Provider::Rxe && is_vlan(interface) => invalid(format!(
            "{quoted} is a VLAN; add rxe to the interface beneath it, which serves its VLANs too"
        )),
        Errno::PERM => error.context(NEEDS_ROOT),
        // The kernel's errno for a taken name reads "Too many open files in system".
        Errno::NFILE => {
            Error::new(ErrorKind::InvalidArgument, ADD, format!("the name {quoted_name} is taken"))
        }
        Errno::EXIST => {
            let which = device_on(interface, provider).map(|name| format!(", {}", Quoted(name)));
            let which = which.unwrap_or_default();
            invalid(format!("{quoted} already has its one {provider} device{which}"))
        }
        Errno::INVAL => invalid(format!("{provider} does not run on {quoted}'s kind of link")),
        _ => error,
    }
}

const NEEDS_ROOT: &str = "this needs root, with CAP_NET_ADMIN outside any user namespace";

fn is_vlan(interface: &str) -> bool {
    fs::read_to_string(format!("/sys/class/net/{interface}/uevent"))
        .is_ok_and(|facts| facts.lines().any(|fact| fact == "DEVTYPE=vlan"))
}

fn device_on(interface: &str, provider: Provider) -> Option<String> {
    let device = crate::kernel::devices().ok()?.into_iter().find(|device| {
        device.info().provider == Some(provider)
            && device.interface(1).as_deref() == Some(interface)
    });
    Some(device?.info().name.clone())
}

/// Deletes a device, unless something has it open.
pub fn delete(device: &DeviceInfo) -> Result<()> {
    let (index, deadline) = (software_index(device)?, Instant::now() + CLOSING_TIME);
    while let Some(holders) = holders(index) {
        if Instant::now() >= deadline {
            let name = Quoted(&device.name);
            let message = format!("{name} is in use by {holders}; close it there first");
            return Err(Error::os(DELETE, Errno::BUSY).explain(ErrorKind::InvalidState, message));
        }
        thread::sleep(CLOSING_TIME / 20);
    }
    force_delete(device)?.wait(DELETING_TIME)
}

/// Starts to delete a device, on a thread that blocks while the device is open.
pub fn force_delete(device: &DeviceInfo) -> Result<Deletion> {
    let index = software_index(device)?;
    let mut socket = Socket::open().map_err(|cause| Error::os(DELETE, cause))?;
    let (sender, outcome) = mpsc::channel();
    let thread = thread::Builder::new().name("delete-link".into());
    thread
        .spawn(move || sender.send(socket.delete_link(index)))
        .map_err(|cause| Error::os(DELETE, cause))?;
    Ok(Deletion { name: device.name.clone(), index, outcome })
}

/// Unlike its name, a device's index does not pass to the next new one.
fn software_index(device: &DeviceInfo) -> Result<u32> {
    let name = Quoted(&device.name);
    if !matches!(device.provider, Some(Provider::Rxe | Provider::Siw)) {
        let message = format!("{name} is no rxe or siw device, and only those are deleted");
        return Err(Error::new(ErrorKind::InvalidArgument, DELETE, message));
    }
    let message = "this process is denied RDMA netlink";
    device.kernel_index.ok_or_else(|| Error::new(ErrorKind::PermissionDenied, DELETE, message))
}

/// Who has the device open, for a message.
fn holders(index: u32) -> Option<String> {
    let owners = Socket::open().ok()?.context_owners(index).ok()?;
    let describe = |owner: Option<u32>| {
        let Some(thread) = owner else { return "a process of another PID namespace".into() };
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        match field("Tgid:").zip(field("Name:")) {
            Some((process, name)) => format!("process {process} ({})", Quoted(name)),
            None => format!("the process of thread {thread}, or a child of it"),
        }
    };
    let distinct: BTreeSet<String> = owners.into_iter().map(describe).collect();
    distinct.into_iter().reduce(|list, holder| list + ", " + &holder)
}

/// The deletion of a device, which ends when nothing has the device open any more.
///
/// It cannot be called off. Until it ends, this process can neither exit nor be killed, so it must
/// close its own contexts of the device first.
#[derive(Debug)]
pub struct Deletion {
    name: String,
    index: u32,
    outcome: Receiver<Result<(), Errno>>,
}

impl Deletion {
    /// Waits for the end. After `timeout`, the error is [`ErrorKind::TimedOut`] and names the
    /// processes that the kernel waits for; the deletion goes on.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        match self.outcome.recv_timeout(timeout) {
            // The second is for an outcome that an earlier call has taken.
            Ok(Ok(())) | Err(RecvTimeoutError::Disconnected) => Ok(()),
            Ok(Err(Errno::PERM)) => Err(Error::os(DELETE, Errno::PERM).context(NEEDS_ROOT)),
            Ok(Err(Errno::INVAL)) => {
                let message = format!("{} has gone since it was listed", Quoted(&self.name));
                Err(Error::new(ErrorKind::NoDevice, DELETE, message))
            }
            Ok(Err(cause)) => Err(Error::os(DELETE, cause)),
            Err(RecvTimeoutError::Timeout) => {
                let holders = holders(self.index);
                let message = format!(
                    "the kernel deletes {} once it is closed by {}",
                    Quoted(&self.name),
                    holders.as_deref().unwrap_or("whatever still has it open")
                );
                Err(Error::new(ErrorKind::TimedOut, DELETE, message))
            }
        }
    }
}
