//! Stand-ins for the kernel, for tests.

use super::discovery::{Device, discover_in};
use super::file::CommandFile;
use super::sysfs::Root;
use std::fs;
use std::io::{PipeReader, Read};
use std::path::PathBuf;
use std::sync::Arc;
use tempfile::TempDir;

/// A made-up `/sys` and `/dev`, on a machine without netlink.
pub(crate) struct Machine(TempDir);

impl Machine {
    pub(crate) fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn with_rxe() -> Self {
        let machine = Self::empty();
        machine.write("sys/class/infiniband_verbs/abi_version", "6");
        machine.add_device("rxe0", "uverbs0");
        machine.write("sys/class/infiniband/rxe0/parent", "eth0");
        machine
    }

    /// Adds a device whose node is `/dev/null`.
    pub(crate) fn add_device(&self, name: &str, node: &str) {
        self.write(&format!("sys/class/infiniband/{name}/node_guid"), "5054:00ff:fe12:3456");
        self.write(&format!("sys/class/infiniband/{name}/node_type"), "1: CA");
        for (file, text) in [("ibdev", name), ("dev", "1:3"), ("abi_version", "2")] {
            self.write(&format!("sys/class/infiniband_verbs/{node}/{file}"), text);
        }
        self.link(&format!("dev/infiniband/{node}"), "/dev/null");
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        discover_in(&Root(self.0.path().into()), None).unwrap()
    }

    pub(crate) fn write(&self, path: &str, line: &str) {
        fs::write(self.vacate(path), format!("{line}\n")).unwrap();
    }

    pub(crate) fn link(&self, path: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.vacate(path)).unwrap();
    }

    /// Makes reads of `path` fail with `EINVAL`, as those of a namespace's file do.
    pub(crate) fn refuse_reads(&self, path: &str) {
        self.link(path, "/proc/self/ns/mnt");
    }

    pub(crate) fn remove(&self, path: &str) {
        self.vacate(path);
    }

    fn vacate(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).unwrap();
        }
        path
    }
}

/// A command file on a pipe, which takes every `write` and answers with zeros, and the pipe's far end.
pub(super) fn command_file() -> (Arc<CommandFile>, PipeReader) {
    let (mut kernel, ours) = std::io::pipe().unwrap();
    let (file, (_, ())) = CommandFile::start(ours.into(), 0, None).unwrap();
    let mut get_context = [0; 16];
    kernel.read_exact(&mut get_context).unwrap();
    (Arc::new(file), kernel)
}
