//! The raw level of connection management, driven as a librdmacm program would.

use crate::cm_ends::*;
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::unistd::{Uid, seteuid};
use rdma_verbs::raw::cm::{Event, EventChannel, EventKind, Id, IdOption, Parameters, reason};
use rdma_verbs::{AckTimeout, Device, ErrorKind, Provider, QpState, Transport};
use rdma_verbs_tests::*;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        one_thread_connects_migrates_and_disconnects,
                a_known_server_may_listen_again_late.only(Provider::Shm),
        other_versions_are_refused.only(Provider::Shm),
        other_users_are_refused.only(Provider::Shm).as_root(),
    );
}

#[track_caller]
fn expect(channel: &EventChannel, id: &Id, kind: EventKind) -> Event {
    let event = channel.wait_event(PATIENCE).expect("the channel works").expect("an event is due");
    assert_eq!((event.key, event.kind), (id.key(), kind), "{event:?}");
    event
}

fn resolved(channel: &EventChannel, address: SocketAddr) -> Result<Id> {
    let id = channel.create_id();
    id.set_option(IdOption::AckTimeout(AckTimeout::at_least(PATIENCE)))?;
    id.set_option(IdOption::TypeOfService(32))?;
    id.resolve_addr(None, address, PATIENCE)?;
    expect(channel, &id, EventKind::ADDR_RESOLVED);
    id.resolve_route(PATIENCE)?;
    expect(channel, &id, EventKind::ROUTE_RESOLVED);
    Ok(id)
}

fn offer(side: &Side) -> Parameters {
    let qp_number = side.qp.number();
    Parameters { qp_number, initiator_depth: 1, responder_depth: 1, retries: 6, ..<_>::default() }
}

fn climb(id: &Id, side: &Side) -> Result<()> {
    let step = |state| side.qp.modify(&id.init_qp_attr(state)?);
    Ok([QpState::INIT, QpState::RTR, QpState::RTS].into_iter().try_for_each(step)?)
}

fn one_thread_connects_migrates_and_disconnects(device: &Device) -> Result<()> {
    let (near, far, later) = (EventChannel::new()?, EventChannel::new()?, EventChannel::new()?);
    let listener = far.create_id();
    assert_error(listener.establish(), ErrorKind::InvalidState, &["resolve an address"]);
    listener.set_option(IdOption::ReuseAddress(true))?;
    listener.set_option(IdOption::FamilyOnly(true))?;
    listener.listen(0)?;
    assert!(listener.device()?.is_none() && far.try_event()?.is_none());
    let port = listener.addresses()?.local.expect("listening binds").port();

    // One listener and one channel serve shm0, whatever else they serve. A roce device on a
    // loopback address takes its place for clients.
    let host = if is_roce(device) { ipv4_of(device)?.ip() } else { [127, 0, 0, 1].into() };
    let visitor = resolved(&near, (host, port).into())?;
    visitor.connect(&Parameters::default())?;
    expect(&far, &listener, EventKind::CONNECT_REQUEST)
        .request
        .expect("it has an id")
        .reject(b"no")?;
    let rejection = expect(&near, &visitor, EventKind::REJECTED);
    assert_eq!(rejection.status, reason::REFUSED);
    let (own, _) = visitor.device()?.expect("it has been resolved");
    assert_eq!(own.name(), if is_roce(device) { device.name() } else { "shm0" });
    assert_carries(own, &rejection.parameters.private_data, b"no", 148);

    let active = resolved(&near, (ipv4_of(device)?.ip(), port).into())?;
    assert_eq!(active.device()?.map(|(own, port)| (own.name(), port)), Some((device.name(), 1)));
    let context = device.open()?;
    let (mut client, mut server) = (Side::new(&context)?, Side::new(&context)?);
    active.connect(&offer(&client))?;
    let passive =
        expect(&far, &listener, EventKind::CONNECT_REQUEST).request.expect("it has an id");
    passive.migrate(&later)?;
    if device.transport() == Transport::IWARP {
        passive.accept(&offer(&server))?;
        expect(&near, &active, EventKind::ESTABLISHED);
    } else {
        climb(&passive, &server)?;
        passive.accept(&offer(&server))?;
        let response = expect(&near, &active, EventKind::CONNECT_RESPONSE);
        assert_eq!(response.parameters.qp_number, server.qp.number());
        climb(&active, &client)?;
        assert_eq!(client.qp.query()?.ack_timeout, Some(AckTimeout::at_least(PATIENCE)));
        active.establish()?;
    }
    expect(&later, &passive, EventKind::ESTABLISHED);
    if device.transport() == Transport::IWARP {
        active.adopt(&client.qp, &offer(&client))?;
        passive.adopt(&server.qp, &offer(&server))?;
    }
    client.talk_with(&mut server)?;

    active.disconnect()?;
    expect(&later, &passive, EventKind::DISCONNECTED);
    passive.disconnect()?;
    expect(&near, &active, EventKind::DISCONNECTED);
    assert!(far.try_event()?.is_none());
    Ok(())
}

/// As perftest's server does with `-R`.
fn a_known_server_may_listen_again_late(_: &Device) -> Result<()> {
    let (near, far, later) = (EventChannel::new()?, EventChannel::new()?, EventChannel::new()?);
    let listen = |address| -> Result<Id> {
        let listener = far.create_id();
        listener.bind(address)?;
        listener.listen(0)?;
        Ok(listener)
    };
    let call = |channel, address| -> Result<Id> {
        let caller = resolved(channel, address)?;
        caller.connect(&Parameters::default())?;
        Ok(caller)
    };
    let listener = listen(([127, 0, 0, 1], 0).into())?;
    let address = listener.addresses()?.local.expect("it is bound");
    let _first = call(&near, address)?;
    let _served = expect(&far, &listener, EventKind::CONNECT_REQUEST);
    drop(listener);

    let in_vain = call(&later, address)?;
    assert_eq!(expect(&later, &in_vain, EventKind::REJECTED).status, reason::NO_LISTENER);

    let _early = call(&later, address)?;
    let listener = listen(address)?;
    programs::eventually("the request to arrive", || {
        assert!(later.try_event()?.is_none());
        Ok(far.try_event()?.filter(|event| event.key == listener.key()))
    })?;
    Ok(())
}

/// A socket of the kind that `shm0` uses, and the name that this user's listener on `port` has.
fn impostor(port: u16) -> Result<(OwnedFd, UnixAddr)> {
    let name = format!("rdma-verbs/{}/0/port/{port}", Uid::current());
    let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::empty(), None)?;
    Ok((socket, UnixAddr::new_abstract(name.as_bytes())?))
}

/// It has the credentials that are in effect now.
fn listen_as_impostor(port: u16) -> Result<OwnedFd> {
    let (mock, name) = impostor(port)?;
    socket::bind(mock.as_raw_fd(), &name)?;
    socket::listen(&mock, Backlog::MAXCONN)?;
    Ok(mock)
}

fn receive(socket: &OwnedFd) -> Result<Vec<u8>> {
    let mut message = vec![0; 1024];
    let length = socket::recv(socket.as_raw_fd(), &mut message, MsgFlags::empty())?;
    message.truncate(length);
    Ok(message)
}

fn other_versions_are_refused(device: &Device) -> Result<()> {
    let listener = listen(device)?;
    let address = listener.local_addr();
    let (caller, name) = impostor(address.port())?;
    socket::connect(caller.as_raw_fd(), &name)?;
    socket::send(caller.as_raw_fd(), &2u32.to_ne_bytes(), MsgFlags::empty())?;
    assert!(receive(&caller)?.starts_with(&1u32.to_ne_bytes()), "the answer has the version");
    assert!(receive(&caller)?.is_empty() && listener.try_next()?.is_none());
    drop((pair(&listener)?, listener));

    let mut mock = None;
    soon("the port is free", || {
        mock = listen_as_impostor(address.port()).ok();
        Ok(mock.is_some())
    })?;
    let answer = || {
        let line = socket::accept(mock.as_ref().expect("it listens").as_raw_fd())?;
        Ok(socket::send(line, &2u32.to_ne_bytes(), MsgFlags::empty())?)
    };
    let (refused, _) = together(|| Ok(dial(address, b"").err()), answer)?;
    assert_mentions(refused.expect("it must be refused"), &["another version"]);
    Ok(())
}

fn other_users_are_refused(device: &Device) -> Result<()> {
    let (listener, vacant) = (listen(device)?, listen(device)?.local_addr());
    let (caller, name) = impostor(listener.local_addr().port())?;
    seteuid(Uid::from_raw(65534))?;
    socket::connect(caller.as_raw_fd(), &name)?;
    let _mock = listen_as_impostor(vacant.port())?;
    seteuid(Uid::current())?;
    assert!(receive(&caller)?.is_empty(), "the listener hangs up");
    assert_mentions(dial(vacant, b"").err().expect("it must be refused"), &["another user"]);
    Ok(())
}
