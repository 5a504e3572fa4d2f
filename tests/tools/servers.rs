//! The examples that listen: `kv` and `transfer`.

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{Running, built, eventually, run};
use rdma_verbs_tests::{Suite, address_of, assert_bytes, is_guest, pattern};
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

pub fn add(suite: &mut Suite) {
    suite.case("tools/examples/transfer", transfer_moves_a_file);
    suite.case("tools/examples/kv", kv_stores_and_outlives_its_clients);
    suite.case("tools/examples/kv_stays_flat", kv_stays_flat).only(Provider::Shm);
}

fn example(name: &str, arguments: &[&str]) -> Result<Command> {
    let mut command = built(&format!("examples/{name}"))?;
    // Or glibc keeps a heap and a stack for each thread that has ended, which looks like a leak.
    command.env("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0");
    command.args(arguments);
    Ok(command)
}

/// Starts an example on a free port of the device's address, and gives the address that it prints.
fn listening(device: &Device, name: &str, verb: &str, rest: &[&str]) -> Result<(Running, String)> {
    let is_shm = device.provider() == Some(Provider::Shm);
    let ip = if is_shm { Ipv4Addr::LOCALHOST.into() } else { address_of(device)? };
    let address = SocketAddr::new(ip, 0).to_string();
    let server = Running::start(example(name, &[&[verb, &address], rest].concat())?)?;
    server.wait_for_output("\n")?;
    let output = server.output()?;
    let address = output.trim().strip_prefix("listening on ").context("no address")?.to_owned();
    Ok((server, address))
}

fn transfer_moves_a_file(device: &Device) -> Result<()> {
    // More pages than one batch takes, where that is quick, and a last page that is not full.
    let pages = if is_guest() { 300 } else { 9000 };
    let bytes = pattern(3, pages * 4096 - 77);
    let folder = tempfile::tempdir()?;
    let [original, copy] = ["original", "copy"].map(|name| folder.path().join(name));
    fs::write(&original, &bytes)?;
    let [original, copy] = [&original, &copy].map(|path| path.to_str().expect("it is UTF-8"));

    let (mut receiver, address) = listening(device, "transfer", "receive", &[copy])?;
    let sent = run(example("transfer", &["send", &address, original])?)?.succeeded()?;
    let received = receiver.wait()?.succeeded()?;
    assert!(sent.contains(&format!("in {pages} pages")), "{sent}");
    assert_eq!(sent.rsplit(' ').next(), received.rsplit(' ').next());
    assert_bytes(&fs::read(copy)?, &bytes);
    Ok(())
}

fn kv(arguments: &[&str]) -> Result<String> {
    run(example("kv", arguments)?)?.succeeded()
}

fn kill_a_crowd(address: &str, clients: &str) -> Result<()> {
    let mut crowd = Running::start(example("kv", &["crowd", address, clients])?)?;
    crowd.wait_for_output("connected")?;
    crowd.signal(Signal::SIGKILL)?;
    crowd.wait().map(drop)
}

fn kv_stores_and_outlives_its_clients(device: &Device) -> Result<()> {
    let (_server, address) = listening(device, "kv", "serve", &[])?;
    kv(&["put", &address, "700", "seven\x1b hundred"])?;
    assert!(kv(&["crowd", &address, "4"])?.contains("4 clients made"));
    kv(&["vanish", &address, "5"])?;
    kill_a_crowd(&address, "4")?;
    assert_eq!(kv(&["get", &address, "700"])?, "seven\\x1b hundred\n");
    assert_eq!(kv(&["get", &address, "701"])?, "\n");
    Ok(())
}

#[derive(Debug)]
struct Footprint {
    descriptors: usize,
    mappings: usize,
    resident_kib: u64,
}

impl Footprint {
    fn of(program: &Running) -> Result<Self> {
        let folder = format!("/proc/{}", program.pid());
        let status = fs::read_to_string(format!("{folder}/status"))?;
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        Ok(Self {
            descriptors: fs::read_dir(format!("{folder}/fd"))?.count(),
            mappings: fs::read_to_string(format!("{folder}/maps"))?.lines().count(),
            resident_kib: resident.context("no VmRSS")?.trim().parse()?,
        })
    }

    /// 32 bytes lost with each of 20,000 clients would be more than this allows. Mappings merge
    /// or not, as their neighbours fall.
    fn is_within(&self, before: &Self) -> bool {
        self.descriptors <= before.descriptors
            && self.mappings <= before.mappings + 8
            && self.resident_kib <= before.resident_kib + 512
    }
}

fn kv_stays_flat(device: &Device) -> Result<()> {
    let (crowd, batch) = if is_guest() { ("20", "20") } else { ("1000", "2000") };
    let (server, address) = listening(device, "kv", "serve", &[])?;
    assert!(kv(&["crowd", &address, crowd])?.contains(&format!("{crowd} clients made")));
    // The first clients touch pages that the later ones use again.
    kv(&["vanish", &address, if is_guest() { "1" } else { "5000" }])?;
    kill_a_crowd(&address, "20")?;
    kv(&["put", &address, "2000", "kept"])?;
    let mut last = Footprint::of(&server)?;
    let before = eventually("the server to settle", || {
        std::thread::sleep(rdma_verbs_tests::QUIET * 4);
        let earlier = std::mem::replace(&mut last, Footprint::of(&server)?);
        Ok((earlier.mappings <= last.mappings && earlier.is_within(&last)).then_some(earlier))
    })?;

    for _ in 0..5 {
        let start = || Running::start(example("kv", &["vanish", &address, batch])?);
        for mut clients in [start()?, start()?] {
            clients.wait()?.succeeded()?;
        }
    }
    kill_a_crowd(&address, "20")?;
    assert_eq!(kv(&["get", &address, "2000"])?, "kept\n");
    let settled = eventually("the server to free its clients", || {
        Ok(Some(Footprint::of(&server)?).filter(|now| now.is_within(&before)))
    });
    let now = Footprint::of(&server)?;
    println!("before: {before:?}\nafter: {now:?}");
    settled.map(drop).with_context(|| format!("it grew from {before:?} to {now:?}"))
}
