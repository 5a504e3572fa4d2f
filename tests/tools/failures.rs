//! Pingpongs that must fail: in bounded time, and with the cause.

use crate::impostor::{Impostor, SIZE};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rdma_verbs::{Device, Features, Provider};
use rdma_verbs_tests::programs::{Running, Table, Tool, eventually, run, verbs};
use rdma_verbs_tests::{Result, Suite};
use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;

/// Far more round trips than fit in a case, and a time limit that no case waits for.
const LONG_RUN: &str = "-n 10000000 --timeout 600";

pub fn add(suite: &mut Suite) {
    suite
        .case("tools/failures/beyond_the_device", beyond_the_device)
        .needs(Features::ENDPOINT_CONNECT);
    suite.case("tools/failures/no_server", |device| {
        let mut client = Table::new(device)?.start(Tool::Ours, "--timeout 1 127.0.0.1")?;
        client.wait()?.failed_with("no server answered on \"127.0.0.1\"")
    });
    suite.case("tools/failures/bad_handshake", bad_handshake).needs(Features::ENDPOINT_CONNECT);
    suite
        .case("tools/failures/unequal_settings", unequal_settings)
        .needs(Features::ENDPOINT_CONNECT);
    suite.case("tools/failures/corruption", corruption).needs(Features::ENDPOINT_CONNECT);
    suite.case("tools/failures/ctrl_c", ctrl_c).needs(Features::ENDPOINT_CONNECT);
    suite.case("tools/failures/iwarp_misfits", iwarp_misfits).only(Provider::Siw);
    suite.case("tools/failures/iwarp_bad_handshake", iwarp_bad_handshake).only(Provider::Siw);
    suite.case("tools/failures/c_without_gid", c_without_gid).only(Provider::Rxe);
    suite.case("tools/failures/c_disagrees", c_disagrees).only(Provider::Rxe);
    suite.case("tools/failures/killed_c_peer", killed_c_peer).only(Provider::Rxe);
    suite.case("tools/failures/loopback_server_killed", loopback_server_killed);
    suite.case("tools/failures/loopback_client_killed", loopback_client_killed);
    for (mode, flag) in [("polling", ""), ("events", "-e")] {
        let name = |case| format!("tools/failures/{case}/{mode}");
        suite.case(name("killed_peer"), move |device| killed_peer(device, flag));
        suite
            .case(name("silent_peer"), move |device| silent_peer(device, flag))
            .needs(Features::ENDPOINT_CONNECT);
    }
}

/// A server refuses these before it waits for a client.
fn beyond_the_device(device: &Device) -> Result<()> {
    for (arguments, reason) in [
        ("-i 200", "port is 200"),
        ("-g 999", "GID index 999 is not in use"),
        ("-s 8G", "-s is 8589934592"),
        ("-r 4000000000", "4000000000 receives (-r)"),
    ] {
        Table::new(device)?.start(Tool::Ours, arguments)?.wait()?.failed_with(reason)?;
    }
    Ok(())
}

fn bad_handshake(device: &Device) -> Result<()> {
    let address = Impostor::new(device)?.address()?;
    for (bytes, hang_up, reason) in [
        (&[0x1b; 52][..], true, r#"expected LID:QPN:PSN:GID, but got "\x1b\x1b"#),
        (&address[..9], true, "closed the connection after 9 of 52 bytes"),
        (&address, true, "the peer closed the connection"),
        (&[&address[..], b"what?"].concat(), true, r#"expected "done", but got "what?""#),
        (b"GET /\r\n", false, r#"silent for 1s (see --timeout) after 7 of 52 bytes: "GET /\r\n""#),
    ] {
        let table = Table::new(device)?;
        let mut server = table.serve(Tool::Ours, if hang_up { "" } else { "--timeout 1" })?;
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, table.port))?;
        stream.write_all(bytes)?;
        if hang_up {
            stream.shutdown(Shutdown::Write)?;
        }
        server.wait()?.failed_with(reason)?;
    }
    Ok(())
}

fn unequal_settings(device: &Device) -> Result<()> {
    for (flag, usual) in [("-s", 4096), ("-n", 1000), ("-m", 1024)] {
        let table = Table::new(device)?;
        let mut server = table.serve(Tool::Ours, "")?;
        let mut client = table.start(Tool::Ours, &format!("{flag} 512 127.0.0.1"))?;
        client.wait()?.failed_with(&format!("{flag} is 512 here but {usual} at the peer"))?;
        server.wait()?.failed_with(&format!("{flag} is {usual} here but 512 at the peer"))?;
    }
    Ok(())
}

/// One bit, in the last byte of a message that is neither the first nor the last.
fn corruption(device: &Device) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let table = Table { port: listener.local_addr()?.port(), ..Table::new(device)? };
    let mut client = table.start(Tool::Ours, "-c -n 3 127.0.0.1")?;
    let mut server = Impostor::new(device)?;
    server.accept(&listener)?;
    server.echo(|_| {})?;
    server.echo(|message| message[SIZE - 1] ^= 1)?;
    client.wait()?.failed_with("invalid data in round trip 2: byte 4095 is")
}

fn ctrl_c(device: &Device) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let table = Table { port: listener.local_addr()?.port(), ..Table::new(device)? };
    let mut client = table.start(Tool::Ours, &format!("{LONG_RUN} -e 127.0.0.1"))?;
    let mut server = Impostor::new(device)?;
    server.accept(&listener)?;
    (0..2).try_for_each(|_| server.echo(|_| {}))?;
    // A third message shows that the client has taken the second answer.
    server.receive()?;
    client.signal(Signal::SIGINT)?;
    let ended = client.wait()?;
    assert_eq!(ended.status.signal(), Some(libc::SIGINT), "{ended:#?}");
    assert!(ended.stdout.contains("\n2 iters in ") && ended.stderr.is_empty(), "{ended:#?}");
    Ok(())
}

fn iwarp_misfits(device: &Device) -> Result<()> {
    for (command, reason) in [
        ("pingpong -g 0", "-g is not for"),
        ("pingpong -m 1024", "-m is not for"),
        ("perf atomic lat", "has no atomics"),
        ("perf send lat -I 220", "-I is 220, but the device's limit is 80"),
    ] {
        run(verbs(&format!("{command} --loopback -d {}", device.name()))?)?.failed_with(reason)?;
    }
    let table = Table::new(device)?;
    let mut server = table.serve(Tool::Ours, "")?;
    let mut client = table.start(Tool::Ours, "-d shm0 127.0.0.1")?;
    [&mut server, &mut client]
        .into_iter()
        .try_for_each(|end| end.wait()?.failed_with("only one end's device is iWARP"))
}

/// The client reads every kind of message that this handshake has.
fn iwarp_bad_handshake(device: &Device) -> Result<()> {
    let greeting = &b"verbs pingpong 0001, through the connection manager\0"[..];
    let settings = |size: u64| format!("01:0:01:{size:016x}:{:016x}:0000:0\0", 1000).into_bytes();
    for (parts, reason) in [
        (&[&greeting[..9]][..], "closed the connection after 9 of 52 bytes"),
        (&[&[0x1b; 52]], r#"it sent "\x1b"#),
        (&[greeting, &settings(u64::MAX)], "-s is 4096 here but 18446744073709551615"),
        (&[greeting, &settings(4096), b"CM"], "closed the connection after 2 of 21 bytes"),
        (&[greeting, &settings(4096), &[0xff; 21]], "expected an address to connect to"),
    ] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let table = Table { port: listener.local_addr()?.port(), ..Table::new(device)? };
        let mut client = table.start(Tool::Ours, "127.0.0.1")?;
        let (mut stream, _) = listener.accept()?;
        stream.write_all(&parts.concat())?;
        stream.shutdown(Shutdown::Write)?;
        client.wait()?.failed_with(reason)?;
    }
    Ok(())
}

fn c_without_gid(device: &Device) -> Result<()> {
    let table = Table::new(device)?;
    let advice = format!("needs -g: start it with -g {}", table.gid_index()?);
    let mut server = table.serve(Tool::Ours, "")?;
    let _client = table.start(Tool::CWithoutGid, "127.0.0.1")?;
    server.wait()?.failed_with(&advice)?;

    let table = Table::new(device)?;
    let _server = table.serve(Tool::CWithoutGid, "")?;
    table.start(Tool::Ours, "127.0.0.1")?.wait()?.failed_with(&advice)
}

fn c_disagrees(device: &Device) -> Result<()> {
    for (ours, reason) in [
        ("-c", "byte 0 is 0x7b, not 0x00; an ibv_rc_pingpong client needs -c too"),
        ("-s 8K", "the peer sent 4096 bytes, but -s is 8192 here"),
    ] {
        let table = Table::new(device)?;
        let mut server = table.serve(Tool::Ours, ours)?;
        let _client = table.start(Tool::C, "-e 127.0.0.1")?;
        server.wait()?.failed_with(reason)?;
    }
    Ok(())
}

fn killed_peer(device: &Device, flag: &str) -> Result<()> {
    let table = Table::new(device)?;
    let mut server = table.serve(Tool::Ours, &format!("{LONG_RUN} {flag}"))?;
    let client = table.start(Tool::Ours, &format!("{LONG_RUN} -e 127.0.0.1"))?;
    server.wait_until_playing()?;
    client.signal(Signal::SIGKILL)?;
    server.wait()?.failed_with("the peer left before the end")
}

/// Either a send runs out of retries or the silence is noticed, as the moment decides.
fn killed_c_peer(device: &Device) -> Result<()> {
    let table = Table::new(device)?;
    let server = table.serve(Tool::C, "-e -n 10000000")?;
    let mut client = table.start(Tool::Ours, "-e -n 10000000 --timeout 3 127.0.0.1")?;
    client.wait_until_playing()?;
    server.signal(Signal::SIGKILL)?;
    client.wait()?.failed_with("the peer")
}

/// The server has nothing but receives outstanding, so no completion would ever come.
fn silent_peer(device: &Device, flag: &str) -> Result<()> {
    let (table, client) = (Table::new(device)?, Impostor::new(device)?);
    let mut server = table.serve(Tool::Ours, &format!("--timeout 2 {flag}"))?;
    client.join(table.port)?;
    let ended = server.wait()?;
    assert!(!ended.stderr.contains("handshake"), "{ended:#?}");
    ended.failed_with("the peer was silent for 2s")
}

/// Starts a long run, and gives its server too. Should that be orphaned, this process adopts it.
fn long_loopback(device: &Device) -> Result<(Running, Pid)> {
    prctl::set_child_subreaper(true)?;
    let line = format!("pingpong --loopback -e -d {} {LONG_RUN}", device.name());
    let client = Running::start(verbs(&line)?)?;
    client.wait_until_playing()?;
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", client.pid()))?;
    Ok((client, Pid::from_raw(children.trim().parse()?)))
}

fn loopback_server_killed(device: &Device) -> Result<()> {
    let (mut client, server) = long_loopback(device)?;
    kill(server, Signal::SIGKILL)?;
    client.wait()?.failed_with("the peer left before the end")?;
    assert!(kill(server, None).is_err(), "the server was left behind");
    Ok(())
}

fn loopback_client_killed(device: &Device) -> Result<()> {
    let (mut client, server) = long_loopback(device)?;
    client.signal(Signal::SIGKILL)?;
    client.wait()?;
    eventually("the server to end", || {
        Ok((waitpid(server, Some(WaitPidFlag::WNOHANG))? != WaitStatus::StillAlive).then_some(()))
    })
}
