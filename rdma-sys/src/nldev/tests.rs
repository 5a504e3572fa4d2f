use std::os::unix::net::UnixDatagram;

use zerocopy::IntoBytes;

use super::abi::{MessageHeader, message};
use super::*;

/// A socket whose peer has already sent these datagrams.
fn answering(datagrams: &[Vec<u8>]) -> (Socket, UnixDatagram) {
    let (ours, kernel) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    for datagram in datagrams {
        kernel.send(datagram).unwrap();
    }
    (Socket { fd: ours.into(), sequence: 0 }, kernel)
}

fn device_reply(sequence: u32, index: u32, name: &str) -> Vec<u8> {
    let name = format!("{name}\0");
    let attributes: [(u16, &[u8]); 5] = [
        (attribute::DEV_INDEX, index.as_bytes()),
        (999, b"newer than us"),
        (attribute::DEV_NAME, name.as_bytes()),
        (attribute::DEV_NODE_TYPE, &[1]),
        (attribute::NODE_GUID, 0xabcd_u64.as_bytes()),
    ];
    wire::request(command::GET, 0, sequence, &attributes)
}

fn node_reply() -> Vec<u8> {
    let attributes: [(u16, &[u8]); 4] = [
        (attribute::UVERBS_DRIVER_ID, 14u32.as_bytes()),
        (attribute::CHARDEV, 0x0120_e7c3_u64.as_bytes()),
        (attribute::CHARDEV_ABI, 2u64.as_bytes()),
        (attribute::CHARDEV_NAME, b"uverbs3\0"),
    ];
    wire::request(command::GET_CHARDEV, 0, 1, &attributes)
}

fn ending(nlmsg_type: u16, code: i32) -> Vec<u8> {
    let header = MessageHeader { nlmsg_len: 20, nlmsg_type, nlmsg_seq: 1, ..Default::default() };
    [header.as_bytes(), code.as_bytes()].concat()
}

#[test]
fn a_dump_spans_datagrams_and_skips_stale_replies() {
    let first = [device_reply(9, 0, "stale"), device_reply(1, 4, "rxe0")].concat();
    let (mut socket, _kernel) =
        answering(&[first, device_reply(1, 5, "siw_a"), ending(message::DONE, 0)]);
    let device =
        |index, name: &str| Device { index, name: name.into(), node_guid: 0xabcd, node_type: 1 };
    assert_eq!(socket.devices(), Ok(vec![device(4, "rxe0"), device(5, "siw_a")]));
}

#[test]
fn a_node_has_its_numbers_decoded() {
    let (mut socket, _kernel) = answering(&[node_reply()]);
    let expected = CharDevice {
        name: "uverbs3".into(),
        major: 231,
        minor: 0x12c3,
        abi_version: 2,
        driver_id: Some(14),
    };
    assert_eq!(socket.uverbs_node(4), Ok(expected));
}

#[test]
fn owners_come_from_nested_entries_and_may_be_hidden() {
    let nest = |attributes: &[(u16, &[u8])]| {
        wire::request(0, 0, 0, attributes).split_off(size_of::<MessageHeader>())
    };
    let visible = nest(&[(attribute::RES_PID, 77u32.as_bytes())]);
    let table = nest(&[(attribute::RES_CTX_ENTRY, &visible), (attribute::RES_CTX_ENTRY, &[])]);
    let reply = wire::request(command::RES_CTX_GET, 0, 1, &[(attribute::RES_CTX, &table)]);
    let (mut socket, _kernel) = answering(&[reply.clone(), reply, ending(message::DONE, 0)]);
    assert_eq!(socket.context_owners(4), Ok(vec![Some(77), None, Some(77), None]));
}

#[test]
fn failures_surface_as_errnos() {
    for (reply, errno) in [
        (ending(message::ERROR, -libc::EPERM), Errno::PERM),
        (ending(message::DONE, -libc::EMSGSIZE), Errno::MSGSIZE),
        (ending(message::ERROR, i32::MIN), Errno::BADMSG),
        (node_reply(), Errno::BADMSG),
        (device_reply(1, 0, "never finished"), Errno::AGAIN),
    ] {
        let (mut socket, _kernel) = answering(&[reply]);
        assert_eq!(socket.devices(), Err(errno));
    }
}

#[test]
fn damaged_replies_never_panic() {
    let mut random = fastrand::Rng::with_seed(0x6e6c_6465);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..20_000 {
        let mut datagram =
            [device_reply(1, 0, "rxe0"), node_reply(), ending(message::DONE, 0)].concat();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..datagram.len());
            datagram[at] = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
        }
        if random.bool() {
            datagram.truncate(random.usize(..datagram.len()));
        }
        let outcome = wire::read_replies(&datagram, 1, |attributes| {
            Device::parse(attributes).map(drop).or(CharDevice::parse(attributes).map(drop))
        });
        match outcome {
            Ok(_) => accepted += 1,
            Err(_) => refused += 1,
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}
