//! Against the kernel's rxe, from the far end of a cable in the guest's `peer` namespace.

use nix::sched::{CloneFlags, setns};
use rdma_verbs::{AckTimeout, Device, ErrorKind, Mtu, Provider};
use rdma_verbs_tests::programs::{Running, Table, Tool, built, system};
use rdma_verbs_tests::*;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::time::Duration;

const BAD_WEATHER: &str = "delay 1ms reorder 3% loss 1% limit 10000";

pub fn add(suite: &mut Suite) {
    cases!(suite: rxe_keeps_the_port_to_itself.only(Provider::Rxe).in_guest());
    suite.case("interop/pingpong/clean", clean_pingpong).only(Provider::Rxe).in_guest();
    suite.case("interop/pingpong/netem", netem_pingpong).only(Provider::Rxe).in_guest();
    for (name, is_bad) in [("clean", false), ("netem", true)] {
        let case = suite.case(format!("interop/rdma/{name}"), move |_| every_operation(is_bad));
        case.only(Provider::Rxe).in_guest();
    }
}

/// Runs `work` with this thread in the namespace `peer`.
pub fn in_peer<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let home = File::open("/proc/thread-self/ns/net")?;
    setns(File::open("/run/netns/peer")?, CloneFlags::CLONE_NEWNET)?;
    let outcome = work();
    setns(home, CloneFlags::CLONE_NEWNET)?;
    outcome
}

/// A cable from an rxe device of the case's own to `peer`.
pub fn cable(is_bad: bool) -> Result<Cable> {
    let cable = Cable::new(Provider::Rxe)?;
    let (far, address) = (&cable.far, Ipv4Addr::from_bits(cable.address.to_bits() + 1));
    // netem reports a lost packet as sent, so rxe sees no failure of its own.
    let spoil = |interface: &str| {
        let line = format!("tc qdisc add dev {interface} root netem {BAD_WEATHER}");
        anyhow::ensure!(!is_bad || system(&line).status()?.success(), "{line}");
        Ok(())
    };
    // A lost ARP packet would cost a second, or fail rxe's connection.
    let neighbour = |ip: Ipv4Addr, owner: &str, seen_from: &str| -> Result<String> {
        let mac = fs::read_to_string(format!("/sys/class/net/{owner}/address"))?;
        Ok(format!("neighbour replace {ip} lladdr {} dev {seen_from}", mac.trim()))
    };
    let near = &cable.near;
    let (out, back) = (neighbour(address, far, near)?, neighbour(cable.address, near, far)?);
    ip(&format!("link set {far} netns peer"))?;
    in_peer(|| {
        ip(&format!("address add {address}/29 dev {far}\nlink set {far} up\n{back}"))?;
        spoil(far)
    })?;
    ip(&out)?;
    spoil(near)?;
    Ok(cable)
}

fn rxe_keeps_the_port_to_itself(_: &Device) -> Result<()> {
    assert_error(Device::find("roce_veth0")?.open(), ErrorKind::AddressInUse, &["rdma_rxe"]);
    Ok(())
}

/// Ours in `peer` on `device`, against the C tool with this GID index. It gives the client and
/// the server.
fn pingpong(
    table: &Table,
    (device, gid): (&str, u32),
    hosts: [&str; 2],
    is_server: bool,
    flags: &str,
) -> Result<[Running; 2]> {
    let (flags, port, transport) = (format!("-c -e -r 8 {flags}"), table.port, table.transport);
    let start = |host: &str| {
        let mut ours = built("verbs")?;
        let line = format!("pingpong --transport {transport} -d {device} -p {port} {flags} {host}");
        ours.args(line.split_whitespace());
        in_peer(|| Running::start(ours))
    };
    let (theirs, mut ours);
    if is_server {
        ours = start("")?;
        table.await_listener(&mut ours)?;
        theirs = table.start(Tool::CWithoutGid, &format!("-g {gid} {flags} {}", hosts[1]))?;
    } else {
        theirs = table.serve(Tool::CWithoutGid, &format!("-g {gid} {flags}"))?;
        ours = start(hosts[0])?;
    }
    Ok(if is_server { [theirs, ours] } else { [ours, theirs] })
}

fn assert_finishes(end: &mut Running) -> Result<()> {
    let output = end.wait()?.succeeded()?;
    assert!(output.contains(" iters in ") && !output.contains("invalid"), "{output}");
    Ok(())
}

fn clean_pingpong(rxe: &Device) -> Result<()> {
    let (ipv4, ipv6) = (("roce_veth1", 1), ("roce_2001:db8::2", 2));
    for (transport, device, is_server, flags) in [
        ("rc", ipv4, false, "-n 20 -s 5003"),
        ("rc", ipv4, true, "-n 3 -s 300000 -m 4096"),
        ("rc", ipv6, true, "-n 20 -s 5003"),
        ("uc", ipv4, false, "-n 20 -s 5003"),
        ("ud", ipv4, true, "-n 20 -s 1000"),
    ] {
        let table = Table { transport, ..Table::new(rxe)? };
        pingpong(&table, device, ["192.0.2.1", "192.0.2.2"], is_server, flags)?
            .iter_mut()
            .try_for_each(assert_finishes)?;
    }
    Ok(())
}

fn netem_pingpong(_: &Device) -> Result<()> {
    let cable = cable(true)?;
    let hosts = [0, 1].map(|step| Ipv4Addr::from_bits(cable.address.to_bits() + step).to_string());
    for is_server in [false, true] {
        let (table, name) = (Table::new(&cable.device)?, format!("roce_{}", cable.far));
        let [mut client, mut server] = pingpong(
            &table,
            (&name, table.gid_index()?),
            [&hosts[0], &hosts[1]],
            is_server,
            "-n 40 -s 5003",
        )?;
        assert_finishes(&mut client)?;
        // The client leaves with the last message, whose acknowledgement the link may lose. Then our
        // server gives up, and the C one tries for ever.
        if is_server {
            let ended = server.wait()?;
            assert!(
                ended.status.success() || ended.stderr.contains("retries exceeded"),
                "{ended:?}"
            );
        } else {
            assert!(!server.output()?.contains("invalid"));
        }
    }
    Ok(())
}

fn every_operation(is_bad: bool) -> Result<()> {
    let cable = cable(is_bad)?;
    let setup = Setup::patient().options(|options| options.mtu = Some(Mtu::BYTES_1024));
    // rxe waits for its timeout after most losses, and never gives up with 7 retries.
    let hasty = setup.clone().options(|options| {
        (options.ack_timeout, options.retries) =
            (AckTimeout::at_least(Duration::from_millis(30)), 7);
    });
    let mut rxe = Safe::open(&cable.device, &hasty)?;
    let mut ours = in_peer(|| {
        let ours = Safe::open(&Device::find(&format!("roce_{}", cable.far))?, &setup)?;
        rdma_verbs_tests::programs::eventually("the carrier", || Ok(ours.qp.endpoint().ok()))?;
        Ok(ours)
    })?;
    let theirs = rxe.qp.endpoint()?;
    let endpoint = in_peer(|| Ok(ours.qp.connect(&theirs).and(ours.qp.endpoint())?))?;
    rxe.qp.connect(&endpoint)?;
    drive(&mut ours, &mut rxe)?;
    drive(&mut rxe, &mut ours)
}

/// Each kind of request from `a` to `b`, several at a time.
fn drive(a: &mut Safe, b: &mut Safe) -> Result<()> {
    let contents =
        [0, 1, 1023, 1024, 1025, 5003, 33_000, 150_001].map(|size| pattern(size as u64, size));
    let all = |end: &Safe, is_full: bool| -> Result<Vec<Guarded>> {
        let make = |bytes: &Vec<u8>| match is_full {
            true => Guarded::holding(end.pd(), bytes),
            false => Guarded::blank(end.pd(), bytes.len()),
        };
        contents.iter().map(make).collect()
    };
    let check = |end: &mut Safe, places: &[Guarded]| {
        (0..contents.len() as u64).for_each(|id| _ = end.succeeds(id));
        places.iter().zip(&contents).for_each(|(place, bytes)| place.assert_holds(bytes));
    };
    let (sources, written, read, received) =
        (all(a, true)?, all(b, false)?, all(a, false)?, all(b, false)?);
    for (id, (source, target)) in (0..).zip(sources.iter().zip(&written)) {
        a.post(id, Op::Write(target.target()), source.all())?;
    }
    check(a, &written);
    for (id, (sink, source)) in (0..).zip(read.iter().zip(&written)) {
        a.post(id, Op::Read(source.target()), sink.all())?;
    }
    check(a, &read);
    // The receives come late, so that the first send meets none.
    for (id, source) in (0..).zip(&sources) {
        a.post(id, Op::SendImm(id as u32), source.all())?;
    }
    a.stays_quiet();
    (0..).zip(&received).try_for_each(|(id, sink)| b.recv(id, sink.all()))?;
    check(a, &received);
    assert!((0..contents.len() as u64).all(|id| b.succeeds(id).imm == Some(id as u32)));

    const ATOMICS: u64 = 60;
    let (counter, results) =
        (Guarded::holding(b.pd(), &[0; 8])?, Guarded::blank(a.pd(), 8 * ATOMICS as usize)?);
    for id in 0..ATOMICS {
        let word = counter.target();
        let operation =
            if id % 3 == 0 { Op::CompareSwap(word, id, id + 1) } else { Op::FetchAdd(word, 1) };
        a.post(id, operation, &[results.slice(8 * id as usize..)?.slice(..8)?])?;
    }
    (0..ATOMICS).for_each(|id| _ = a.succeeds(id));
    results.assert_holds(&(0..ATOMICS).flat_map(u64::to_ne_bytes).collect::<Vec<_>>());
    counter.assert_holds(&ATOMICS.to_ne_bytes());
    Ok(())
}
