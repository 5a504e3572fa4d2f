//! The programs of ibverbs-utils, rdmacm-utils, perftest and libfabric.

use crate::libraries::Stage;
use anyhow::{Result, ensure};
use nix::unistd::Pid;
use rdma_verbs::cm::Listener;
use rdma_verbs::{Device, Features, Provider};
use rdma_verbs_tests::programs::{Ended, Table, eventually, listens_for_rdma, listens_for_tcp};
use rdma_verbs_tests::{Suite, cases, ipv4_of};

pub fn add(suite: &mut Suite) {
    cases!(suite: devinfo, rping, endpoints, libfabric.only(Provider::Rxe));
    for transport in ["rc", "uc", "ud", "srq"] {
        let case = move |device: &Device| pingpong(device, transport);
        suite.case(format!("debian/pingpong/{transport}"), case).needs(Features::ENDPOINT_CONNECT);
    }
    for operation in ["send", "write", "read", "atomic"] {
        let atomics = if operation == "atomic" { Features::ATOMICS } else { Features::empty() };
        for (measure, has_cm) in [("lat", false), ("bw", true), ("bw", false), ("lat", true)] {
            let (name, needs) = match has_cm {
                true => (format!("debian/ib_{operation}_{measure}/cm"), atomics),
                false => (
                    format!("debian/ib_{operation}_{measure}"),
                    atomics | Features::ENDPOINT_CONNECT,
                ),
            };
            let case = move |device: &Device| perftest(device, operation, measure, has_cm);

            let case = suite.case(name, case).needs(needs);
            // Emulation is slow, so there each program runs in one way only.
            if has_cm == (measure == "lat") {
                case.only(Provider::Shm);
            }
        }
    }
}

/// Starts a server, and runs a client against it once it `listens`. It gives the client's end.
fn play(
    stage: &Stage,
    [server, client]: [&str; 2],
    listens: impl Fn() -> Result<bool>,
) -> Result<Ended> {
    let server = stage.start(server)?;
    eventually("the server to listen", || Ok(listens()?.then_some(())))?;
    let client = stage.run(client);
    if came_early(&client) {
        return client;
    }
    match (client, stage.finish(server)) {
        (Err(client), Err(server)) => Err(client.context(server)),

        (client, server) => server.and(client),
    }
}

/// With `-R`, perftest's server listens only after it has told its client to connect.
fn came_early(client: &Result<Ended>) -> bool {
    client
        .as_ref()
        .is_err_and(|error| error.to_string().contains("Failed to connect RDMA CM events"))
}

fn devinfo(device: &Device) -> Result<()> {
    let ours = Stage::new(device)?.run(&format!("ibv_devinfo -v -d {}", device.name()))?.stdout;
    let attributes = device.open()?.attributes().clone();
    let words = ours.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        format!("hca_id: {} ", device.name()),
        format!("max_qp_wr: {} ", attributes.max_qp_wr),
        format!("max_srq_sge: {} ", attributes.max_srq_sge),
        "state: PORT_ACTIVE (4)".into(),
    ] {
        ensure!(words.contains(&fact), "{fact:?} is not in\n{ours}");
    }
    Ok(())
}

fn pingpong(device: &Device, transport: &str) -> Result<()> {
    let table = Table::new(device)?;
    let (port, gid) = (table.port, table.gid_index()?);
    // RC also goes through the extended calls, and the others sleep on their channel.
    let way = if transport == "rc" { "-N" } else { "-e" };
    let server = format!("ibv_{transport}_pingpong -c -n 20 -r 32 -p {port} -g {gid} {way}");
    let client = format!("{server} 127.0.0.1");
    let ended =
        play(&Stage::new(device)?, [&server, &client], || listens_for_tcp(Pid::this(), port))?;
    ensure!(
        ended.stdout.contains("20 iters in") && !ended.stdout.contains("invalid"),
        "{ended:#?}"
    );
    Ok(())
}

/// The device's address, and a port that is free for its connection manager.
fn cm_address(device: &Device) -> Result<std::net::SocketAddr> {
    Ok(Listener::bind(ipv4_of(device)?)?.local_addr())
}

fn rping(device: &Device) -> Result<()> {
    let address = cm_address(device)?;
    let [server, client] = ["-s", "-c"]
        .map(|role| format!("rping {role} -a {} -p {} -C 3 -v -V", address.ip(), address.port()));
    let ended = play(&Stage::new(device)?, [&server, &client], || {
        listens_for_rdma(device, address.port())
    })?;
    ensure!(ended.stdout.contains("ping data: rdma-ping-2: CDEF"), "{ended:#?}");
    Ok(())
}

/// These two use ids without a channel, and the queues that those make by themselves.
fn endpoints(device: &Device) -> Result<()> {
    let address = cm_address(device)?;
    let [server, client] = ["server", "client"]
        .map(|role| format!("rdma_{role} -s {} -p {}", address.ip(), address.port()));
    let ended = play(&Stage::new(device)?, [&server, &client], || {
        listens_for_rdma(device, address.port())
    })?;
    ensure!(ended.stdout.contains("rdma_client: end 0"), "{ended:#?}");
    Ok(())
}

fn perftest(device: &Device, operation: &str, measure: &str, has_cm: bool) -> Result<()> {
    let table = Table::new(device)?;
    let (host, port, way) = if has_cm {
        let address = cm_address(device)?;
        (address.ip().to_string(), address.port(), "-R".into())
    } else {
        ("127.0.0.1".into(), table.port, format!("-x {}", table.gid_index()?))
    };
    let (size, sizing) = if operation == "atomic" { (8, "") } else { (2048, "-s 2048") };
    let name = device.name();
    let server = format!("ib_{operation}_{measure} -d {name} -F -n 10 {sizing} -p {port} {way}");
    let client = format!("{server} {host}");
    let listens =
        || if has_cm { listens_for_rdma(device, port) } else { listens_for_tcp(Pid::this(), port) };
    let attempt = || play(&Stage::new(device)?, [&server, &client], listens);
    let mut ended = attempt();
    // shm0 waits for the server. The kernel does not, with any library.
    for _ in 0..3 {
        if came_early(&ended) && device.provider() != Some(Provider::Shm) {
            ended = attempt();
        }
    }
    let ended = ended?;
    let is_result = |line: &str| line.split_whitespace().take(2).eq([&*size.to_string(), "10"]);
    ensure!(ended.stdout.lines().any(is_result), "{ended:#?}");
    Ok(())
}

fn libfabric(device: &Device) -> Result<()> {
    let (port, name) = (Table::new(device)?.port, device.name());
    let common = format!("fi_pingpong -p verbs -e msg -d {name} -c -I 5 -S 2048");
    let [server, client] =
        [format!("{common} -B {port}"), format!("{common} -P {port} {}", ipv4_of(device)?.ip())];
    let ended =
        play(&Stage::slow(device)?, [&server, &client], || listens_for_tcp(Pid::this(), port))?;
    let is_result = |line: &str| line.split_whitespace().take(3).eq(["2k", "5", "=5"]);
    ensure!(ended.stdout.lines().any(is_result), "{ended:#?}");
    Ok(())
}
