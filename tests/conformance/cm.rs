//! Making connections by address, and being refused.

use crate::cm_ends::*;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use rdma_verbs::cm::{self, ListenOptions, Listener, Refusal, ResolveOptions};
use rdma_verbs::{AckTimeout, Device, ErrorKind, Provider, QpState, RnrTimer, Transport, testing};
use rdma_verbs_tests::*;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        every_address_connects_and_carries_private_data,
        wildcard_serves_the_device_and_loopback.except(Provider::Roce),
        both_ends_and_their_options_set_the_terms,
        refusals_say_who_refused,
        silent_listener_times_out,
        bad_arguments_are_refused_by_name,
        full_backlog_rejects.except(Provider::Rxe).except(Provider::Siw),
        unusable_addresses_are_explained.only(Provider::Rxe).in_guest(),
    );
}

fn every_address_connects_and_carries_private_data(device: &Device) -> Result<()> {
    let is_iwarp = device.transport() == Transport::IWARP;
    let longest = if is_iwarp { (251, 251) } else { (56, 196) };
    let addresses = addresses_of(device)?;
    assert!(addresses.iter().any(SocketAddr::is_ipv4));
    assert!(
        addresses.iter().any(SocketAddr::is_ipv6) || is_roce(device),
        "only it has one address"
    );
    for (address, (ask, grant)) in addresses.into_iter().zip([longest, (3, 0), (0, 5)]) {
        let (ask, grant) = (pattern(1, ask), pattern(2, grant));
        // A link-local address is of no use until its interface has checked that it is unique.
        soon("the address is ready", || {
            Ok(std::net::UdpSocket::bind(address).is_ok() || is_shm(device))
        })?;
        let listener = Listener::bind(address)?;
        let address = listener.local_addr();
        assert!(address.port() != 0 && listener.try_next()?.is_none());
        assert!(!is_readable(&listener, Duration::ZERO)?);
        let serve = || {
            anyhow::ensure!(is_readable(&listener, PATIENCE)?, "no request came to {address}");
            let request = listener.try_next()?.expect("the descriptor was readable");
            assert!(!is_readable(&listener, Duration::ZERO)?);
            assert_eq!(request.device().name(), device.name());
            assert_carries(device, request.private_data(), &ask, 56);
            // Any context on the device will do.
            let side = Side::new(&device.open()?)?;
            let connection = request.accept(&side.qp, &grant)?;
            connection.wait_established(PATIENCE)?;
            Ok((side, connection))
        };
        let ((mut client, near), (mut server, far)) = together(|| dial(address, &ask), serve)?;
        assert_carries(device, near.private_data(), &grant, 196);
        let plain = |address: SocketAddr| (address.ip(), address.port());
        assert_eq!([near.peer_addr(), far.local_addr()].map(plain), [plain(address); 2]);
        assert_eq!(plain(far.peer_addr()), plain(near.local_addr()));
        client.talk_with(&mut server)?;
    }
    Ok(())
}

fn wildcard_serves_the_device_and_loopback(device: &Device) -> Result<()> {
    let (listener, own) = (Listener::bind("0.0.0.0:0")?, ipv4_of(device)?.ip());
    let port = listener.local_addr().port();
    let hosts = [(own, device.name()), (Ipv4Addr::LOCALHOST.into(), "shm0")];
    for (host, name) in hosts.into_iter().chain([(listener.local_addr().ip(), "shm0")]) {
        let ((mut client, _), (mut server, _)) =
            together(|| dial((host, port).into(), b""), || answer(&listener, b""))?;
        assert_eq!(server.qp.pd().context().device().name(), name);
        client.talk_with(&mut server)?;
    }
    let taken = Listener::bind((own, port));
    assert_error(taken, ErrorKind::AddressInUse, &[&format!("port {port} is in use")]);
    drop(listener);

    // The same port again, for this machine's processes only.
    let listener = Listener::bind(("localhost", port))?;
    let ((mut client, _), (mut server, _)) = pair(&listener)?;
    client.talk_with(&mut server)?;
    if !is_shm(device) {
        let route = cm::resolve((own, port))?;
        let side = Side::new(route.context())?;
        let refused = route.connect(&side.qp, b"").unwrap_err();
        assert_eq!(refused.refusal(), Some(&Refusal::NoListener), "{refused}");

        let (mut listening, mut resolving) = (ListenOptions::default(), ResolveOptions::default());
        (listening.device, resolving.device) = (Some("shm0".into()), Some("shm0".into()));
        let listener = Listener::bind_with((own, 0), &listening)?;
        let route = cm::resolve_with(listener.local_addr(), &resolving)?;
        assert_eq!(route.device().name(), "shm0");
        let side = Side::new(route.context())?;
        together(|| Ok(route.connect(&side.qp, b"")?), || answer(&listener, b""))?;
    }
    Ok(())
}

fn both_ends_and_their_options_set_the_terms(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let route = cm::resolve(listener.local_addr())?;
    let (timeout, timer) = (AckTimeout::at_least(PATIENCE), RnrTimer::at_least(QUIET));
    let mut client = Side::with(route.context(), |options| {
        (options.ack_timeout, options.rnr_timer, options.retries) = (timeout, timer, 3);
    })?;
    let serve = || {
        let request = listener.next(PATIENCE)?;
        // The context is shared, so one protection domain can serve both.
        let cq = request.context().create_cq(128)?;
        client.qp.pd().rc_queue_pair(&cq).build()?;
        let side = Side::with(request.context(), |options| options.read_depth = Some(2))?;
        request.accept(&side.qp, b"")?;
        Ok(side)
    };
    let handle = rdma_verbs::QueuePairHandle::clone(&client.qp);
    let (_, mut server) = together(|| Ok(route.connect(&handle, b"")?), serve)?;
    let (near, far) = (client.qp.query()?, server.qp.query()?);
    assert_eq!(far.initiator_depth, Some(2));
    // siw has no timers, and serves as many reads as the client asks for.
    if device.transport() != Transport::IWARP {
        assert_eq!(near.initiator_depth, Some(2));
        assert_eq!((near.ack_timeout, near.rnr_timer), (Some(timeout), Some(timer)));
        assert_eq!((near.retries, far.retries, far.rnr_retries), (Some(3), Some(6), Some(6)));
        assert_eq!(far.rnr_timer, Some(rdma_verbs::ConnectOptions::default().rnr_timer));
        assert_eq!(near.path_mtu, far.path_mtu);
    }
    client.talk_with(&mut server)
}

fn refusals_say_who_refused(device: &Device) -> Result<()> {
    let refused = |address: SocketAddr| -> Result<_> {
        let route = cm::resolve(address)?;
        let side = Side::new(route.context())?;
        let error = route.connect(&side.qp, b"").expect_err("it must be refused");
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        Ok((side, error))
    };
    let rejected = |(mut side, error): (Side, cm::ConnectError), sent: &[u8]| {
        assert_mentions(&error, &["refused the connection"]);
        let Some(Refusal::Rejected { private_data }) = error.refusal() else { panic!("{error}") };
        assert_carries(device, private_data, sent, 148);
        side.expect_flush()
    };
    let listener = listen(device)?;
    let (address, why) = (listener.local_addr(), pattern(3, 148));
    let reject = || Ok(listener.next(PATIENCE)?.reject(&why)?);
    rejected(together(|| refused(address), reject)?.0, &why)?;
    rejected(together(|| refused(address), || Ok(listener.next(PATIENCE).map(drop)?))?.0, b"")?;

    // A connection outlives its listener, and a request that still waits does not.
    let ((mut client, _), (mut server, _)) = pair(&listener)?;
    let close = move || is_readable(listener, PATIENCE);
    rejected(together(|| refused(address), close)?.0, b"")?;
    client.talk_with(&mut server)?;

    let (mut side, error) = refused(address)?;
    assert_mentions(&error, &["nobody listens", &address.to_string()]);
    assert_eq!((error.refusal(), side.qp.state()?), (Some(&Refusal::NoListener), QpState::INIT));
    let listener = Listener::bind(address)?;
    let again = || Ok(cm::resolve(address)?.connect(&side.qp, b"")?);
    let (_, (mut server, _)) = together(again, || answer(&listener, b""))?;
    side.talk_with(&mut server)
}

fn silent_listener_times_out(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    assert_error(listener.next(QUIET), ErrorKind::TimedOut, &["no request"]);
    let mut options = ResolveOptions::default();
    options.timeout = Duration::from_secs(1);
    let mut route = None;
    soon("a busy machine resolves in time", || {
        route = cm::resolve_with(listener.local_addr(), &options).ok();
        Ok(route.is_some())
    })?;
    let route = route.expect("it has been resolved");
    let mut client = Side::new(route.context())?;
    assert_error(route.connect(&client.qp, b""), ErrorKind::TimedOut, &["has not answered", "1s"]);
    client.expect_flush()?;
    drop(client);

    // Accepting a client that has given up is no error, and holds nobody up.
    let (mut server, connection) = answer(&listener, b"")?;
    server.expect_flush()?;
    connection.wait_closed(PATIENCE)?;
    let ((mut client, _), (mut server, _)) = pair(&listener)?;
    client.talk_with(&mut server)
}

fn full_backlog_rejects(device: &Device) -> Result<()> {
    let mut options = ListenOptions::default();
    options.backlog = 1;
    let listener = Listener::bind_with(ipv4_of(device)?, &options)?;
    let serve = || {
        assert!(is_readable(&listener, PATIENCE)?);
        let surplus = dial(listener.local_addr(), b"second").err().expect("there is no room");
        assert_mentions(surplus, &["refused the connection"]);
        answer(&listener, b"")
    };
    let (_, (_, connection)) = together(|| dial(listener.local_addr(), b"first"), serve)?;
    assert_carries(device, connection.private_data(), b"first", 56);
    Ok(())
}

fn bad_arguments_are_refused_by_name(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let route = || cm::resolve(listener.local_addr());
    let side = Side::new(route()?.context())?;
    let limit = if device.transport() == Transport::IWARP { 251 } else { 56 };
    let phrases = ["private data", &format!("{} is {limit}", device.name())];
    assert_error(
        route()?.connect(&side.qp, &vec![0; limit + 1]),
        ErrorKind::LimitExceeded,
        &phrases,
    );

    let elsewhere = testing::Network::new().add_device(Default::default())?;
    let stranger = Side::new(&elsewhere.open()?)?;
    let names = [elsewhere.name(), device.name()];
    assert_error(route()?.connect(&stranger.qp, b""), ErrorKind::InvalidArgument, &names);

    let ((connected, connection), _server) = pair(&listener)?;
    assert_error(route()?.connect(&connected.qp, b""), ErrorKind::InvalidState, &["RTS"]);
    assert!(!connection.is_closed());

    assert_error(cm::resolve("no port"), ErrorKind::InvalidArgument, &["HOST:PORT"]);
    assert_error(cm::resolve("[fe80::1]:1"), ErrorKind::InvalidArgument, &["%INTERFACE"]);
    let foreign = "203.0.113.1:7471";
    assert_error(Listener::bind(foreign), ErrorKind::InvalidArgument, &["not an address of this"]);
    let mut options = ResolveOptions::default();
    options.device = Some("shm0".into());
    assert_error(cm::resolve_with(foreign, &options), ErrorKind::Unreachable, &["another machine"]);
    Ok(())
}

fn unusable_addresses_are_explained(device: &Device) -> Result<()> {
    in_forked_child((), |()| {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )?;
        mount(Some("none"), "/dev/infiniband", Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
        let remedy = ["rdma_cm", "is missing"];
        assert_error(Listener::bind("0.0.0.0:0"), ErrorKind::NoDevice, &remedy);
        assert_error(cm::resolve("192.0.2.1:1"), ErrorKind::NoDevice, &remedy);
        pair(&Listener::bind("127.0.0.1:0")?).map(drop)
    })?;

    let cable = Cable::new(Provider::Rxe)?;
    let mut options = ResolveOptions::default();
    options.device = Some(device.name().into());
    let elsewhere = cm::resolve_with((cable.address, 1), &options);
    assert_error(elsewhere, ErrorKind::Unreachable, &[cable.device.name(), device.name()]);

    rdma_verbs::link::delete(&cable.device)?;
    let phrases = [&cable.near, "no active RDMA device", "rdma link add"];
    assert_error(cm::resolve((cable.address, 1)), ErrorKind::NoDevice, &phrases);
    assert_error(Listener::bind((cable.address, 0)), ErrorKind::NoDevice, &phrases);
    Ok(())
}
