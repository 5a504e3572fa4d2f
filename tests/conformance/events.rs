//! What a device reports outside its completion queues.

use crate::optional::*;
use nix::poll::{PollFd, PollFlags, poll};
use rdma_verbs::raw::{self, CqOptions};
use rdma_verbs::testing::{Limits, Network};
use rdma_verbs::{
    Context, Device, ErrorKind, EventKind, Gid, PortState, Provider, QueueLimits, Subject,
};
use rdma_verbs_tests::*;
use std::net::{IpAddr, Ipv4Addr};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        interface_goes_down_and_up.only(Provider::Rxe).in_guest(),
        address_changes_the_gid_table.only(Provider::Rxe).in_guest(),
        test_port_goes_down_and_up.only(Provider::Shm),
        overrun_names_the_queue.only(Provider::Rxe),
    );
}

fn is_readable(context: &Context, milliseconds: u16) -> Result<bool> {
    Ok(poll(&mut [PollFd::new(context.event_fd()?, PollFlags::POLLIN)], milliseconds)? == 1)
}

/// Each open context hears of both changes, and no forked child takes the news away.
fn port_goes_down_and_up(device: &Device, set_down: impl Fn(bool) -> Result<()>) -> Result<()> {
    let contexts = [device.open()?, device.open()?];
    for (is_down, kind) in [(true, EventKind::PORT_ERR), (false, EventKind::PORT_ACTIVE)] {
        set_down(is_down)?;
        for context in &contexts {
            assert!(is_readable(context, PATIENCE.as_millis() as u16)?);
            in_forked_child(context, |context| {
                assert_error(context.try_event(), ErrorKind::Forked, &["parent"]);
                Ok(())
            })?;
            assert_eq!(await_event(context, kind), Subject::Port(1));
            let is_active =
                || context.query_port(1).is_ok_and(|port| port.state == PortState::ACTIVE);
            eventually("the port", || (is_active() != is_down).then_some(()));
        }
    }
    let (mut a, mut b) = eventually("a connection", || Safe::pair(device).ok());
    exchange(&mut a, &mut b)
}

fn interface_goes_down_and_up(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    port_goes_down_and_up(&cable.device, |is_down| {
        ip(&format!("link set {} {}", cable.near, if is_down { "down" } else { "up" }))
    })
}

fn test_port_goes_down_and_up(_: &Device) -> Result<()> {
    let device = Network::new().add_device(Limits::default())?;
    port_goes_down_and_up(&device, |is_down| {
        device.faults().set_port_down(is_down);
        Ok(())
    })
}

fn address_changes_the_gid_table(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    let context = cable.device.open()?;
    let address = Ipv4Addr::from_bits(cable.address.to_bits() + 1);
    let gid = Gid::from(IpAddr::from(address));
    for (change, is_listed) in [("add", true), ("delete", false)] {
        while context.try_event()?.is_some() {}
        ip(&format!("address {change} {address}/32 dev {}", cable.near))?;
        // The link-local address may come meanwhile, with an event of its own.
        loop {
            assert_eq!(await_event(&context, EventKind::GID_CHANGE), Subject::Port(1));
            if context.query_gids(1)?.iter().any(|entry| entry.gid == gid) == is_listed {
                break;
            }
        }
    }
    Ok(())
}

fn overrun_names_the_queue(device: &Device) -> Result<()> {
    let mut a = Raw::in_reset(&device.open()?.alloc_pd()?, &Setup::default())?;
    let context = a.pd().context().clone();
    let mut options = CqOptions::default();
    options.token = 77;
    let small = raw::CompletionQueue::create_with(&context, 1, &options)?;
    a.qp = raw::QueuePair::create_rc(&a.pd().clone(), &small, &a.cq, QueueLimits::default())?;
    let b = Raw::open(device, &Setup::default())?;
    connect(&a.qp, &b.qp)?;
    assert!(!is_readable(&context, 0)? && context.try_event()?.is_none());

    let target = Guarded::blank(b.pd(), 1)?;
    (0..=small.capacity())
        .try_for_each(|id| a.post_inline(id.into(), Op::Write(target.target()), b"!"))?;
    assert_eq!(await_event(&context, EventKind::CQ_ERR), Subject::CompletionQueue(77));
    Ok(())
}
