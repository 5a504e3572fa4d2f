//! UC queue pairs: sends and writes that nothing acknowledges.

use crate::optional::*;
use rdma_verbs::raw::QpOptions;
use rdma_verbs::{Device, ErrorKind, Opcode, PostError, QpState, QpType, QueueLimits, Request};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite: raw_sends_and_writes, safe_sends_and_writes, missing_receive_drops_the_send);
}

/// Several packets.
const LENGTH: usize = 10_001;

fn open_raw(device: &Device) -> rdma_verbs::Result<Raw> {
    raw_end(&device.open()?.alloc_pd()?, &QpOptions::new(QpType::UC, QueueLimits::default()))
}

fn raw_sends_and_writes(device: &Device) -> Result<()> {
    let (mut a, mut b) =
        (supported!(device.open()?, UNRELIABLE_CONNECTED, open_raw(device)), open_raw(device)?);
    let reliable = Raw::open(device, &Setup::default())?.qp.endpoint()?;
    assert_error(a.qp.connect(&reliable), ErrorKind::InvalidArgument, &["UC", "RC"]);
    connect(&a.qp, &b.qp)?;

    let bytes = pattern(1, LENGTH);
    let source = Guarded::holding(a.pd(), &bytes)?;
    let (received, written) = (Guarded::blank(b.pd(), LENGTH)?, Guarded::blank(b.pd(), LENGTH)?);
    b.recv(1, received.all())?;
    b.recv(2, &[])?;
    a.post(3, Op::Send, source.all())?;
    a.post(4, Op::WriteImm(written.target(), IMM), source.all())?;
    assert_eq!([3, 4].map(|id| a.succeeds(id).opcode), [Opcode::SEND, Opcode::WRITE]);
    assert_eq!(b.succeeds(1), Report { opcode: Opcode::RECV, length: LENGTH, imm: None });
    let notice = Report { opcode: Opcode::RECV_WRITE_IMM, length: LENGTH, imm: Some(IMM) };
    assert_eq!(b.succeeds(2), notice);
    received.assert_holds(&bytes);
    written.assert_holds(&bytes);

    let refused = a.post(5, Op::Read(written.target()), source.all());
    assert_eq!(refused, Err(PostError::WrongService { qp_type: QpType::UC }));
    Ok(())
}

fn safe_sends_and_writes(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (pd, mut sent, mut arrived) =
        (context.alloc_pd()?, context.create_cq(128)?, context.create_cq(128)?);
    let mut a = supported!(context, UNRELIABLE_CONNECTED, pd.uc_queue_pair(&sent).build());
    let mut b = pd.uc_queue_pair(&arrived).build()?;
    connect(&a, &b)?;

    let (first, second) = (pattern(1, LENGTH), pattern(2, LENGTH));
    let written = Guarded::blank(&pd, LENGTH)?;
    b.post_recv(pd.buffer(LENGTH)?, 1)?;
    a.post_write(buffer_of(&pd, &first)?, written.target(), 2)?;
    a.post(Request::send(buffer_of(&pd, &second)?).with_imm(IMM), 3)?;
    for completion in take_completions(&mut sent, 2) {
        assert_eq!(completion.result()?, LENGTH);
    }
    let message = next_completion(&mut arrived);
    assert_eq!((message.queue_pair(), message.imm()), (b.id(), Some(IMM)));
    assert_bytes(message.bytes(), &second);
    written.assert_holds(&first);
    Ok(())
}

fn missing_receive_drops_the_send(device: &Device) -> Result<()> {
    let (mut a, mut b) =
        (supported!(device.open()?, UNRELIABLE_CONNECTED, open_raw(device)), open_raw(device)?);
    connect(&a.qp, &b.qp)?;
    let (mark, sink) = (Guarded::blank(b.pd(), 4)?, Guarded::blank(b.pd(), LENGTH)?);
    let lost = Guarded::holding(a.pd(), &pattern(1, LENGTH))?;
    a.post(1, Op::Send, lost.all())?;
    a.post_inline(2, Op::Write(mark.target()), b"mark")?;
    a.succeeds(1);
    a.succeeds(2);
    // The write is behind the send, so that has come and gone.
    eventually("the write", || (mark.to_vec() == b"mark").then_some(()));

    b.recv(3, sink.all())?;
    b.stays_quiet();
    a.post_inline(4, Op::Send, b"next")?;
    a.succeeds(4);
    assert_eq!(b.succeeds(3).length, 4);
    sink.assert_holds(b"next");
    assert_eq!([a.qp.state()?, b.qp.state()?], [QpState::RTS; 2]);
    Ok(())
}
