//! Dma-bufs, the flags that tune a registration, and the sinks of iWARP's reads.

use crate::{fake, looped};
use rdma_verbs::{
    Access, AddressVector, Context, DmaBuf, ErrorKind, Mtu, NativeHandle, Piece, PostError,
    QpAttributes, QpState, Segment,
};
use rdma_verbs_tests::*;
use std::os::unix::fs::FileExt;

#[test]
fn a_dma_buf_is_a_source_and_a_sink() -> Result<()> {
    let (mut qp, mut cq) = looped(&fake::open("fake_ib0")?)?;
    let (pd, exported) = (qp.pd().clone(), tempfile::tempfile()?);
    exported.write_all_at(b"..tensor..........", 4096)?;
    let memory = DmaBuf::new(&pd, &exported, 4098, 16, Access::REMOTE_READ)?;

    assert_eq!(qp.post_recv(memory.clone(), 1).unwrap_err().error, PostError::DmaBufReceive);
    let list = vec![Piece::from(memory.clone())];
    assert_eq!(qp.post_recv(list, 1).unwrap_err().error, PostError::DmaBufReceive);
    let message = pd.region(6, Access::REMOTE_READ)?;
    qp.post_recv(message.clone(), 1)?;
    qp.post_send(vec![Piece::from(memory.slice(..3)?), buffer_of(&pd, b"der")?.into()], 2)?;
    for _ in 0..2 {
        assert_eq!(next_completion(&mut cq).result()?, 6);
    }
    qp.post_read(memory.slice(8..)?, message.remote()?, 1)?;
    let read = next_completion(&mut cq);
    assert_eq!(read.result()?, 6);
    assert_eq!(read.into_dma_buf().map(|sink| (sink.offset(), sink.len())), Some((8, 8)));
    let mut bytes = [0; 18];
    exported.read_exact_at(&mut bytes, 4096)?;
    assert_eq!(&bytes, b"..tensor..tender..");

    let too_long = DmaBuf::new(&pd, &exported, 4096, 4096, Access::empty());
    assert_error(too_long, ErrorKind::InvalidArgument, &["4096 bytes at offset 4096"]);
    let elsewhere = Context::open("shm0")?.alloc_pd()?;
    let refused = DmaBuf::new(&elsewhere, &exported, 0, 1, Access::empty());
    assert_error(refused, ErrorKind::Unsupported, &["dma-buf"]);

    drop(exported);
    qp.post_read(pd.buffer(6)?, memory.slice(8..14)?.remote()?, 3)?;
    assert_eq!(next_completion(&mut cq).bytes(), b"tender");
    Ok(())
}

#[test]
fn tuning_flags_are_honoured_ignored_or_refused() -> Result<()> {
    let frozen = fake::open("fake_ib0")?.alloc_pd()?.frozen(b"bytes", Access::TUNING)?;
    // SAFETY: that is its type.
    let access = unsafe { fake::vendor::<extern "C" fn(NativeHandle) -> u32>("fake_access") };
    assert_eq!(access(frozen.native_handle()), Access::TUNING.bits());

    for context in [fake::open("fake_iw0")?, Context::open("shm0")?] {
        let pd = context.alloc_pd()?;
        pd.region(8, Access::RELAXED_ORDERING)?;
        assert_error(pd.region(8, Access::ON_DEMAND), ErrorKind::Unsupported, &["on-demand"]);
    }
    Ok(())
}

#[test]
fn iwarp_reads_only_into_what_peers_may_write() -> Result<()> {
    let context = fake::open("fake_iw0")?;
    let (pd, mut cq) = (context.alloc_pd()?, context.create_cq(128)?);
    let mut qp = pd.rc_queue_pair(&cq).build()?;
    // There is no connection manager to do this.
    qp.modify(&QpAttributes {
        state: Some(QpState::RTR),
        path: Some(AddressVector { port: 1, dest_lid: 7, ..Default::default() }),
        path_mtu: Some(Mtu::BYTES_1024),
        dest_qp_number: Some(qp.number()),
        recv_psn: Some(0),
        responder_depth: Some(1),
        rnr_timer: Some(rdma_verbs::ConnectOptions::default().rnr_timer),
        ..Default::default()
    })?;
    qp.note_connected(&QpAttributes { initiator_depth: Some(1), ..Default::default() })?;
    let source = pd.frozen(b"page", Access::REMOTE_READ)?;
    let (from, private) = (source.remote()?, pd.region(4, Access::empty())?);

    let refused = qp.post_read(pd.buffer(4)?, from, 1).map_err(|rejected| rejected.error);
    assert_error(refused, ErrorKind::Unsupported, &["region with REMOTE_WRITE"]);
    let segments = [Segment { local_offset: 0, remote_offset: 0, length: 4 }];
    let refused = qp.send.post_read_segments(private, from, &segments, 2);
    assert_eq!(refusal(refused), PostError::PrivateReadSink);

    let sink = pd.region(4, Access::REMOTE_WRITE)?;
    qp.post_read(sink.clone(), from, 3)?;
    assert_eq!((next_completion(&mut cq).result()?, sink.to_vec()), (4, b"page".to_vec()));
    Ok(())
}
