//! Data that is copied during the post.

use rdma_verbs::{Device, Features, PostError};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite:
        up_to_the_limit_and_no_further,
        is_copied_during_the_post,
        write_with_immediate_data.needs(Features::IMMEDIATE_DATA),
    );
    cases!(suite: list_is_joined, is_no_sink);
}

fn up_to_the_limit_and_no_further<E: End>(device: &Device) -> Result<()> {
    let context = device.open()?;
    for asked in [0, 1, 32, 49, context.capabilities().max_inline_data] {
        let mut setup = Setup::default();
        setup.limits.inline_bytes = asked;
        let (mut a, mut b) = E::pair_on(&context, &setup)?;
        let limit = a.handle().limits().inline_bytes;
        assert!(limit >= asked);
        let bytes = pattern(1, limit as usize + 1);
        let too_long = PostError::InlineTooLong { length: u64::from(limit) + 1, limit };
        assert_eq!(a.post_inline(0, Op::Send, &bytes), Err(too_long));
        for length in [limit, limit / 2, 0, limit] {
            let (message, sink) = (&bytes[..length as usize], Guarded::blank(b.pd(), bytes.len())?);
            b.recv(1, sink.all())?;
            a.post_inline(2, Op::Send, message)?;
            a.succeeds(2);
            assert_eq!(b.succeeds(1).length, message.len());
            sink.assert_holds(message);
        }
    }
    Ok(())
}

fn is_copied_during_the_post<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b, hold) = Hold::pair::<E>(device, &Setup::patient())?;
    let mut scratch = [0; 32];
    // Each is held up, and so is sent after the scratch has changed.
    hold.send(&mut a, 9)?;
    for id in 0..4 {
        scratch.copy_from_slice(&pattern(id, 32));
        a.post_inline(id, Op::Send, &scratch)?;
    }
    std::hint::black_box(&mut scratch).fill(0);
    a.stays_quiet();
    hold.recv(&mut b, 9)?;
    let mut sinks = Vec::new();
    for id in 0..4 {
        b.recv(id, sinks.push_mut(Guarded::blank(b.pd(), 32)?).all())?;
    }
    hold.release();
    a.succeeds(9);
    b.succeeds(9);
    for (id, sink) in (0..).zip(sinks) {
        b.succeeds(id);
        a.succeeds(id);
        sink.assert_holds(&pattern(id, 32));
    }
    Ok(())
}

fn write_with_immediate_data<E: End>(device: &Device) -> Result<()> {
    let (mut a, mut b) = E::pair(device)?;
    let target = Guarded::blank(b.pd(), 64)?;
    b.recv(1, &[])?;
    a.post_inline(2, Op::Write(target.target()), b"plain")?;
    a.post_inline(3, Op::WriteImm(target.target().slice(33..)?, 77), b"announced")?;
    assert_eq!(b.succeeds(1).imm, Some(77));
    target.assert_holds_at(&[(0, b"plain"), (33, b"announced")]);
    Ok(())
}

fn list_is_joined(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair_with(device, &Setup::default().pieces(1))?;
    let limit = a.qp.limits().inline_bytes;
    let bytes = pattern(1, limit as usize);
    // More pieces than a scatter list may have, as only their bytes take room.
    let mut list: Vec<_> = bytes.chunks(3).flat_map(|chunk| [chunk, &[]]).collect();
    let sink = Guarded::blank(b.pd(), bytes.len() + 1)?;
    b.recv(1, sink.all())?;
    a.post_inline_list(2, Op::Send, &list)?;
    a.succeeds(2);
    assert_eq!(b.succeeds(1).length, bytes.len());
    sink.assert_holds(&bytes);

    list.push(b"!");
    let too_long = PostError::InlineTooLong { length: u64::from(limit) + 1, limit };
    assert_eq!(a.post_inline_list(3, Op::Send, &list), Err(too_long));
    Ok(())
}

fn is_no_sink(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let source = Guarded::blank(b.pd(), 8)?;
    assert_eq!(a.post_inline(1, Op::Read(source.target()), &[0; 8]), Err(PostError::ReadOnlySink));
    a.stays_quiet();
    Ok(())
}
