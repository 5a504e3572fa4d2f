//! The faults of test devices.

use crate::counter::live_bytes;
use crate::observe::{eventually, memory_files};
use crate::peer::{hasty, steady};
use nix::unistd::Pid;
use rdma_verbs::testing::{Limits, Network, TestDevice};
use rdma_verbs::{Device, Error, ErrorKind, PortState, QpState, Status};
use rdma_verbs_tests::*;
use std::thread;
use std::time::{Duration, Instant};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        exactly_the_nth_request_fails,
        every_allocation_can_fail_and_leaks_nothing,
        stalled_request_keeps_its_buffer,
        placement_is_delayed,
        port_that_stays_down_fails_requests,
        port_that_comes_back_lets_them_go_on,
    );
}

/// Two devices of one network, and a connected end on each.
fn two_devices(setup: &Setup) -> Result<([TestDevice; 2], Safe, Safe)> {
    let network = Network::new();
    let devices = [network.add_device(Limits::default())?, network.add_device(Limits::default())?];
    let (a, b) = (Safe::open(&devices[0], setup)?, Safe::open(&devices[1], setup)?);
    connect(&a.qp, &b.qp)?;
    Ok((devices, a, b))
}

fn exactly_the_nth_request_fails(_: &Device) -> Result<()> {
    const COUNT: u64 = 6;
    for nth in (0..=COUNT + 1).chain(0..=COUNT + 1) {
        let ([device, _], mut a, mut b) = two_devices(&steady())?;
        // Earlier requests do not count, and nor do those of another device.
        exchange(&mut a, &mut b)?;
        device.faults().fail_request(nth, Status::REMOTE_OPERATION);
        exchange(&mut b, &mut a)?;

        let (target, before) =
            (Guarded::blank(b.pd(), COUNT as usize)?, device.faults().requests());
        for id in 1..=COUNT {
            a.post_inline(id, Op::Write(target.target().slice(id - 1..id)?), &[id as u8])?;
        }
        assert_eq!(device.faults().requests(), before + COUNT);
        let good = if nth == 0 { COUNT } else { nth - 1 };
        (1..=good).for_each(|id| _ = a.succeeds(id));
        for id in good + 1..=COUNT {
            assert_eq!(
                a.fails(id),
                if id == nth { Status::REMOTE_OPERATION } else { Status::FLUSHED }
            );
        }
        target.assert_holds(&(1..=good as u8).collect::<Vec<_>>());
        assert_eq!(a.qp.state()?, if good == COUNT { QpState::RTS } else { QpState::ERR });
    }
    Ok(())
}

fn every_allocation_can_fail_and_leaks_nothing(_: &Device) -> Result<()> {
    let device = Network::new().add_device(Limits::default())?;
    let set_up = || {
        let (mut a, mut b) = (Safe::open(&device, &steady())?, Raw::open(&device, &steady())?);
        connect(&a.qp, &b.qp)?;
        let _pool = a.pd().buffer_pool(4, 64)?;
        exchange(&mut a, &mut b)
    };
    Resources::now()?;
    set_up()?;
    let (total, resources, heap) = (device.faults().allocations(), Resources::now()?, live_bytes());
    let mut verbs = Vec::new();
    for nth in 1..=total {
        device.faults().fail_allocation(nth);
        let error: Error = set_up().expect_err("an allocation fails").downcast()?;
        verbs.push(
            assert_error::<()>(Err(error), ErrorKind::Exhausted, &["as the test asked"]).verb(),
        );
        assert_eq!(Resources::now()?, resources, "after allocation {nth} failed");
        assert!(memory_files(Pid::this())?.is_empty());
    }
    verbs.sort_unstable();
    verbs.dedup();
    let expected =
        "alloc_memory alloc_pd create_comp_channel create_cq create_qp open_device reg_mr";
    assert_eq!(verbs.join(" "), expected);
    drop(verbs);

    device.faults().fail_allocation(total + 1);
    set_up()?;
    assert_eq!(live_bytes(), heap);
    Ok(())
}

fn stalled_request_keeps_its_buffer(_: &Device) -> Result<()> {
    let ([device, _], mut a, b) = two_devices(&hasty())?;
    let (mut pool, target) = (a.pd().buffer_pool(1, 8)?, Guarded::holding(b.pd(), &[0; 8])?);
    let mut buffer = pool.take()?;
    buffer.extend_from_slice(b"held up!")?;
    device.faults().stall();
    a.qp.post_write(buffer, target.target(), 1)?;
    // Far longer than its retries would last.
    assert_eq!(a.wait(4 * QUIET), None);
    assert!(pool.take().is_err());
    target.assert_holds(&[0; 8]);

    device.faults().release();
    eventually("it lands without a poll", || Ok(target.load(0)? != 0))?;
    target.assert_holds(b"held up!");
    assert!(pool.take().is_err());
    a.succeeds(1);
    pool.take()?;
    Ok(())
}

fn placement_is_delayed(_: &Device) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(200);
    let ([device, _], mut a, b) = two_devices(&hasty())?;
    let (source, target) =
        (Guarded::holding(a.pd(), b"delayed!")?, Guarded::holding(b.pd(), &[0; 8])?);
    device.faults().delay_placement(DELAY);
    let start = Instant::now();
    a.post(1, Op::Write(target.target()), source.all())?;
    eventually("it lands", || Ok(target.load(0)? != 0))?;
    assert!(start.elapsed() >= DELAY, "it landed after {:?}", start.elapsed());
    a.succeeds(1);
    target.assert_holds(b"delayed!");

    device.faults().delay_placement(Duration::ZERO);
    a.post_inline(2, Op::Write(target.target()), b"at once!")?;
    target.assert_holds(b"at once!");
    Ok(())
}

fn port_state(end: &Safe) -> Result<PortState> {
    Ok(end.pd().context().query_port(1)?.state)
}

fn port_that_stays_down_fails_requests(_: &Device) -> Result<()> {
    for down in [0, 1] {
        let (devices, mut a, b) = two_devices(&hasty())?;
        let target = Guarded::blank(b.pd(), 8)?;
        devices[down].faults().set_port_down(true);
        let states = [port_state(&a)?, port_state(&b)?];
        assert_eq!((states[down], states[1 - down]), (PortState::DOWN, PortState::ACTIVE));
        a.post_inline(1, Op::Write(target.target()), b"lost")?;
        assert_eq!(a.fails(1), Status::RETRY_EXCEEDED);
        target.assert_untouched();
    }
    Ok(())
}

fn port_that_comes_back_lets_them_go_on(_: &Device) -> Result<()> {
    for down in [0, 1] {
        let (devices, mut a, mut b) = two_devices(&steady())?;
        let target = Guarded::blank(b.pd(), 8)?;
        devices[down].faults().set_port_down(true);
        a.post_inline(1, Op::Write(target.target()), b"late")?;
        thread::sleep(QUIET);
        target.assert_untouched();

        devices[down].faults().set_port_down(false);
        assert_eq!([port_state(&a)?, port_state(&b)?], [PortState::ACTIVE; 2]);
        a.succeeds(1);
        target.assert_holds(b"late");
        exchange(&mut b, &mut a)?;
    }
    Ok(())
}
