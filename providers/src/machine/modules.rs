//! Kernel modules.

use super::Quoted;
use crate::contract::{Error, ErrorKind};
use std::fs;
use std::path::Path;

pub(crate) fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

/// Explains that `module` is not loaded, and that `consequence` follows.
pub(crate) fn not_loaded(
    kind: ErrorKind,
    verb: &'static str,
    module: &str,
    consequence: &str,
) -> Error {
    let system = nix::sys::utsname::uname();
    let release = system.as_ref().map(|system| system.release()).unwrap_or_default();
    let folder = Path::new("/lib/modules").join(release);
    // A container has no such folder, which says nothing about its host.
    let absent = fs::read_to_string(folder.join("modules.dep"))
        .is_ok_and(|index| !index.contains(&format!("/{module}.ko")));
    let message = if absent {
        format!(
            "{consequence}: the kernel module {module} is not in {}, so first install the package \
             that has it (Ubuntu's is linux-modules-extra)",
            Quoted(&folder)
        )
    } else {
        format!("{consequence}: the kernel module {module} is not loaded")
    };
    Error::new(kind, verb, message).with_remedy(format_args!("modprobe {module}"))
}
