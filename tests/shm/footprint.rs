//! What a process needs of its machine, and what it leaves there.

use crate::observe::{MEMORY_FILE, assert_flat, await_idle_device, descriptors, eventually};
use crate::peer::{Line, Peer, greet, in_both, is_first, steady};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::Pid;
use rdma_verbs::{Access, Device};
use rdma_verbs_tests::*;
use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, thread};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        idle_device_uses_no_cpu,
        vanishing_peers_leave_nothing_behind,
        needs_no_locked_memory_and_few_descriptors,
        holds_only_what_vanishes_with_it,
        killed_process_leaves_no_file.as_root(),
        opens_only_unix_sockets,
    );
}

fn idle_device_uses_no_cpu(device: &Device) -> Result<()> {
    /// Three leases, so that a timer which renews one would show.
    const WATCH: Duration = Duration::from_millis(1500);
    const LEASE_AND_MORE: Duration = Duration::from_millis(700);
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        greet(line, &mut end)?;
        thread::sleep(LEASE_AND_MORE);
        await_idle_device(WATCH)?;
        line.meet()?;
        greet(line, &mut end)
    })
}

/// Connects, works, and waits to be killed or told to end.
fn work_and_wait(line: &mut Line, device: &Device) -> Result<()> {
    let mut end: Safe = line.connect(device, &steady())?;
    greet(line, &mut end)?;
    line.hear().map(drop)
}

fn vanishing_peers_leave_nothing_behind(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let visit = |round: u32| {
        let mut peer = Peer::start(|line| work_and_wait(line, device))?;
        let mut end = Safe::new(pd.clone(), &steady())?;
        peer.join(&end.qp)?;
        greet(&mut peer, &mut end)?;
        // Either side may be the first to go.
        let _kept = round.is_multiple_of(2).then_some(end);
        if round % 4 < 2 {
            peer.kill()
        } else {
            peer.tell(&[])?;
            peer.finish()
        }
    };
    assert_flat(4, 16, visit)
}

fn needs_no_locked_memory_and_few_descriptors(device: &Device) -> Result<()> {
    const REGISTRATIONS: u64 = 2000;
    in_both(|line| {
        // Root may lock memory whatever the limit.
        drop_privileges()?;
        setrlimit(Resource::RLIMIT_MEMLOCK, 0, 0)?;
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64)?;
        let mut end: Safe = line.connect(device, &steady())?;
        let mut regions = Vec::new();
        for number in 1..=REGISTRATIONS {
            let region = regions.push_mut(end.pd().region(8, Access::REMOTE_WRITE)?);
            line.offer(region.remote()?)?;
            end.post_inline(number, Op::Write(line.offered()?), &number.to_ne_bytes())?;
            end.succeeds(number);
        }
        line.meet()?;
        for (number, region) in (1..).zip(regions) {
            assert_eq!(region.load(0)?, number);
            // In step, so that neither process has long to wait for the other's end.
            line.meet()?;
        }
        Ok(())
    })
}

/// The names of all that a process has open or mapped.
fn holdings(pid: Pid) -> Result<BTreeSet<String>> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    Ok(descriptors(pid)?.into_iter().map(|(_, name)| name).chain(mapped).collect())
}

/// The addresses of those of `holdings` that are bound Unix sockets. Abstract ones start with `@`.
fn socket_addresses(holdings: &BTreeSet<String>) -> Result<Vec<String>> {
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix")?).into_owned();
    let address = |line: &str| {
        let mut fields = line.split_whitespace().skip(6);
        let name = format!("socket:[{}]", fields.next()?);
        fields.next().filter(|_| holdings.contains(&name)).map(str::to_owned)
    };
    Ok(table.lines().filter_map(address).collect())
}

fn holds_only_what_vanishes_with_it(device: &Device) -> Result<()> {
    let mut peer = Peer::start(|line| {
        line.meet()?;
        work_and_wait(line, device)
    })?;
    peer.hear()?;
    let before = holdings(peer.pid())?;
    peer.tell(&[])?;
    let mut end: Safe = peer.connect(device, &steady())?;
    greet(&mut peer, &mut end)?;

    let added = &holdings(peer.pid())? - &before;
    assert!(added.iter().any(|name| name.starts_with(MEMORY_FILE)), "{added:?}");
    for name in &added {
        let kinds = [MEMORY_FILE, "socket:", "anon_inode:", "pidfd:"];
        assert!(kinds.iter().any(|kind| name.starts_with(kind)), "it holds {name}");
    }
    // The table may skip a line when other processes change it.
    eventually("its sockets are listed", || {
        let addresses = socket_addresses(&added)?;
        assert!(addresses.iter().all(|address| address.starts_with('@')), "{addresses:?}");
        Ok(!addresses.is_empty())
    })?;
    peer.kill()?;
    eventually("its sockets are gone", || Ok(socket_addresses(&added)?.is_empty()))
}

fn killed_process_leaves_no_file(device: &Device) -> Result<()> {
    const NONE: Option<&str> = None;
    let mut folders = vec!["/dev/shm", "/tmp", "/run"];
    folders.retain(|folder| fs::exists(folder).is_ok_and(|exists| exists));
    if is_first() {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        for folder in &folders {
            mount(Some("tmpfs"), *folder, Some("tmpfs"), MsFlags::empty(), NONE)?;
        }
    }
    let mut peer = Peer::start(|line| work_and_wait(line, device))?;
    let mut end: Safe = peer.connect(device, &steady())?;
    greet(&mut peer, &mut end)?;
    peer.kill()?;
    for folder in folders {
        let files: Vec<_> = fs::read_dir(folder)?.collect();
        assert!(files.is_empty(), "{files:?}");
    }
    Ok(())
}

fn opens_only_unix_sockets(device: &Device) -> Result<()> {
    in_both(|line| {
        let unix = libc::AF_UNIX as u64;
        let other = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, unix)?;
        filter(libc::SYS_socket, vec![SeccompRule::new(vec![other])?], SeccompAction::KillProcess)?;
        let mut end: Safe = line.connect(device, &steady())?;
        greet(line, &mut end)
    })
}
