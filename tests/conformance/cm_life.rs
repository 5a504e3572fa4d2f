//! How connections end, and what they leave behind.

use crate::cm_ends::*;
use nix::sys::resource::{Resource, setrlimit};
use rdma_verbs::cm::{self, Listener, Refusal};
use rdma_verbs::{Device, ErrorKind, Features, Provider, QueuePair, link};
use rdma_verbs_tests::*;
use std::time::Duration;
use std::{fs, thread};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        either_end_disconnects_or_closes,
        // On roce a killed process sends nothing, and a child cannot have its parent's address.
        killed_peer_is_a_disconnect.except(Provider::Roce),
        forked_child_disturbs_nothing.except(Provider::Roce),
        reset_queue_pairs_connect_again.needs(Features::RESET),
        cycles_leave_nothing_behind,
        thousand_connections_share_few_descriptors.only(Provider::Shm),
        new_listener_takes_over_a_port_in_use_by_old_connections.except(Provider::Rxe).except(Provider::Siw),
        idle_connection_wakes_no_thread.only(Provider::Shm),
        removed_device_ends_everything.only(Provider::Rxe).in_guest(),
        removed_device_ends_everything.only(Provider::Siw).in_guest(),
    );
}

fn either_end_disconnects_or_closes(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    for (client_leaves, by_closing) in [(true, false), (false, false), (true, true), (false, true)]
    {
        let (mut client, mut server) = pair(&listener)?;
        client.0.talk_with(&mut server.0)?;
        let ((mut leaver, left), (mut stayer, stayed)) =
            if client_leaves { (client, server) } else { (server, client) };
        assert!(!is_readable(stayed.descriptor()?, Duration::ZERO)?);
        assert_error(stayed.wait_closed(QUIET), ErrorKind::TimedOut, &["still open"]);
        if by_closing {
            drop(leaver);
        } else {
            left.disconnect();
            leaver.expect_flush()?;
        }
        assert_mentions(left.why_closed().expect("it has closed"), &["this side"]);
        stayer.expect_flush()?;
        assert!(is_readable(stayed.descriptor()?, PATIENCE)?);
        assert_mentions(stayed.why_closed().expect("it has closed"), &["the peer"]);
    }
    Ok(())
}

fn killed_peer_is_a_disconnect(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let (mut hold, release) = std::io::pipe()?;
    let other = Other::start(|| {
        let (mut client, _) = dial(listener.local_addr(), b"")?;
        // A child of its own outlives it, with copies of all that it has open.
        Other::orphan(|| {
            nix::unistd::close(std::os::fd::AsRawFd::as_raw_fd(&release))?;
            Ok(std::io::Read::read(&mut hold, &mut [0]).map(drop)?)
        })?;
        client.say(b"here")?;
        Ok(client)
    })?;
    let (mut server, connection) = answer(&listener, b"")?;
    server.hear(b"here")?;
    drop(other);
    server.expect_flush()?;
    Ok(connection.wait_closed(PATIENCE)?)
}

fn reset_queue_pairs_connect_again(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let ((mut client, mut connection), mut server) = pair(&listener)?;
    for _ in 0..5 {
        client.reset()?;
        assert!(connection.is_closed());
        let again = || Ok(cm::resolve(listener.local_addr())?.connect(&client.qp, b"")?);
        let (new, next) = together(again, || answer(&listener, b""))?;
        std::mem::replace(&mut server, next).0.expect_flush()?;
        // The old connection has no hold on the queue pair any more.
        std::mem::replace(&mut connection, new).disconnect();
        client.talk_with(&mut server.0)?;
    }
    Ok(())
}

fn forked_child_disturbs_nothing(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let (ends, route) = (pair(&listener)?, cm::resolve(listener.local_addr())?);
    let inherited = in_forked_child((listener, ends, route), |(listener, ends, route)| {
        let ((client, connection), _) = &ends;
        connection.disconnect();
        assert_error(listener.try_next(), ErrorKind::Forked, &[]);
        assert_error(route.connect(&client.qp, b""), ErrorKind::Forked, &[]);
        drop((listener, ends));
        let ((mut client, _), (mut server, _)) = pair(&listen(device)?)?;
        client.talk_with(&mut server)
    })?;
    let (listener, ((mut client, connection), (mut server, _)), route) = inherited;
    client.talk_with(&mut server)?;
    assert!(!connection.is_closed());
    let late = Side::new(route.context())?;
    together(|| Ok(route.connect(&late.qp, b"")?), || answer(&listener, b""))?;

    // A child that lives on does not keep the port taken.
    let (address, (mut ready, mut tell)) = (listener.local_addr(), std::io::pipe()?);
    let _other = Other::start(|| Ok(std::io::Write::write_all(&mut tell, &[0])?))?;
    std::io::Read::read_exact(&mut ready, &mut [0])?;
    drop(listener);
    Ok(Listener::bind(address).map(drop)?)
}

fn heap_in_use() -> usize {
    #[allow(unsafe_code)]
    // SAFETY: it only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}

fn cycles_leave_nothing_behind(device: &Device) -> Result<()> {
    let cycles = if is_shm(device) && !fs::exists("/dev/infiniband")? { 1000 } else { 12 };
    let listener = listen(device)?;
    // These keep the context open, so that what it gathers shows.
    let _first = pair(&listener)?;
    let run = |cycles: usize| {
        let visit = |_| dial(listener.local_addr(), b"").map(drop);
        let serve = |_| answer(&listener, b"")?.0.expect_flush();
        together(|| (0..cycles).try_for_each(visit), || (0..cycles).try_for_each(serve))
    };
    run(cycles / 2)?;
    let (descriptors, heap) = (Resources::now()?.descriptors, heap_in_use());
    run(cycles)?;
    // A leak of one small allocation a cycle is more than the slack on shm0.
    soon("all is released", || {
        Ok(Resources::now()?.descriptors <= descriptors && heap_in_use() <= heap + (24 << 10))
    })
}

fn thousand_connections_share_few_descriptors(device: &Device) -> Result<()> {
    let count = if fs::exists("/dev/infiniband")? { 100 } else { 1000 };
    setrlimit(Resource::RLIMIT_NOFILE, 64, 64)?;
    let listener = listen(device)?;
    let build = |context: &rdma_verbs::Context| -> Result<_> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(2 * count)?);
        let qps = (0..count).map(|_| pd.rc_queue_pair(&cq).depth(1).build());
        Ok((qps.collect::<Result<Vec<QueuePair>, _>>()?, cq))
    };
    let other = Other::start(|| {
        let (qps, cq) = build(cm::resolve(listener.local_addr())?.context())?;
        for qp in &qps {
            cm::resolve(listener.local_addr())?.connect(qp, b"")?;
        }
        Ok((qps, cq))
    })?;
    let (qps, _cq) = build(&device.open()?)?;
    let accept = |qp: &QueuePair| listener.next(PATIENCE)?.accept(qp, b"");
    let connections = qps.iter().map(accept).collect::<Result<Vec<_>, _>>()?;
    connections.iter().try_for_each(|connection| connection.wait_established(PATIENCE))?;
    assert!(!connections.iter().any(cm::Connection::is_closed));
    drop(other);
    Ok(connections.iter().try_for_each(|connection| connection.wait_closed(PATIENCE))?)
}

fn new_listener_takes_over_a_port_in_use_by_old_connections(device: &Device) -> Result<()> {
    let old = listen(device)?;
    let (address, ((mut client, _), (mut server, _))) = (old.local_addr(), pair(&old)?);
    drop(old);
    let new = Listener::bind(address)?;
    let ((mut new_client, _), (mut new_server, _)) = pair(&new)?;
    new_client.talk_with(&mut new_server)?;
    drop(new);
    let error = dial(address, b"").err().expect("nobody listens").downcast::<cm::ConnectError>()?;
    assert_eq!(error.refusal(), Some(&Refusal::NoListener));
    client.talk_with(&mut server)
}

fn idle_connection_wakes_no_thread(device: &Device) -> Result<()> {
    let _ends = pair(&listen(device)?)?;
    let mut statuses = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let status = task?.path().join("status");
        if fs::read_to_string(&status).is_ok_and(|text| text.contains("rdma-verbs-cm")) {
            statuses.push(status);
        }
    }
    let [status] = &statuses[..] else { panic!("there are {} such threads", statuses.len()) };
    let activity = || -> Result<Vec<String>> {
        let text = fs::read_to_string(status)?;
        let lines = text.lines().filter(|line| line.contains("ctxt") || line.starts_with("State"));
        Ok(lines.map(String::from).collect())
    };
    soon("the thread stays asleep", || {
        let before = activity()?;
        thread::sleep(Duration::from_secs(1));
        Ok(before[0].contains("sleeping") && activity()? == before)
    })
}

fn removed_device_ends_everything(device: &Device) -> Result<()> {
    let cable = Cable::new(device.provider().expect("it has a provider"))?;
    let listener = Listener::bind((cable.address, 0))?;
    let ((mut client, near), (mut server, far)) = pair(&listener)?;
    client.talk_with(&mut server)?;
    let deletion = link::force_delete(&cable.device)?;
    client.expect_flush()?;
    server.expect_flush()?;
    [&near, &far].iter().try_for_each(|connection| connection.wait_closed(PATIENCE))?;
    assert_error(listener.next(PATIENCE), ErrorKind::NoDevice, &["being removed"]);
    // Neither the listener nor the connections hold the device open.
    drop((client, server));
    Ok(deletion.wait(PATIENCE)?)
}
