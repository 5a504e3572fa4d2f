//! Who gets a port, and how it behaves while the program looks away.

use nix::sched::{CloneFlags, unshare};
use rdma_verbs::{Access, Context, Device, Endpoint, ErrorKind, Gid, Mtu, PortState, Provider};
use rdma_verbs_tests::programs::{eventually, run, verbs};
use rdma_verbs_tests::*;
use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        opens_only_when_asked_and_only_that_address,
        variable_lists_devices_and_picks_the_default,
        bad_places_are_named,
        second_process_is_refused,
        wildcard_socket_is_blamed_on_rxe.as_root(),
        ipv6_carries_data_and_the_port_follows_its_interface.as_root(),
        keys_and_numbers_are_scattered,
        idle_port_never_wakes,
        peer_is_served_after_the_polls_stop,
        memory_that_keeps_changing_can_be_read,
        exit_sends_the_last_acknowledgement.leaks(),
        loopback_tools_use_two_addresses.unsanitized(),
    );
}

/// Moves to a new network namespace whose only interface is up.
pub fn isolate() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    ip("link set lo up")
}

fn is_taken(address: Ipv4Addr) -> bool {
    UdpSocket::bind((address, 4791)).is_err()
}

/// Another loopback address of this process's own.
pub fn second_loopback() -> Ipv4Addr {
    Ipv4Addr::from_bits(own_loopback().to_bits() | 1 << 23)
}

fn roce_names() -> Result<Vec<String>> {
    let devices =
        Device::list()?.into_iter().filter(|device| device.provider() == Some(Provider::Roce));
    Ok(devices.map(|device| device.name().into()).collect())
}

fn opens_only_when_asked_and_only_that_address(_: &Device) -> Result<()> {
    ask_for_roce("");
    assert!(roce_names()?.is_empty());
    assert_ne!(Device::find_default()?.provider(), Some(Provider::Roce));
    let device = Device::find(&format!("roce_{}", own_loopback()))?;
    assert!(!is_taken(own_loopback()));
    let contexts = [device.open()?, device.open()?];
    assert!(is_taken(own_loopback()) && !is_taken(second_loopback()));
    drop(contexts);
    assert!(!is_taken(own_loopback()));
    Ok(())
}

fn variable_lists_devices_and_picks_the_default(_: &Device) -> Result<()> {
    let (first, second) = (own_loopback(), second_loopback());
    ask_for_roce(&format!(" {first}, {second},,::ffff:{first}"));
    assert_eq!(roce_names()?, ["roce_lo".into(), format!("roce_{second}")]);
    assert_ne!(Device::find_default()?.name(), "shm0");
    let open = |name: &str| Safe::open(&Device::find(name)?, &Setup::default());
    let (mut a, mut b) = (open("roce_lo")?, open(&format!("roce_{second}"))?);
    assert_eq!(a.pd().context().query_gid(1, 0)?.gid, Gid::from(IpAddr::V4(first)));
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)
}

fn bad_places_are_named(_: &Device) -> Result<()> {
    for (name, phrase) in [
        ("roce_no\x1bsuch", "no interface is named"),
        ("roce_", "no interface is named"),
        ("roce_0.0.0.0", "not an address of this machine"),
        ("roce_203.0.113.77", "not an address of this machine"),
    ] {
        let error = assert_error(Context::open(name), ErrorKind::NoDevice, &[phrase]);
        assert!(!error.to_string().contains('\x1b'));
    }
    ask_for_roce("lo,absent0");
    assert_error(Device::list(), ErrorKind::NoDevice, &["RDMA_VERBS_ROCE", "absent0", "lo"]);
    Ok(())
}

fn second_process_is_refused(device: &Device) -> Result<()> {
    let address = own_loopback().to_string();
    in_forked_child(device.open()?, |_| {
        let phrases = ["another process", &address, "RDMA_VERBS_ROCE"];
        assert_error(device.open(), ErrorKind::AddressInUse, &phrases);
        Ok(())
    })?;
    Ok(())
}

fn wildcard_socket_is_blamed_on_rxe(device: &Device) -> Result<()> {
    isolate()?;
    let _like_rxe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 4791))?;
    assert_error(device.open(), ErrorKind::AddressInUse, &["rdma_rxe", "network namespace"]);
    Ok(())
}

fn ipv6_carries_data_and_the_port_follows_its_interface(_: &Device) -> Result<()> {
    isolate()?;
    ip("link set lo mtu 1500")?;
    let (mut a, mut b) = Safe::pair(&Device::find("roce_::1")?)?;
    let bytes = pattern(1, 100_000);
    let (source, target) =
        (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), bytes.len())?);
    a.post(1, Op::Write(target.target()), source.all())?;
    a.succeeds(1);
    target.assert_holds(&bytes);
    exchange(&mut b, &mut a)?;
    assert_eq!(a.pd().context().query_port(1)?.active_mtu, Mtu::BYTES_1024);
    ip("link set lo down")?;
    assert_eq!(a.pd().context().query_port(1)?.state, PortState::DOWN);
    Ok(())
}

/// Counters, whatever their start, would give one step between neighbours.
fn keys_and_numbers_are_scattered(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let mut made = Vec::new();
    for _ in 0..16 {
        made.push((Safe::new(pd.clone(), &Setup::default())?, Guarded::blank(&pd, 8)?));
    }
    let values: Vec<_> = (made.iter())
        .map(|(end, memory)| {
            let key = memory.target().start().key.0;
            [end.qp.number(), key >> 16, key & 0xffff]
        })
        .collect();
    for field in 0..3 {
        let steps: HashSet<_> =
            values.windows(2).map(|two| two[1][field].wrapping_sub(two[0][field])).collect();
        assert!(steps.len() > 10, "{values:x?}");
    }
    Ok(())
}

/// How often the port's thread has left the CPU, once it has run and taken its name.
fn switches() -> Result<Option<String>> {
    for thread in fs::read_dir("/proc/self/task")? {
        let status = fs::read_to_string(thread?.path().join("status"))?;
        if status.contains("rdma-verbs-roce") {
            let is_telling =
                |line: &&str| line.contains("ctxt_switches") || line.starts_with("State");
            return Ok(Some(status.lines().filter(is_telling).collect()));
        }
    }
    Ok(None)
}

fn spin(end: &mut Safe) {
    assert!((0..1000).all(|_| end.cq.poll().count() == 0));
}

fn idle_port_never_wakes(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    exchange(&mut a, &mut b)?;
    spin(&mut a);
    eventually("the thread to rest", || {
        let Some(before) = switches()? else { return Ok(None) };
        thread::sleep(6 * QUIET);
        Ok((before.contains("sleeping") && switches()? == Some(before)).then_some(()))
    })
}

/// The second write is held back for company, and no poll or wait ever follows.
fn peer_is_served_after_the_polls_stop(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    for round in 0..20 {
        let target = Guarded::blank(b.pd(), 2)?;
        spin(&mut a);
        a.post_inline(1, Op::Write(target.target()), &[round])?;
        a.post_inline(2, Op::Write(target.target().slice(1..)?), &[round])?;
        eventually("the writes", || Ok((target.to_vec() == [round; 2]).then_some(())))?;
        a.succeeds(1);
        a.succeeds(2);
    }
    Ok(())
}

fn memory_that_keeps_changing_can_be_read(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let (source, sink) =
        (b.pd().region(20_000, Access::REMOTE_READ)?, Guarded::blank(a.pd(), 20_000)?);
    let (remote, is_done) = (source.remote()?, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let values =
                [1, 2].into_iter().cycle().take_while(|_| !is_done.load(Ordering::Relaxed));
            values.for_each(|value| source.write(0, &[value; 20_000]).unwrap());
        });
        let read = |id| a.post(id, Op::Read(remote), sink.all()).ok().and(a.wait(PATIENCE));
        let failure = (0..100).map(read).find(|outcome| !matches!(outcome, Some((_, Ok(_)))));
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(failure, None);
    });
    assert!(sink.to_vec().iter().all(|byte| *byte <= 2));
    Ok(())
}

/// The child has been replying, so its acknowledgement waits for a reply that never comes.
fn exit_sends_the_last_acknowledgement(device: &Device) -> Result<()> {
    let meet = |device: &Device, mut stream: &UnixStream| -> Result<Safe> {
        let mut end = Safe::open(device, &Setup::default())?;
        end.recv(1, &[])?;
        let mut bytes = end.qp.endpoint()?.to_bytes();
        stream.write_all(&bytes)?;
        stream.read_exact(&mut bytes)?;
        end.qp.connect(&Endpoint::from_bytes(&bytes)?)?;
        Ok(end)
    };
    let (near, far) = UnixStream::pair()?;
    near.set_read_timeout(Some(PATIENCE))?;
    thread::scope(|scope| {
        let parent = scope.spawn(|| {
            // It takes no lock until the fork is over.
            (&near).read_exact(&mut [0])?;
            let mut end = meet(device, &near)?;
            end.succeeds(1);
            thread::sleep(QUIET);
            end.post(2, Op::Send, &[])?;
            end.succeeds(2);
            Ok(())
        });
        in_forked_child((), |()| {
            (&far).write_all(&[0])?;
            let mut end = meet(&for_a_child(device)?, &far)?;
            end.post(2, Op::Send, &[])?;
            while end.cq.poll().all(|completion| completion.tag() != 1) {}
            std::process::exit(0)
        })?;
        parent.join().expect("it does not panic")
    })
}

fn loopback_tools_use_two_addresses(_: &Device) -> Result<()> {
    for flags in ["", "-e -s 1MiB", "--transport uc", "--transport ud -e", "--transport srq"] {
        let output = run(verbs(&format!("pingpong --loopback -d roce_lo -c -n 20 {flags}"))?)?
            .succeeded()?;
        let addresses: HashSet<_> =
            output.lines().filter_map(|line| line.split("GID ").nth(1)).collect();
        assert!(addresses.len() == 2 && output.contains("20 iters"), "{output}");
    }
    Ok(())
}
