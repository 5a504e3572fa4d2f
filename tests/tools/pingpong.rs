//! Pingpongs that succeed.

use rdma_verbs::{Device, Features, Provider};
use rdma_verbs_tests::programs::{Running, Table, Tool, built, run, system, verbs};
use rdma_verbs_tests::{Cable, Result, Suite, ip};
use std::time::Duration;
use std::{fs, io, thread};

pub fn add(suite: &mut Suite) {
    for (mode, flag) in [("polling", ""), ("events", "-e")] {
        for (role, server, client) in
            [("client", Tool::C, Tool::Ours), ("server", Tool::Ours, Tool::C)]
        {
            for (size, iters) in [(1, 20), (5003, 20), (4096, 20), (1 << 20, 2)] {
                let name = format!("tools/pingpong/with_c/{role}/{mode}/{size}");
                let flags = format!("{flag} -r 8 -s {size}");
                let body = move |device: &Device| {
                    with_c(Table::new(device)?, [server, client], &flags, size, iters)
                };
                suite.case(name, body).only(Provider::Rxe);
            }
            // Polling with the defaults, and sleeping with the twin's own flags.
            for (transport, usual, flags, size) in [
                ("uc", 4096, "-e -m 512 -s 5003", 5003),
                ("ud", 1024, "-e -s 4096", 4096),
                ("srq", 4096, "-e -q 3 -r 8 -s 5003", 5003),
            ] {
                let (flags, size) = if flag.is_empty() { ("", usual) } else { (flags, size) };
                let body = move |device: &Device| {
                    with_c(
                        Table { transport, ..Table::new(device)? },
                        [server, client],
                        flags,
                        size,
                        20,
                    )
                };
                let name = format!("tools/pingpong/with_c/{role}/{mode}/{transport}");
                suite.case(name, body).only(Provider::Rxe);
            }
        }
        suite.case(format!("tools/pingpong/loopback/{mode}"), move |device| {
            for (text, size) in [("0", 0), ("0x100", 256), ("257", 257), ("1MiB", 1 << 20)] {
                let name = device.name();
                let line = format!("pingpong --loopback -d {name} {flag} -c -r 1 -n 3 -s {text}");
                addresses(&run(verbs(&line)?)?.succeeded()?, size, 3);
            }
            Ok(())
        });
    }
    for (transport, size, needed) in [
        ("uc", 4096, Features::UNRELIABLE_CONNECTED),
        ("ud", 1024, Features::DATAGRAMS),
        ("srq", 4096, Features::SHARED_RECV_QUEUES),
    ] {
        suite.case(format!("tools/pingpong/loopback/{transport}"), move |device| {
            let line = format!(
                "pingpong --loopback -c -n 40 --transport {transport} -d {}",
                device.name()
            );
            let ended = run(verbs(&line)?)?;
            if !device.open()?.capabilities().features.contains(needed) {
                return ended
                    .failed_with(&format!("needs {needed}, which {:?} lacks", device.name()));
            }
            addresses(&ended.succeeded()?, size, 40);
            Ok(())
        });
    }
    suite.case("tools/pingpong/hosts", hosts);
    for provider in [Provider::Rxe, Provider::Siw] {
        let body = move |_: &Device| ipv6_hosts(provider);
        suite.case("tools/pingpong/ipv6_hosts", body).only(provider).in_guest().alone();
    }
    suite.case("tools/pingpong/client_first", client_first);
    suite.case("tools/pingpong/chosen_gid", chosen_gid).needs(Features::ENDPOINT_CONNECT);
    suite.case("tools/pingpong/one_core", one_core);
    suite.case("tools/pingpong/closed_pipe", closed_pipe);
    suite.case("tools/pingpong/footprint", footprint);
}

/// Checks the lines of a finished run, and gives its local and its remote addresses.
fn addresses(output: &str, size: u64, iters: u64) -> [String; 2] {
    // `ibv_ud_pingpong` has a colon for one of the commas.
    let output = output.replace(": GID", ", GID");
    let lines: Vec<_> = output.lines().collect();
    let [addresses @ .., bytes, rounds] = &lines[..] else { panic!("no results: {output}") };
    let (local, remote) = addresses.split_at(addresses.len() / 2);
    assert!(!local.is_empty() && local.len() == remote.len(), "{output}");
    let figures = |line: &str| -> Vec<String> {
        let is_figure =
            |word: &str| word.split_once('.').is_some_and(|(_, cents)| cents.len() == 2);
        line.split(' ').map(|word| if is_figure(word) { "#" } else { word }.into()).collect()
    };
    let total = 2 * size * iters;
    assert_eq!(figures(bytes).join(" "), format!("{total} bytes in # seconds = # Mbit/sec"));
    assert_eq!(figures(rounds).join(" "), format!("{iters} iters in # seconds = # usec/iter"));
    [(local, "  local address:  "), (remote, "  remote address: ")].map(|(lines, label)| {
        lines.iter().map(|line| line.strip_prefix(label).expect(&output)).collect()
    })
}

/// Waits for both ends, which must have printed each other's addresses. It gives the server's.
fn both_finish(mut server: Running, mut client: Running, size: u64, iters: u64) -> Result<String> {
    let [client_local, client_remote] = addresses(&client.wait()?.succeeded()?, size, iters);
    let [server_local, server_remote] = addresses(&server.wait()?.succeeded()?, size, iters);
    assert_eq!((&client_local, &client_remote), (&server_remote, &server_local));
    Ok(server_local)
}

/// A C server reports invalid data in a further line of its output.
fn with_c(table: Table, tools: [Tool; 2], flags: &str, size: u64, iters: u64) -> Result<()> {
    let arguments = format!("{flags} -c -n {iters}");
    let server = table.serve(tools[0], &arguments)?;
    let client = table.start(tools[1], &format!("{arguments} 127.0.0.1"))?;
    both_finish(server, client, size, iters).map(drop)
}

fn hosts(device: &Device) -> Result<()> {
    for host in ["localhost", "::1", "[::1]"] {
        let table = Table::new(device)?;
        let server = table.serve(Tool::Ours, "-n 2")?;
        both_finish(server, table.start(Tool::Ours, &format!("-n 2 -c {host}"))?, 4096, 2)?;
    }
    Ok(())
}

/// A unique local address and a scoped one, which belong to the device's own interface.
fn ipv6_hosts(provider: Provider) -> Result<()> {
    let cable = Cable::new(provider)?;
    let near = &cable.near;
    ip(&format!(
        "address add fd00:5::1/64 dev {near} nodad\naddress add fe80::5/64 dev {near} nodad"
    ))?;
    for host in ["fd00:5::1".into(), format!("fe80::5%{near}"), format!("[fe80::5%{near}]")] {
        let table = Table::new(&cable.device)?;
        let server = table.serve(Tool::Ours, "-n 2")?;
        let address =
            both_finish(server, table.start(Tool::Ours, &format!("-n 2 -c {host}"))?, 4096, 2)?;
        assert!(address.contains("fd00:5::1") || host.contains('%'), "{address}");
    }
    Ok(())
}

fn client_first(device: &Device) -> Result<()> {
    let table = Table::new(device)?;
    let client = table.start(Tool::Ours, "-n 2 --timeout 60 127.0.0.1")?;
    thread::sleep(Duration::from_secs(1));
    both_finish(table.start(Tool::Ours, "-n 2")?, client, 4096, 2).map(drop)
}

/// Whichever GID the client is told to use, the server finds one to match.
fn chosen_gid(device: &Device) -> Result<()> {
    for entry in device.open()?.query_gids(1)? {
        let table = Table::new(device)?;
        let server = table.serve(Tool::Ours, "-n 2")?;
        let client = table.start(Tool::Ours, &format!("-n 2 -g {} 127.0.0.1", entry.index))?;
        let address = both_finish(server, client, 4096, 2)?;
        assert!(address.ends_with(&format!("GID {}", entry.gid)), "{address}");
    }
    Ok(())
}

fn one_core(device: &Device) -> Result<()> {
    let mut pinned = system("taskset -c 0");
    pinned.arg(built("verbs")?.get_program());
    pinned.args(["pingpong", "--loopback", "-n", "100", "-d", device.name()]);
    addresses(&run(pinned)?.succeeded()?, 4096, 100);
    Ok(())
}

fn closed_pipe(device: &Device) -> Result<()> {
    let (_, closed) = io::pipe()?;
    let mut command = verbs(&format!("pingpong --loopback -d {}", device.name()))?;
    let output = command.stdout(closed).output()?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(())
}

/// With 500 receives of 1 MiB posted, little is pinned, and none of rdma-core is loaded.
fn footprint(device: &Device) -> Result<()> {
    let server = Table::new(device)?.serve(Tool::Ours, "-s 1MiB -r 500")?;
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", server.pid()));
    let status = read("status")?;
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")).expect(&status);
    assert!(pinned.trim_end_matches("kB").trim().parse::<u64>()? <= 2048, "{pinned}");

    let mut ldd = system("ldd");
    ldd.arg(built("verbs")?.get_program());
    for libraries in [read("maps")?, run(ldd)?.succeeded()?] {
        assert!(libraries.contains("libc.so") && !libraries.contains("libibverbs"), "{libraries}");
    }
    Ok(())
}
