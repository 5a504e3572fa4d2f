//! Lowers one of the process's limits to a little above what it uses.

use crate::sweep::{Refusal, Shortage};
use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rdma_verbs_tests::*;
use std::fs;
use std::marker::PhantomData;
use std::time::Duration;

const PAGE: u64 = 4096;

pub type Descriptors = Limited<OpenFiles>;
pub type LockedMemory = Limited<Pinned>;
pub type AddressSpace = Limited<Mapped>;

pub trait Limit: Sync + 'static {
    const NAME: &str;
    const RESOURCE: Resource;
    const PHRASES: &[&str];
    const LONGEST: Duration = PATIENCE;

    /// The limit that leaves `n` units.
    fn leaving(n: u32) -> Result<u64>;
}

pub struct OpenFiles;

impl Limit for OpenFiles {
    const NAME: &str = "descriptors";
    const RESOURCE: Resource = Resource::RLIMIT_NOFILE;
    const PHRASES: &[&str] = &["Too many open files", "ulimit -n"];
    /// `shm0` leaves a caller waiting until it can accept it.
    const LONGEST: Duration = Duration::from_millis(300);

    /// The limit is on a descriptor's number, and those that are open may have gaps.
    fn leaving(n: u32) -> Result<u64> {
        let is_free = |fd: &u64| fs::symlink_metadata(format!("/proc/self/fd/{fd}")).is_err();
        (0..).filter(is_free).nth(n as usize).context("the numbers never end")
    }
}

pub struct Pinned;

impl Limit for Pinned {
    const NAME: &str = "locked_memory";
    const RESOURCE: Resource = Resource::RLIMIT_MEMLOCK;
    const PHRASES: &[&str] = &["locked-memory limit", "ulimit -l"];

    fn leaving(n: u32) -> Result<u64> {
        Ok(u64::from(n) * PAGE)
    }
}

pub struct Mapped;

impl Limit for Mapped {
    const NAME: &str = "address_space";
    const RESOURCE: Resource = Resource::RLIMIT_AS;
    const PHRASES: &[&str] = &["allocate", "ulimit -v"];

    /// A page more each time, and then a quarter more, as one queue may take hundreds of megabytes.
    ///
    /// Small allocations still succeed: the C library reserves a thread's heap at its first one.
    fn leaving(n: u32) -> Result<u64> {
        let pages = (0..n).fold(0, |pages: u64, _| pages + (pages / 4).max(1));
        let sizes = fs::read_to_string("/proc/self/statm")?;
        Ok((sizes.split(' ').next().context("statm is empty")?.parse::<u64>()? + pages) * PAGE)
    }
}

pub struct Limited<L> {
    usual: (u64, u64),
    limit: PhantomData<L>,
}

impl<L: Limit> Shortage for Limited<L> {
    const NAME: &str = L::NAME;
    const LONGEST: Duration = L::LONGEST;

    fn prepare() -> Result<Self> {
        // Root may lock memory whatever the limit.
        if L::RESOURCE == Resource::RLIMIT_MEMLOCK {
            drop_privileges()?;
            // Or the process's own folder in `/proc` would be root's.
            nix::sys::prctl::set_dumpable(true)?;
        }
        Ok(Self { usual: getrlimit(L::RESOURCE)?, limit: PhantomData })
    }

    fn begin(&self, n: u32) -> Result<()> {
        Ok(setrlimit(L::RESOURCE, L::leaving(n)?, self.usual.1)?)
    }

    fn end(&self) {
        setrlimit(L::RESOURCE, self.usual.0, self.usual.1).expect("the hard limit is unchanged");
    }

    fn refusal(&self, has_failed: bool) -> Option<Refusal> {
        has_failed.then(|| Refusal { what: L::NAME.into(), phrases: L::PHRASES })
    }
}
