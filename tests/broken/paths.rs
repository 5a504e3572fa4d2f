//! Faults between two machines. Each is a device of the guest's, and a router lies between them.

use crate::doctor::{Doctor, Finding, Report, shell};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::*;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::thread;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        every_stage_passes,
        crosses_a_router_with_the_smaller_mtu.only(Provider::Rxe).in_guest(),
        path_drops_large_packets.only(Provider::Rxe).in_guest(),
        path_drops_everything.only(Provider::Rxe).in_guest(),
        hop_limit_ends_at_the_router.only(Provider::Rxe).in_guest(),
        router_is_unreachable.only(Provider::Rxe).in_guest(),
        one_end_has_only_ipv6.only(Provider::Rxe).in_guest(),
        only_one_end_is_iwarp.only(Provider::Siw).in_guest(),
        one_end_has_no_device.only(Provider::Shm),
        nobody_comes.only(Provider::Shm),
        peer_is_no_doctor.only(Provider::Shm),
    );
}

fn listener() -> Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

/// The reports of the client, which starts first, and of the server.
fn consult(client: &str, server: &str) -> Result<[Report; 2]> {
    let (doctor, port) = (Doctor::new()?, listener()?.1);
    let mut client = doctor.start(&format!("-p {port} --timeout 60 -d {client} 127.0.0.1"))?;
    let server = doctor.ask(&format!("-p {port} --timeout 60 -d {server} --listen"))?;
    Ok([Report::of(client.wait()?)?, server])
}

/// Checks that both ends name `stage` with `phrases`, and gives the client's finding.
#[track_caller]
fn both_name(reports: [Report; 2], stage: &str, phrases: &[&str]) -> Finding {
    let [client, _] = reports.map(|report| {
        assert_mentions(report.verdict(), &[stage]);
        let fault = report.fault(stage);
        println!("{}", fault.detail);
        assert_mentions(&fault.detail, phrases);
        fault
    });
    client
}

/// Two devices, in two subnets.
struct Routed {
    ends: [Cable; 2],
    router: Namespace,
}

/// The name of a network namespace, which is deleted with this.
struct Namespace(String);

fn gateway(cable: &Cable) -> Ipv4Addr {
    (cable.address.to_bits() + 1).into()
}

impl Routed {
    /// `metrics` go on each end's route.
    fn new(metrics: &str) -> Result<Self> {
        let ends = [Cable::new(Provider::Rxe)?, Cable::new(Provider::Rxe)?];
        let router = own_name("router");
        let (mut outside, mut inside) = (format!("netns add {router}\n"), String::new());
        for (end, other) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            let (Cable { near, far, .. }, gateway, peer) = (end, gateway(end), other.address);
            // Each end takes packets from the other, though both are this machine's addresses.
            fs::write(format!("/proc/sys/net/ipv4/conf/{near}/accept_local"), "1")?;
            outside += &format!(
                "link set {far} netns {router}
                 route add {peer} via {gateway} dev {near} {metrics}\n"
            );
            inside += &format!("ip address add {gateway}/29 dev {far}; ip link set {far} up; ");
        }
        ip(&outside)?;
        let routed = Self { ends, router: Namespace(router) };
        routed.in_router(&format!("{inside} echo 1 >/proc/sys/net/ipv4/ip_forward"))?;
        routed.ends.iter().try_for_each(|end| end.await_port(rdma_verbs::PortState::ACTIVE))?;
        Ok(routed)
    }

    fn in_router(&self, line: &str) -> Result<()> {
        shell(&format!("nsenter --net=/run/netns/{} sh -ec '{line}'", self.router.0))
    }

    fn consult(&self) -> Result<[Report; 2]> {
        consult(self.ends[0].device.name(), self.ends[1].device.name())
    }

    /// What a program gets that sends `length` bytes along the path.
    fn send(&self, length: usize) -> rdma_verbs::Result<usize> {
        let [a, b] = self.ends.each_ref().map(|end| end.device.open());
        let (a, b) = (a?, b?);
        let (mut sends, receives) = (a.create_cq(2)?, b.create_cq(2)?);
        let mut sender = a.alloc_pd()?.rc_queue_pair(&sends).depth(1).build()?;
        let mut receiver = b.alloc_pd()?.rc_queue_pair(&receives).depth(1).build()?;
        receiver.post_recv(receiver.pd().buffer(length)?, 0)?;
        sender.connect(&receiver.endpoint()?)?;
        receiver.connect(&sender.endpoint()?)?;
        sender.post_send(sender.pd().frozen(&vec![7; length], Default::default())?, 0)?;
        Ok(sends.wait_one(PATIENCE)?.result()?)
    }

    /// Checks that the doctor at both ends and the library's error all have `phrases`.
    #[track_caller]
    fn fails_at(&self, stage: &str, length: usize, phrases: &[&str]) -> Result<Finding> {
        // Side by side, as each waits for its retries to run out.
        let (sent, reports) = thread::scope(|scope| {
            let sender = scope.spawn(|| self.send(length));
            let reports = self.consult();
            (sender.join().expect("it does not panic"), reports)
        });
        assert_mentions(sent.expect_err("the library must fail too"), phrases);
        Ok(both_name(reports?, stage, phrases))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = ip(&format!("netns delete {}", self.0));
    }
}

fn every_stage_passes(device: &Device) -> Result<()> {
    let stages = [
        "reach",
        "device",
        "GID match",
        "connect",
        "small packet",
        "full-MTU packet",
        "write",
        "read",
    ];
    for report in consult(device.name(), device.name())? {
        report.assert_healthy();
        assert!(
            report.findings().iter().map(|finding| &finding["check"]).eq(&stages),
            "{report:?}"
        );
    }
    Ok(())
}

fn crosses_a_router_with_the_smaller_mtu(_: &Device) -> Result<()> {
    let routed = Routed::new("")?;
    ip(&format!("link set {} mtu 1500", routed.ends[1].near))?;
    for report in routed.consult()? {
        report.assert_healthy();
        assert_mentions(&report.findings()[3], &["MTU of 1024"]);
    }
    Ok(())
}

fn path_drops_large_packets(_: &Device) -> Result<()> {
    let routed = Routed::new("")?;
    routed.in_router(&format!("ip link set {} mtu 1500", routed.ends[1].far))?;
    let fault = routed.fails_at("full-MTU packet", 4096, &["cannot carry the path MTU"])?;
    assert_mentions(&fault.detail, &["1024 bytes pass and those of 2048 do not"]);
    fault.mend()?;
    assert_eq!(routed.send(4096)?, 4096);
    Ok(())
}

fn path_drops_everything(_: &Device) -> Result<()> {
    let routed = Routed::new("")?;
    routed.in_router("echo 0 >/proc/sys/net/ipv4/ip_forward")?;
    routed.fails_at("small packet", 1, &["firewall", "4791"]).map(drop)
}

fn hop_limit_ends_at_the_router(_: &Device) -> Result<()> {
    Routed::new("hoplimit 1")?
        .fails_at("small packet", 1, &["hop limit lets no packet", "hop limit 1,"])
        .map(drop)
}

fn router_is_unreachable(_: &Device) -> Result<()> {
    let routed = Routed::new("")?;
    let [near, far] = &routed.ends;
    routed.in_router(&format!("ip address flush dev {}", near.far))?;
    let ping = format!("ping {}", far.address);
    routed.fails_at("connect", 1, &["neighbour lookup", &near.near, &ping]).map(drop)
}

fn one_end_has_only_ipv6(_: &Device) -> Result<()> {
    let routed = Routed::new("")?;
    let [v4, v6] = routed.ends.each_ref().map(|end| &end.near);
    fs::write(format!("/proc/sys/net/ipv6/conf/{v4}/disable_ipv6"), "1")?;
    ip(&format!(
        "address delete {}/29 dev {v6}\naddress add 2001:db8:2::1/64 dev {v6} nodad",
        routed.ends[1].address
    ))?;
    let context = routed.ends[1].device.open()?;
    rdma_verbs_tests::programs::eventually("the new GID", || {
        Ok(context.select_gid(1, None).ok().filter(|best| best.gid.to_string() == "2001:db8:2::1"))
    })?;
    let phrases = ["IP version", "2001:db8:2::1", &routed.ends[0].address.to_string()];
    routed.fails_at("GID match", 1, &phrases).map(drop)
}

fn only_one_end_is_iwarp(device: &Device) -> Result<()> {
    both_name(consult(device.name(), "rxe0")?, "GID match", &["only one end's device is iWARP"]);
    Ok(())
}

fn one_end_has_no_device(device: &Device) -> Result<()> {
    let fault = both_name(consult(device.name(), "absent0")?, "device", &["\"absent0\""]);
    assert_mentions(fault.detail, &["at the other end"]);
    Ok(())
}

fn nobody_comes(_: &Device) -> Result<()> {
    let report = Doctor::new()?.ask(&format!("-p {} --timeout 1 127.0.0.1", listener()?.1))?;
    assert_mentions(report.fault("reach").detail, &["no server answered"]);
    let report = Doctor::new()?.ask(&format!("-p {} --listen=1", listener()?.1))?;
    assert_mentions(report.fault("reach").detail, &["no client came"]);
    Ok(())
}

fn peer_is_no_doctor(device: &Device) -> Result<()> {
    let (doctor, (listener, port)) = (Doctor::new()?, listener()?);
    let greeted = |frame: &[u8]| [b"RDOCTOR\x01", frame].concat();
    let full = |start: &[u8]| greeted(&[start, &[0; 1024][start.len()..]].concat());
    for (bytes, stage, phrase) in [
        (b"\x1b[2JHTTP/1.1".to_vec(), "reach", r#"not `verbs doctor`: it began with "\x1b[2J"#),
        (b"RDOC".to_vec(), "reach", "after 4 of 8 bytes"),
        (b"RDOCTOR\x09".to_vec(), "reach", "version 9"),
        (greeted(b"+\0"), "device", "after 2 of 1024 bytes"),
        (full(b"+\xff\xff"), "device", "garbage"),
        (full(b"+\0\x04ERE\x01"), "GID match", "the length is 3 bytes"),
    ] {
        let mut client = doctor.start(&format!("-d {} -p {port} 127.0.0.1", device.name()))?;
        let mut stream = listener.accept()?.0;
        stream.write_all(&bytes)?;
        stream.shutdown(Shutdown::Write)?;
        let _ = stream.read_to_end(&mut Vec::new());
        assert_mentions(Report::of(client.wait()?)?.fault(stage).detail, &[phrase]);
    }
    Ok(())
}
