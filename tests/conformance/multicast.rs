//! Datagrams to a group.

use crate::datagram::Station;
use crate::optional::*;
use rdma_verbs::{Device, ErrorKind, Gid};
use rdma_verbs_tests::*;
use std::net::IpAddr;
use std::process;

pub fn add(suite: &mut Suite) {
    for (family, group) in [("ipv4", ipv4_group as fn() -> Gid), ("ipv6", ipv6_group)] {
        let name = format!("multicast/members_and_no_others_receive/{family}");
        suite.case(name, move |device| members_and_no_others_receive(device, group()));
    }
}

/// A group that no other case is in.
fn ipv4_group() -> Gid {
    let [_, a, b, c] = process::id().to_be_bytes();
    IpAddr::from([239, a, b, c]).into()
}

fn ipv6_group() -> Gid {
    let id = process::id();
    IpAddr::from([0xff12, 0, 0, 0, 0, 0, (id >> 16) as u16, id as u16]).into()
}

fn members_and_no_others_receive(device: &Device, group: Gid) -> Result<()> {
    let context = device.open()?;
    // Only a UD queue pair can attach, but a device that lacks multicast says that first.
    let Ok(mut talker) = Station::open(device) else {
        let end = Raw::open(device, &Setup::default())?;
        assert_error(end.qp.attach_multicast(group, 0), ErrorKind::Unsupported, &["multicast"]);
        return Ok(());
    };
    let [mut stayer, mut leaver, mut outsider] =
        [(); 3].map(|()| Station::open(device).expect("one more"));
    supported!(context, MULTICAST, stayer.qp.attach_multicast(group, 0));
    leaver.qp.attach_multicast(group, 0)?;
    leaver.qp.attach_multicast(group, 0)?;
    for station in [&mut stayer, &mut leaver, &mut outsider] {
        (0..2).try_for_each(|_| station.expect(16))?;
    }

    let to_all = talker.qp.multicast_destination(group, 0)?;
    talker.send(b"first", &to_all)?;
    leaver.receives(b"first");
    let sender = stayer.receives(b"first").sender().expect("a datagram has a sender");
    assert_eq!((sender.qp_number, sender.sent_to), (talker.qp.number(), Some(group)));

    leaver.qp.detach_multicast(group, 0)?;
    assert_error(
        leaver.qp.detach_multicast(group, 0),
        ErrorKind::InvalidArgument,
        &["not attached"],
    );
    talker.send(b"second", &to_all)?;
    stayer.receives(b"second");
    // Anything else that these two had got would come before this.
    for station in [&mut leaver, &mut outsider] {
        talker.send(b"direct", &talker.way_to(station)?)?;
        station.receives(b"direct");
    }

    talker.expect(16)?;
    stayer.send(b"reply", &stayer.qp.reply_to(&sender)?)?;
    talker.receives(b"reply");

    // A member that closes leaves its group, or the device would keep it and its receive.
    let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(128)?);
    let mut member = pd.ud_queue_pair(&cq).build()?;
    member.attach_multicast(group, 0)?;
    member.post_recv(pd.buffer(1)?, 7)?;
    drop(member);
    assert_eq!(next_completion(&mut cq).tag(), 7);
    Ok(())
}
