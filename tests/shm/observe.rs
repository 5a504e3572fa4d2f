//! Watching processes from outside, through `/proc`.

use anyhow::{Context, ensure};
use nix::unistd::Pid;
use rdma_verbs_tests::*;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// How the library's memory file shows among descriptors and mappings.
pub const MEMORY_FILE: &str = "/memfd:rdma-verbs";

/// Waits until `condition` holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !condition()? {
        ensure!(Instant::now() < deadline, "it never happens that {what}");
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// A thread of any process.
pub struct Thread(PathBuf);

impl Thread {
    pub fn main_of(pid: Pid) -> Self {
        Self(format!("/proc/{pid}/task/{pid}").into())
    }

    pub fn all_of(pid: Pid) -> Result<Vec<Self>> {
        fs::read_dir(format!("/proc/{pid}/task"))?.map(|task| Ok(Self(task?.path()))).collect()
    }

    pub fn status(&self, field: &str) -> Result<String> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("no {field}"))?.trim().into())
    }

    pub fn is_asleep(&self) -> Result<bool> {
        Ok(self.status("State")?.starts_with('S'))
    }

    /// How often it has left a CPU.
    pub fn switches(&self) -> Result<u64> {
        let count = |field| -> Result<u64> { Ok(self.status(field)?.parse()?) };
        Ok(count("voluntary_ctxt_switches")? + count("nonvoluntary_ctxt_switches")?)
    }
}

/// Waits until the thread of this process's one context sleeps through all of `watch`.
pub fn await_idle_device(watch: Duration) -> Result<()> {
    let mut threads = Thread::all_of(Pid::this())?;
    threads.retain(|thread| thread.status("Name").is_ok_and(|name| name == "rdma-verbs-shm"));
    let [thread] = &threads[..] else { panic!("the device has {} threads", threads.len()) };
    // On a busy machine the thread's last turn may come late.
    eventually("the device's thread stays asleep", || {
        let switches = thread.switches()?;
        thread::sleep(watch);
        Ok(thread.is_asleep()? && thread.switches()? == switches)
    })
}

/// Each open descriptor's path in `/proc`, and what it names.
pub fn descriptors(pid: Pid) -> Result<Vec<(PathBuf, String)>> {
    let paths = fs::read_dir(format!("/proc/{pid}/fd"))?.map(|entry| Ok(entry?.path()));
    let name = |path: &Path| Some(fs::read_link(path).ok()?.to_string_lossy().into_owned());
    // One may close meanwhile, as the listing's own does.
    let named = |path: PathBuf| name(&path).map(|name| (path, name));
    Ok(paths.collect::<Result<Vec<_>>>()?.into_iter().filter_map(named).collect())
}

/// The allocated blocks of each memory file that the process has open.
pub fn memory_files(pid: Pid) -> Result<Vec<u64>> {
    let files = descriptors(pid)?.into_iter().filter(|(_, name)| name.starts_with(MEMORY_FILE));
    Ok(files.filter_map(|(path, _)| Some(fs::metadata(path).ok()?.blocks())).collect())
}

/// Checks that `rounds` visits leave the process with no more than the first `warm_up` did.
pub fn assert_flat(
    warm_up: u32,
    rounds: u32,
    mut visit: impl FnMut(u32) -> Result<()>,
) -> Result<()> {
    let held = || {
        let Resources { descriptors, mappings, mapped_bytes, .. } = Resources::now()?;
        let blocks = memory_files(Pid::this())?.iter().sum();
        anyhow::Ok([descriptors as u64, mappings as u64, mapped_bytes, blocks])
    };
    (0..warm_up).try_for_each(&mut visit)?;
    let before = held()?;
    (0..rounds).try_for_each(visit)?;
    // The device's thread closes the last peer's socket in its own time.
    let flat = eventually("all is released", || {
        Ok(held()?.iter().zip(before).all(|(now, before)| *now <= before))
    });
    let after = held()?;
    flat.with_context(|| format!("descriptors, mappings, bytes, blocks: {before:?} to {after:?}"))
}

/// How many mappings of any process's memory file this one has.
pub fn shared_mappings() -> Result<usize> {
    Ok(fs::read_to_string("/proc/self/maps")?.matches(MEMORY_FILE).count())
}
