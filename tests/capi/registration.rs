//! The raw level's part of `ibv_reg_mr_iova`, which none of Debian's programs calls.
#![allow(unsafe_code)]

use anyhow::Result;
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, Device, ErrorKind, Provider, QueueLimits, raw};
use rdma_verbs_tests::{PATIENCE, Suite, cases};
use std::time::Instant;

pub fn add(suite: &mut Suite) {
    cases!(suite: another_address_works.only(Provider::Rxe), another_address_is_refused.only(Provider::Shm));
}

const ADDRESS: u64 = 0x7_0000;

fn another_address_works(device: &Device) -> Result<()> {
    let (context, mut page) = (device.open()?, MmapMut::map_anon(4096)?);
    page[..4].copy_from_slice(b"iova");
    let (pd, access) = (context.alloc_pd()?, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    // SAFETY: the page outlives the registration, and is read only after the write has completed.
    let mr = unsafe { raw::MemoryRegion::register_at(&pd, page.as_mut_ptr(), 8, ADDRESS, access) }?;
    let mut cq = raw::CompletionQueue::create(&context, 8)?;
    let mut qp = raw::QueuePair::create_rc(&pd, &cq, &cq, QueueLimits::default())?;
    qp.connect(&qp.endpoint()?)?;
    let (from, to) =
        ([mr.sge(..4)?], raw::RemoteAddress { address: ADDRESS + 4, key: mr.remote_key() });
    assert_eq!(from[0].address, ADDRESS);
    // SAFETY: as above.
    unsafe { qp.post_send(raw::SendRequest::write(0, &from, to)) }?;
    let start = Instant::now();
    while cq.poll().next().map(|completion| completion.result()).transpose()?.is_none() {
        assert!(start.elapsed() < PATIENCE);
    }
    assert_eq!(&page[..8], b"iovaiova");
    Ok(())
}

fn another_address_is_refused(device: &Device) -> Result<()> {
    let (pd, mut page) = (device.open()?.alloc_pd()?, MmapMut::map_anon(4096)?);
    // SAFETY: the page outlives any registration.
    let outcome = unsafe {
        raw::MemoryRegion::register_at(&pd, page.as_mut_ptr(), 8, ADDRESS, Access::empty())
    };
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}
