//! The raw level of connection management, driven as a librdmacm program would.

use crate::cm_ends::*;
use rdma_verbs::raw::cm::{Event, EventChannel, EventKind, Id, IdOption, Parameters, reason};
use rdma_verbs::{AckTimeout, Device, ErrorKind, QpState, Transport};
use rdma_verbs_tests::*;
use std::net::SocketAddr;

pub fn add(suite: &mut Suite) {
    cases!(suite: one_thread_connects_migrates_and_disconnects);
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

    // One listener and one channel serve shm0, whatever else they serve.
    let visitor = resolved(&near, ([127, 0, 0, 1], port).into())?;
    visitor.connect(&Parameters::default())?;
    expect(&far, &listener, EventKind::CONNECT_REQUEST)
        .request
        .expect("it has an id")
        .reject(b"no")?;
    let rejection = expect(&near, &visitor, EventKind::REJECTED);
    assert_eq!(
        (rejection.status, &rejection.parameters.private_data[..]),
        (reason::REFUSED, &b"no"[..])
    );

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
