//! Opens a device node, or says what is wrong with it and how to mend that.

use super::sysfs::Root;
use crate::contract::{Error, ErrorKind, Result};
use crate::machine::{Quoted, not_loaded};
use rdma_verbs_sys::nldev::CharDevice;
use rustix::fs::{StatVfsMountFlags, major, makedev, minor, statvfs};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Where a device's node should be, and what the kernel says of it.
#[derive(Clone, PartialEq)]
pub(super) struct Node {
    verb: &'static str,
    path: PathBuf,
    major: u32,
    minor: u32,
    abi_version: u64,
}

impl Node {
    pub(super) fn new(root: &Root, device: &CharDevice) -> Self {
        Self {
            verb: "open_device",
            path: root.node(&device.name),
            major: device.major,
            minor: device.minor,
            abi_version: device.abi_version,
        }
    }

    /// Opens the node, close-on-exec, if the driver speaks `abi_version`.
    pub(super) fn open(&self, abi_version: u64) -> Result<OwnedFd> {
        self.check_version(abi_version)?;
        // Checked first, as merely opening some other device can have effects.
        let found = self.find()?;
        let file = File::options().read(true).write(true).open(&self.path);
        Ok(file.map_err(|cause| self.refused(&found, cause))?.into())
    }

    /// Says what would keep anyone from opening it.
    pub(super) fn check(&self) -> Result<()> {
        self.open(self.abi_version).map(drop)
    }

    fn find(&self) -> Result<Metadata> {
        let found = fs::metadata(&self.path).map_err(|cause| self.unreachable(cause))?;
        self.check_identity(&found).map(|()| found)
    }

    fn check_version(&self, ours: u64) -> Result<()> {
        let Self { path, abi_version: theirs, .. } = self;
        if *theirs == ours {
            return Ok(());
        }
        let older = if *theirs < ours { "the kernel" } else { "this library" };
        let message = format!(
            "the driver behind {path:?} speaks ABI version {theirs}, and this library speaks \
             version {ours}; update {older}"
        );
        Err(Error::new(ErrorKind::Unsupported, self.verb, message))
    }

    fn check_identity(&self, found: &Metadata) -> Result<()> {
        let what = match (found.file_type().is_char_device(), found.rdev()) {
            (true, number) if number == makedev(self.major, self.minor) => return Ok(()),
            (true, number) => format!("character device {}:{}", major(number), minor(number)),
            (false, _) => "no character device".into(),
        };
        let Self { path, major, minor, .. } = self;
        let message = format!(
            "{} is {what}, but the kernel's device is {major}:{minor}",
            self.describe(found)
        );
        let remedy = format!("rm {} && {}", Quoted(path), self.mknod());
        Err(Error::new(ErrorKind::NoDevice, self.verb, message).with_remedy(remedy))
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        let (path, folder) = (&self.path, Quoted(self.folder()));
        let error = Error::os(self.verb, cause);
        match error.errno() {
            libc::ENOENT => error
                .explain(
                    ErrorKind::NoDevice,
                    format_args!("{path:?} is missing; a container needs `--device {folder}`"),
                )
                .with_remedy(format_args!("mkdir -p {folder} && {}", self.mknod())),
            libc::EACCES => error
                .context(format_args!("user {} may not enter the folder of {path:?}", user()))
                .with_remedy(format_args!("chmod a+rx {folder}")),
            _ => error.context(format_args!("cannot reach {path:?}")),
        }
    }

    fn refused(&self, found: &Metadata, cause: io::Error) -> Error {
        let (error, path) = (Error::os(self.verb, cause), Quoted(&self.path));
        let because = |why: &str| {
            let (user, node) = (user(), self.describe(found));
            error.clone().context(format_args!("user {user} cannot open {node}{why}"))
        };
        let forbids_devices =
            statvfs(&self.path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NODEV));
        match error.errno() {
            libc::EACCES if found.mode() & 0o006 != 0o006 => because(
                "; it needs read and write permission, which a udev rule with MODE=\"0666\" \
                 gives for good",
            )
            .with_remedy(format_args!("chmod 0666 {path}")),
            libc::EACCES if forbids_devices => because("; its file system is mounted with `nodev`")
                .with_remedy(format_args!("mount -o remount,dev \"$(stat -c %m {path})\"")),
            libc::EACCES => because("; a security module or an access list forbids it"),
            libc::EPERM => because(
                "; a device cgroup forbids it, or the device belongs to another network namespace: \
                 pass it to the container",
            ),
            libc::ENXIO => because("; the device has gone since it was listed"),
            _ => because(""),
        }
    }

    fn describe(&self, found: &Metadata) -> String {
        let (path, mode) = (&self.path, found.mode() & 0o7777);
        format!("{path:?} (owner {}, group {}, mode {mode:04o})", found.uid(), found.gid())
    }

    fn folder(&self) -> &Path {
        self.path.parent().expect("a node is in a folder")
    }

    fn mknod(&self) -> String {
        format!("mknod -m 0666 {} c {} {}", Quoted(&self.path), self.major, self.minor)
    }
}

/// Says why the connection manager's node gave `cause` when it was opened.
pub(crate) fn explain_cm_node(verb: &'static str, cause: io::Error) -> Error {
    if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
        return Error::os(verb, cause);
    }
    let root = Root("/".into());
    let Ok((major, minor)) = root.class(verb, "misc").join("rdma_cm").device_number() else {
        return not_loaded(ErrorKind::NoDevice, verb, "rdma_ucm", "there is no connection manager");
    };
    let node = Node { verb, path: root.node("rdma_cm"), major, minor, abi_version: 0 };
    node.find().map_or_else(|error| error, |found| node.refused(&found, cause))
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;
    use rustix::io::{FdFlags, fcntl_getfd};
    use std::os::unix::fs::PermissionsExt;

    const NODE: &str = "dev/infiniband/uverbs0";

    fn node(machine: &Machine) -> Node {
        machine.devices().remove(0).node.unwrap()
    }

    #[track_caller]
    fn assert_says(error: &Error, kind: ErrorKind, phrases: &[&str]) {
        assert_eq!(error.kind(), kind, "{error}");
        for phrase in [NODE].iter().chain(phrases) {
            assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
        }
    }

    #[test]
    fn a_sound_node_opens_close_on_exec() {
        let machine = Machine::with_rxe();
        let fd = node(&machine).open(2).unwrap();
        assert_eq!(fcntl_getfd(fd), Ok(FdFlags::CLOEXEC));
    }

    #[test]
    fn a_missing_node_comes_with_the_command_that_makes_it() {
        let machine = Machine::with_rxe();
        machine.remove(NODE);
        let error = node(&machine).open(2).unwrap_err();
        assert_says(&error, ErrorKind::NoDevice, &["missing", "mknod", "c 1 3"]);
    }

    #[test]
    fn another_device_or_a_plain_file_is_refused() {
        let machine = Machine::with_rxe();
        machine.link(NODE, "/dev/zero");
        let error = node(&machine).open(2).unwrap_err();
        assert_says(&error, ErrorKind::NoDevice, &["device 1:5", "device is 1:3"]);

        machine.write(NODE, "");
        let error = node(&machine).open(2).unwrap_err();
        assert_says(&error, ErrorKind::NoDevice, &["no character device"]);
    }

    #[test]
    fn another_abi_is_refused_with_both_versions() {
        let machine = Machine::with_rxe();
        for (version, remedy) in [("1", "update the kernel"), ("99", "update this library")] {
            machine.write("sys/class/infiniband_verbs/uverbs0/abi_version", version);
            let error = node(&machine).open(2).unwrap_err();
            let theirs = format!("ABI version {version},");
            assert_says(&error, ErrorKind::Unsupported, &[&theirs, "version 2;", remedy]);
        }
    }

    #[test]
    fn a_refusal_gives_owner_and_mode() {
        let machine = Machine::with_rxe();
        machine.write(NODE, "");
        let node = node(&machine);
        fs::set_permissions(&node.path, fs::Permissions::from_mode(0o600)).unwrap();
        let found = fs::metadata(&node.path).unwrap();
        let error = node.refused(&found, io::Error::from_raw_os_error(libc::EACCES));
        let owner = format!("owner {}", found.uid());
        assert_says(&error, ErrorKind::PermissionDenied, &[&owner, "mode 0600", "udev"]);
    }
}
