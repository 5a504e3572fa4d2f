//! A forked child can do nothing to its parent's objects.

use rdma_verbs::{Access, Device, ErrorKind, PostError};
use rdma_verbs_tests::*;
use std::process::Command;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: child_is_refused_and_the_parent_goes_on);
    cases!(suite: child_takes_no_completion_or_event, descriptors_close_on_exec);
}

fn child_is_refused_and_the_parent_goes_on<E: End>(device: &Device) -> Result<()> {
    let (mut a, b, hold) = Hold::pair::<E>(device, &Setup::patient())?;
    let bytes = pattern(1, 9000);
    let (source, sink) = (Guarded::holding(a.pd(), &bytes)?, Guarded::blank(b.pd(), 9000)?);
    let target = Guarded::blank(b.pd(), 8)?;
    // In flight across the fork: a send that waits for its receive, and a receive.
    a.post(1, Op::Send, source.all())?;
    a.recv(2, &[])?;

    let inherited = (a, b, source, sink, target);
    let (mut a, mut b, _source, sink, target) = in_forked_child(inherited, |mut inherited| {
        let (a, b, _, sink, target) = &mut inherited;
        assert_eq!(a.post_inline(3, Op::Write(target.target()), b"child"), Err(PostError::Forked));
        assert_eq!(b.recv(4, sink.all()), Err(PostError::Forked));
        let (pd, context) = (a.pd(), a.pd().context());
        for refused in [
            a.handle().abort(),
            a.handle().query().map(drop),
            a.handle().endpoint().map(drop),
            context.alloc_pd().map(drop),
            context.create_cq(1).map(drop),
            pd.region(8, Access::empty()).map(drop),
            E::new(pd.clone(), &Setup::default()).map(drop),
        ] {
            assert_error(refused, ErrorKind::Forked, &["open the device again"]);
        }
        drop(inherited);
        let (mut a, mut b) = E::pair(&for_a_child(device)?)?;
        exchange(&mut a, &mut b)
    })?;

    b.recv(5, sink.all())?;
    hold.release();
    a.succeeds(1);
    b.succeeds(5);
    sink.assert_holds(&bytes);
    b.post(6, Op::Send, &[])?;
    b.succeeds(6);
    a.succeeds(2);
    exchange(&mut a, &mut b)?;
    target.assert_untouched();
    Ok(())
}

fn child_takes_no_completion_or_event(device: &Device) -> Result<()> {
    let (mut safe, mut raw) =
        (Safe::open(device, &Setup::default())?, Raw::open(device, &Setup::default())?);
    connect(&safe.qp, &raw.qp)?;
    safe.qp.post_recv(safe.pd().buffer(16)?, 1)?;
    raw.cq.arm()?;
    raw.post_inline(2, Op::Send, b"for the parent")?;
    drop(safe.cq.wait(PATIENCE)?);

    let (mut safe, mut raw) = in_forked_child((safe, raw), |(mut safe, mut raw)| {
        assert_eq!((safe.cq.poll().count(), raw.cq.poll().count()), (0, 0));
        for refused in [
            safe.cq.wait_one(PATIENCE).map(drop),
            safe.cq.arm().map(drop),
            safe.cq.event_fd().map(drop),
            raw.cq.arm(),
            raw.channel.try_event().map(drop),
            raw.channel.wait_event(PATIENCE).map(drop),
        ] {
            assert_error(refused, ErrorKind::Forked, &[]);
        }
        Ok(())
    })?;

    assert_eq!(next_completion(&mut safe.cq).bytes(), b"for the parent");
    assert_eq!(raw.channel.wait_event(PATIENCE)?, Some(0));
    raw.succeeds(2);

    // With no event to wake it, a child's wait must not sleep either.
    in_forked_child(raw, |raw| {
        assert_error(raw.channel.wait_event(QUIET), ErrorKind::Forked, &[]);
        Ok(())
    })?;
    Ok(())
}

fn descriptors_close_on_exec(device: &Device) -> Result<()> {
    let passed_on = || -> Result<_> {
        let listing = Command::new("ls").arg("/proc/self/fd").output()?;
        anyhow::ensure!(listing.status.success(), "{listing:?}");
        Ok(String::from_utf8(listing.stdout)?)
    };
    let (before, own) = (passed_on()?, Resources::now()?.descriptors);
    let (mut a, mut b) = Safe::pair(device)?;
    exchange(&mut a, &mut b)?;
    a.cq.event_fd()?;
    assert!(Resources::now()?.descriptors > own);
    assert_eq!(passed_on()?, before);
    Ok(())
}
