//! No messages make the connection manager of `shm0` panic, as a server or as a client.

use crate::input::damaged;
use crate::mocks::shm::{call, listen, receive};
use rdma_verbs::QpState;
use rdma_verbs::raw::cm::{EventChannel, EventKind, Id, Parameters};
use rustix::net::{self, SendFlags};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::time::Duration;

/// It reaches the length of the private data.
const DAMAGE_BYTES: usize = 96;
const MOST_PRIVATE_DATA: usize = 197;

/// A client that has sent its request to a mock, the mock's line, and that request.
fn client(channel: &EventChannel) -> (Id, OwnedFd, Vec<u8>) {
    let ((mock, port), id) = (listen("port/"), channel.create_id());
    id.resolve_addr(None, (Ipv4Addr::LOCALHOST, port as u16).into(), Duration::MAX).unwrap();
    id.resolve_route(Duration::MAX).unwrap();
    id.connect(&Parameters::default()).unwrap();
    let line = net::accept(mock).unwrap();
    let request = receive(&line);
    (id, line, request)
}

/// Takes every event, answers as `choice` says, and tells whether one was a step forward.
fn attend(channel: &EventChannel, ids: &mut Vec<Id>, choice: u8) -> bool {
    let mut has_advanced = false;
    while let Some(event) = channel.try_event().unwrap() {
        assert!(event.parameters.private_data.len() <= MOST_PRIVATE_DATA);
        assert!(event.parameters.retries <= 7 && event.parameters.rnr_retries <= 7);
        assert_eq!(event.request.is_some(), event.kind == EventKind::CONNECT_REQUEST);
        has_advanced |=
            [EventKind::CONNECT_REQUEST, EventKind::CONNECT_RESPONSE].contains(&event.kind);
        ids.extend(event.request);
        let Some(id) = ids.last() else { continue };
        let _ = id.init_qp_attr(QpState::RTR);
        let _ = match choice % 4 {
            0 => id.accept(&Parameters::default()).or_else(|_| id.establish()),
            1 => id.reject(b"no"),
            2 => id.disconnect(),
            _ => {
                ids.pop();
                continue;
            }
        };
    }
    has_advanced
}

thread_local!(static CHANNEL: EventChannel = EventChannel::new().unwrap());

pub fn check(bytes: &[u8]) -> bool {
    let [role, rest @ ..] = bytes else { return false };
    CHANNEL.with(|channel| {
        let ((id, mut line, request), mut ids) = (client(channel), Vec::new());
        let listener = channel.create_id();
        if role % 2 == 0 {
            ids.push(id);
        } else {
            listener.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            listener.listen(1).unwrap();
            line = call("port/", listener.addresses().unwrap().local.unwrap().port().into());
        }
        let mut is_taken = false;
        for step in rest.chunks(DAMAGE_BYTES).take(8) {
            // It may have hung up.
            let _ = net::send(&line, &damaged(&request, &step[1..]), SendFlags::NOSIGNAL);
            is_taken |= attend(channel, &mut ids, step[0]);
        }
        drop(line);
        attend(channel, &mut ids, *role >> 1);
        is_taken
    })
}
