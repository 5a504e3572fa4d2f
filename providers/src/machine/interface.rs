//! The network interfaces of this thread's network namespace.

use super::Quoted;
use nix::net::if_::if_nameindex;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

/// Their names, for a message.
pub(super) fn names() -> String {
    let Ok(all) = if_nameindex() else { return "others".into() };
    let names = all.iter().map(|one| Quoted(OsStr::from_bytes(one.name().to_bytes())).to_string());
    names.collect::<Vec<_>>().join(", ")
}

/// Whether the kernel's soft-RoCE is deaf here. It listens in the first namespace only.
pub(super) fn lacks_roce_socket() -> bool {
    let is_roce = |socket: &str| {
        socket.split_whitespace().nth(1).is_some_and(|local| local.ends_with(ROCE_PORT))
    };
    fs::read_to_string("/proc/thread-self/net/udp").is_ok_and(|table| !table.lines().any(is_roce))
}

/// 4791, as `/proc` writes it.
const ROCE_PORT: &str = ":12B7";

/// What follows from [`lacks_roce_socket`].
pub(super) const ROCE_IS_DEAF: &str = "this kernel's rxe sends and receives only in the first \
    network namespace; use an interface of that namespace, or siw, or shm0";
