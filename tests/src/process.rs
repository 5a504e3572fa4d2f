//! What a case does to, and learns about, its own process.
#![allow(unsafe_code)]

use crate::suite::{CASE_SECONDS, is_sanitized};
use crate::{End, PATIENCE, Result, Safe, has};
use anyhow::{Context, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Uid, alarm, fork, setuid};
use rdma_verbs::{Device, Features, Provider};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Once};
use std::time::{Duration, Instant};
use std::{env, fs, hint, thread};

const NOBODY: Uid = Uid::from_raw(65534);

/// What the process holds of the things that the library could leak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// Open descriptors.
    pub descriptors: usize,
    /// Mappings.
    pub mappings: usize,
    /// Their total length, without the heap and the stack. Neighbours merge, so the count alone
    /// would hide a leak.
    pub mapped_bytes: u64,
    /// Memory that devices have pinned.
    pub pinned_kib: u64,
}

impl Resources {
    /// Whether none of them is more than in `other`.
    pub fn is_within(&self, other: &Self) -> bool {
        self.descriptors <= other.descriptors
            && self.mappings <= other.mappings
            && self.mapped_bytes <= other.mapped_bytes
            && self.pinned_kib <= other.pinned_kib
    }

    /// Counts them before a case's connections. Managed ones leave a thread behind, which is no leak.
    pub fn baseline(device: &Device) -> Result<Baseline> {
        Self::now()?;
        let is_managed = !has(&device.open()?.alloc_pd()?, Features::ENDPOINT_CONNECT);
        if is_managed {
            drop(Safe::pair(device)?);
            let is_open = || -> Result<bool> {
                let mut targets = fs::read_dir("/proc/self/fd")?
                    .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
                Ok(targets.any(|target| target.to_string_lossy().contains("uverbs")))
            };
            await_while(is_open)?;
        }
        Ok(Baseline { resources: Self::now()?, is_managed })
    }

    /// Counts them.
    pub fn now() -> Result<Self> {
        static WARM_UP: Once = Once::new();
        WARM_UP.call_once(fill_thread_caches);
        let maps = fs::read_to_string("/proc/self/maps")?;
        let length = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
        };
        let lines =
            maps.lines().filter(|line| !line.ends_with("[heap]") && !line.ends_with("[stack]"));
        // A sanitizer's heap is anonymous mappings that come and go.
        let counts_all = !is_sanitized();
        let lines = lines.filter(|line| counts_all || line.contains('/'));
        let lengths = lines.map(length).collect::<Option<Vec<_>>>().context("malformed maps")?;
        let status = fs::read_to_string("/proc/self/status")?;
        let pinned =
            status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB"));
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            mappings: lengths.len(),
            mapped_bytes: lengths.iter().sum(),
            pinned_kib: pinned.context("no VmPin")?.trim().parse()?,
        })
    }
}

/// What the process held at the start.
pub struct Baseline {
    resources: Resources,
    is_managed: bool,
}

impl Baseline {
    /// Checks that it holds no more and no less. The connection manager's thread may be the last to
    /// let go of a queue pair, so with managed connections it waits for that, and less will do.
    #[track_caller]
    pub fn assert_restored(&self, after: impl Debug) -> Result<()> {
        if self.is_managed {
            let has_more = || Ok(!Resources::now()?.is_within(&self.resources));
            return await_while(has_more).with_context(|| {
                format!("{after:?} leaves {:?}, from {:?}", Resources::now(), self.resources)
            });
        }
        assert_eq!(Resources::now()?, self.resources, "{after:?} leaks");
        Ok(())
    }
}

/// Waits for as long as `condition` holds, within [`PATIENCE`].
pub fn await_while(mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while condition()? {
        ensure!(Instant::now() < deadline, "it has not come about in {PATIENCE:?}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// The C library keeps the stack and the heap of a thread that has ended, for the next one. So the
/// first threads of a provider would look like a leak.
fn fill_thread_caches() {
    static TOGETHER: Barrier = Barrier::new(THREADS);
    const THREADS: usize = 6;
    let allocate = || {
        let _block = hint::black_box(Box::new(0u8));
        TOGETHER.wait();
    };
    for thread in [(); THREADS].map(|()| thread::spawn(allocate)) {
        thread.join().expect("the thread only allocates");
    }
}

/// From now on, `call` ends in `action` when it matches a rule, or always if there is none. That
/// holds for this thread and those that it starts.
pub fn filter(call: i64, rules: Vec<SeccompRule>, action: SeccompAction) -> Result<()> {
    let architecture = env::consts::ARCH.try_into()?;
    let filter =
        SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, action, architecture)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// Whether the process is root and may make namespaces, which root in a container often may not.
pub(crate) fn is_privileged() -> Result<bool> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = fs::read_to_string("/proc/self/status")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let effective = u64::from_str_radix(effective.context("no CapEff")?.trim(), 16)?;
    Ok(Uid::effective().is_root() && effective & CAP_SYS_ADMIN != 0)
}

/// Stops being root, if the process is.
pub fn drop_privileges() -> Result<()> {
    if Uid::effective().is_root() {
        setuid(NOBODY)?;
    }
    Ok(())
}

/// Runs `body` in a forked child, on the child's copy of `inherited`, and gives the parent's back.
pub fn in_forked_child<T>(inherited: T, body: impl FnOnce(T) -> Result<()>) -> Result<T> {
    // SAFETY: a case runs on the main thread of its own process, and starts no thread before it
    // forks. Any thread of the library's must be safe to fork beside, which is what is tested.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => {
            let status = waitpid(child, None)?;
            ensure!(status == WaitStatus::Exited(child, 0), "the forked child failed: {status:?}");
            Ok(inherited)
        }
        ForkResult::Child => {
            alarm::set(CASE_SECONDS);
            let outcome = catch_unwind(AssertUnwindSafe(|| body(inherited).expect("in the child")));
            // SAFETY: it ends the process without running the parent's destructors.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
    }
}

/// The device for a forked child to open. On `roce` its parent has the address, so it gets another.
pub fn for_a_child(device: &Device) -> Result<Device> {
    match device.provider() {
        Some(Provider::Roce) => Ok(Device::find(&format!("roce_{}", crate::own_loopback()))?),
        _ => Ok(device.clone()),
    }
}
