//! `verbs ping`, with itself and with `rping`.

use rdma_verbs::cm::{self, Listener};
use rdma_verbs::{Device, Inline, Provider};
use rdma_verbs_tests::programs::{Running, eventually, listens_for_rdma, run, system, verbs};
use rdma_verbs_tests::{PATIENCE, Result, Suite, ipv4_of};
use std::net::SocketAddr;
use std::process::Command;

pub fn add(suite: &mut Suite) {
    for provider in [Provider::Rxe, Provider::Siw] {
        suite.case("tools/ping/with_c/client", |device| play(device, rping, ours)).only(provider);
        suite.case("tools/ping/with_c/server", |device| play(device, ours, rping)).only(provider);
    }
    suite.case("tools/ping/with_itself", |device| play(device, ours, ours)).only(Provider::Shm);
    suite.case("tools/ping/persistent", persistent).only(Provider::Shm);
}

type Program = fn(&str) -> Result<Command>;

fn ours(arguments: &str) -> Result<Command> {
    verbs(&format!("ping {arguments}"))
}

fn rping(arguments: &str) -> Result<Command> {
    Ok(system(&format!("rping {arguments}")))
}

/// Starts a server on a free port. It gives the address, and the arguments that name it.
fn serve(device: &Device, server: Program, flags: &str) -> Result<(Running, SocketAddr, String)> {
    let address = Listener::bind(ipv4_of(device)?)?.local_addr();
    let place = format!("-a {} -p {}", address.ip(), address.port());
    let running = Running::start(server(&format!("-s {place} {flags}"))?)?;
    eventually("the server to listen", || {
        Ok(listens_for_rdma(device, address.port())?.then_some(()))
    })?;
    Ok((running, address, place))
}

/// Both programs print the text of each round, so either's is checked against the other's.
fn play(device: &Device, server: Program, client: Program) -> Result<()> {
    let (mut server, _, place) = serve(device, server, "-v -V -S 5003")?;
    let client = run(client(&format!("-c {place} -v -V -S 5003 -C 3"))?)?;
    assert!(client.status.success(), "{client:#?}");
    let server = server.wait()?;
    assert!(server.status.success(), "{server:#?}");
    let texts = |output: &str, label: &str| -> Vec<String> {
        output.lines().filter_map(|line| Some(line.strip_prefix(label)?.into())).collect()
    };
    let sent = texts(&client.stdout, "ping data: ");
    assert_eq!(sent, texts(&server.stdout, "server ping data: "));
    assert_eq!(sent.iter().map(String::len).collect::<Vec<_>>(), [5002; 3]);
    assert!(sent[2].starts_with("rdma-ping-2: CDEF") && sent[2].contains("xyzABC"), "{}", sent[2]);
    Ok(())
}

fn persistent(device: &Device) -> Result<()> {
    let (server, address, place) = serve(device, ours, "-P")?;
    let route = cm::resolve(address)?;
    let (pd, cq) = (route.context().alloc_pd()?, route.context().create_cq(128)?);
    let mut qp = pd.rc_queue_pair(&cq).build()?;
    let connection = route.connect(&qp, b"")?;
    // Others are served while this client is silent.
    for size in ["26", "65535"] {
        run(ours(&format!("-c {place} -V -q -C 2 -S {size} -I 127.0.0.1"))?)?.succeeded()?;
    }
    let four_gibibytes = u128::from(u32::MAX).to_be_bytes();
    qp.post_send(Inline(&four_gibibytes), 0)?;
    connection.wait_closed(PATIENCE)?;
    run(ours(&format!("-c {place} -V -C 1"))?)?.succeeded()?;
    drop(server);
    run(ours(&format!("-c {place} -C 1"))?)?.failed_with("nobody listens")
}
