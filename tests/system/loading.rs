//! Finding the library, its device, and what that device can do.

use crate::{fake, looped};
use rdma_verbs::{Context, ErrorKind, EventKind, Features, NativeHandle, Subject};
use rdma_verbs_tests::*;
use std::ffi::c_int;
use std::path::PathBuf;

#[test]
fn an_unfit_library_is_named() -> Result<()> {
    for (library, name, phrases) in [
        (PathBuf::from("/no/such/library.so"), "fake_ib0", ["/no/such/library.so", "install"]),
        (fake::build("TOO_OLD")?, "fake_ib0", ["ibv_reg_dmabuf_mr", "rdma-core 34"]),
        (fake::build("OWN_LIBRARY")?, "fake_ib0", ["own C library", "RDMA_VERBS_LIBIBVERBS"]),
        (fake::LIBRARY.clone(), "mlx5_0", ["no driver plug-in", "mlx5_0"]),
    ] {
        assert_error(fake::device(&library, name).open(), ErrorKind::Unsupported, &phrases);
    }
    Ok(())
}

#[test]
fn capabilities_are_those_of_the_adapter() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let features = context.capabilities().features;
    assert!(features.contains(Features::DMA_BUF | Features::ON_DEMAND_PAGING | Features::RESET));
    let lacked = Features::UNRELIABLE_CONNECTED | Features::DATAGRAMS | Features::CQ_RESIZE;
    assert!(!features.intersects(lacked | Features::ATOMICS | Features::SHARED_RECV_QUEUES));
    assert_eq!(context.capabilities().max_inline_data, 128);
    assert_eq!((&*context.attributes().fw_ver, context.query_pkey(1, 0)?), ("1.2.3", 0x8001));

    let features = fake::open("fake_iw0")?.capabilities().features;
    assert!(!features.intersects(Features::DMA_BUF | Features::ENDPOINT_CONNECT));
    Ok(())
}

#[test]
fn infiniband_is_addressed_by_lid() -> Result<()> {
    let (qp, _cq) = looped(&fake::open("fake_ib0")?)?;
    let path = qp.query()?.path.expect("it is connected");
    assert_eq!((path.dest_lid, path.route), (7, None));
    Ok(())
}

#[test]
fn native_handles_serve_a_vendors_call() -> Result<()> {
    type AreRelated =
        extern "C" fn(NativeHandle, NativeHandle, NativeHandle, NativeHandle) -> c_int;
    let context = fake::open("fake_ib0")?;
    let (qp, cq) = looped(&context)?;
    // SAFETY: that is its type.
    let are_related = unsafe { fake::vendor::<AreRelated>("fake_are_related") };
    let (pd, cq) = (qp.pd().native_handle(), cq.native_handle());
    assert_eq!(are_related(context.native_handle(), pd, cq, qp.native_handle()), 1);
    assert_eq!(Context::open("shm0")?.native_handle(), None);
    Ok(())
}

/// The library aborts if the queue pair is destroyed before the acknowledgement.
#[test]
fn an_event_names_its_queue_pair_and_is_acknowledged() -> Result<()> {
    let context = fake::open("fake_ib0")?;
    let (qp, _cq) = looped(&context)?;
    assert_eq!(context.try_event()?, None);
    // SAFETY: that is its type.
    let raise = unsafe { fake::vendor::<extern "C" fn(NativeHandle)>("fake_raise") };
    raise(qp.native_handle());
    let event = context.wait_event(PATIENCE)?.expect("one was raised");
    assert_eq!((event.kind, event.subject), (EventKind::COMM_EST, Subject::QueuePair(qp.id())));
    Ok(())
}
