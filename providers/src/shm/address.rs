//! Who can reach whom, and where they meet.
//!
//! All of one user's processes share a GID, as they would an adapter. A queue pair number alone
//! finds its process: each process claims blocks of numbers by binding abstract sockets, which
//! vanish with it.

use crate::contract::{Error, ErrorKind, Gid, Result};
use crate::machine::how_to_add_device;
use fnv::FnvHasher;
use rustix::net::SocketAddrUnix;
use std::hash::Hasher;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, fs, io};

/// Queue pair numbers in one block.
pub(super) const BLOCK: u32 = 512;
/// Blocks in the 24 bits of a queue pair number.
pub(super) const BLOCKS: u32 = (1 << 24) / BLOCK;

/// A unique local IPv6 prefix, so that the GID prints like any other.
const PREFIX: [u8; 2] = [0xfd, 0x73];
const LAST_UNICAST_LID: u64 = 0xbfff;

/// The two ways of taking part in a multicast group.
#[derive(Clone, Copy)]
pub(super) enum Seat {
    Member,
    Sender,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// This boot and this network namespace, which is as far as abstract sockets reach.
    machine: [u8; 6],
    /// 0 for `shm0`, and random for a test network.
    network: u32,
    pub(crate) user: u32,
}

/// The hash of this boot's id, which is read once.
fn boot_hash() -> io::Result<u64> {
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    if KNOWN.load(Ordering::Relaxed) == 0 {
        let mut hash = FnvHasher::default();
        hash.write(&fs::read("/proc/sys/kernel/random/boot_id")?);
        KNOWN.store(hash.finish(), Ordering::Relaxed);
    }
    Ok(KNOWN.load(Ordering::Relaxed))
}

/// A hasher that has taken this boot's id. Every build must hash alike, which the standard
/// library's does not promise.
fn boot_hasher(verb: &'static str) -> Result<FnvHasher> {
    // Without /proc every machine looks alike, and a foreign peer is merely silent.
    let boot = Error::unless_exhausted(boot_hash().map_err(|cause| Error::os(verb, cause)))?;
    Ok(boot.map_or_else(FnvHasher::default, FnvHasher::with_key))
}

/// Like a kernel device's, it is the same in every network namespace.
pub(super) fn guid(verb: &'static str, network: u32, user: u32) -> Result<u64> {
    let mut hash = boot_hasher(verb)?;
    hash.write([network, user].map(u32::to_be_bytes).as_flattened());
    Ok(hash.finish())
}

impl Address {
    pub(crate) fn here(verb: &'static str, network: u32) -> Result<Self> {
        let (mut hash, failed) = (boot_hasher(verb)?, |cause| Error::os(verb, cause));
        let namespace = fs::metadata("/proc/thread-self/ns/net").map_err(failed);
        let namespace = Error::unless_exhausted(namespace)?.map_or(0, |found| found.ino());
        hash.write(&namespace.to_be_bytes());
        let [machine @ .., _, _] = hash.finish().to_be_bytes();
        Ok(Self { machine, network, user: rustix::process::geteuid().as_raw() })
    }

    pub(crate) fn gid(self) -> Gid {
        // Programs take a GID whose low half is zero, as root's would be, for an empty slot.
        let network = (self.network ^ 1 << 16).to_be_bytes();
        let parts = [&PREFIX[..], &self.machine, &network, &self.user.to_be_bytes()];
        Gid(parts.concat().try_into().expect("the parts make 16 bytes"))
    }

    pub(crate) fn lid(self) -> u16 {
        let mut hash = FnvHasher::default();
        hash.write(&self.gid().0);
        (hash.finish() % LAST_UNICAST_LID + 1) as u16
    }

    /// Says why a peer with another GID cannot be reached.
    pub(super) fn check_reach(
        self,
        verb: &'static str,
        peer: Gid,
        has_kernel_device: impl FnOnce() -> bool,
    ) -> Result<()> {
        let ours = self.gid().0;
        let same = |bytes: std::ops::Range<usize>| ours[bytes.clone()] == peer.0[bytes];
        let (kind, message) = if !same(0..8) {
            let remedy = if has_kernel_device() {
                "Choose one of this machine's RDMA devices, by name or with RDMA_VERBS_DEVICE, at both ends"
            } else {
                &format!(
                    "This machine has no RDMA device; at both ends, {}",
                    how_to_add_device(None)
                )
            };
            let place = if same(0..2) {
                "machine or in another network namespace"
            } else {
                "machine or device"
            };
            (
                ErrorKind::Unreachable,
                format!(
                    "the peer ({peer}) is on another {place}, and shared memory reaches only this machine's processes. {remedy}"
                ),
            )
        } else if !same(8..12) {
            (
                ErrorKind::Unreachable,
                format!(
                    "the peer ({peer}) is on another network: a test device reaches only those of its own test network"
                ),
            )
        } else if !same(12..16) {
            let [.., a, b, c, d] = peer.0;
            return Err(self.other_user(verb, u32::from_be_bytes([a, b, c, d])));
        } else {
            return Ok(());
        };
        Err(Error::new(kind, verb, message))
    }

    pub(super) fn other_user(self, verb: &'static str, peer: u32) -> Error {
        let message = format_args!(
            "the peer runs as user {peer} and this process as user {}, but shared memory connects only one user's processes",
            self.user
        );
        Error::new(ErrorKind::PermissionDenied, verb, message)
    }

    /// Where the connection manager's listener on a port is.
    pub(crate) fn port_socket(self, port: u16) -> rustix::io::Result<SocketAddrUnix> {
        let name = format!("rdma-verbs/{}/{:x}/port/{port}", self.user, self.network);
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    /// Where the owner of a block of queue pair numbers listens.
    pub(super) fn socket(self, block: u32) -> io::Result<SocketAddrUnix> {
        self.named(format_args!("{block}"))
    }

    /// Where one of a multicast group's members or senders listens.
    pub(super) fn group_socket(
        self,
        group: Gid,
        seat: Seat,
        index: u32,
    ) -> io::Result<SocketAddrUnix> {
        let seat = match seat {
            Seat::Member => "member",
            Seat::Sender => "sender",
        };
        self.named(format_args!("{:x}/{seat}/{index}", u128::from_be_bytes(group.0)))
    }

    fn named(self, name: fmt::Arguments<'_>) -> io::Result<SocketAddrUnix> {
        let name = format!("rdma-verbs/{}/{:x}/{name}", self.user, self.network);
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }
}
