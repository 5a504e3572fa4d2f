//! Giving a registration other rights, or another protection domain.
#![allow(unsafe_code)]

use crate::optional::*;
use rdma_verbs::raw::MemoryRegion;
use rdma_verbs::{Access, Device, ErrorKind, Status};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite: raw_rights_come_and_go, region_moves_to_another_domain);
}

fn raw_rights_come_and_go(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let memory = Guarded::granting(b.pd(), 16, Access::empty())?;
    let (closed, open) = (Access::LOCAL_WRITE, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    // SAFETY: a region lends no references, this one outlives the registration, and no request of
    // this side names it.
    unsafe {
        let mut region = MemoryRegion::register(b.pd(), memory.as_ptr(), memory.len(), closed)?;
        supported!(b.pd().context(), REREGISTER, region.reregister(b.pd(), open));
        let granted = region.remote();
        assert_eq!(write(&mut a, granted, b"granted"), Ok(()));
        region.reregister(b.pd(), closed)?;
        assert_eq!(write(&mut a, granted, b"revoked"), Err(Status::REMOTE_ACCESS));
    }
    memory.assert_holds(b"granted");
    Ok(())
}

fn region_moves_to_another_domain(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (mut to_old, old) = Safe::pair_on(&context, &Setup::default())?;
    let (mut to_new, mut new) = Safe::pair_on(&context, &Setup::default())?;
    let mut region = old.pd().region(8, Access::REMOTE_WRITE)?;
    let other_handle = region.clone();
    assert_error(
        region.reregister(new.pd(), Access::empty()),
        ErrorKind::InvalidState,
        &["in use"],
    );
    drop(other_handle);

    supported!(context, REREGISTER, region.reregister(new.pd(), Access::REMOTE_WRITE));
    assert_eq!(write(&mut to_new, region.remote()?, b"new "), Ok(()));
    new.recv(2, &[region.slice(4..)?])?;
    to_new.post_inline(3, Op::Send, b"home")?;
    new.succeeds(2);
    assert_eq!(write(&mut to_old, region.remote()?, b"old"), Err(Status::REMOTE_ACCESS));
    assert_eq!(region.to_vec(), b"new home");
    Ok(())
}
