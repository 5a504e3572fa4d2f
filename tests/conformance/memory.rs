//! Frozen memory, regions, and the descriptors that peers use.

use crate::failure::DENIED;
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, Device, ErrorKind, Features, Frozen, Memory, RemoteRegion};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        frozen_serves_many_requests_at_once,
        frozen_grants_only_reads,
        read_only_mapping,
        region_checks_its_ranges,
        selected_range_serves_the_next_request,
        register_with_another_domain,
        into_memory_waits_for_every_user,
        into_memory_shuts_peers_out,
        descriptor_travels_as_bytes,
    );
}

fn frozen_serves_many_requests_at_once(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let bytes = pattern(1, 3200);
    let (frozen, target) = (a.pd().frozen(&bytes, Access::empty())?, Guarded::blank(b.pd(), 3200)?);
    for start in (0..3200).step_by(100) {
        let to = target.target().slice(start as u64..)?;
        a.qp.post_write(frozen.slice(start..start + 100)?, to, start as u64)?;
    }
    assert_bytes(&frozen, &bytes);
    drop(frozen);
    for completion in take_completions(&mut a.cq, 32) {
        assert_eq!(completion.result()?, 100);
        assert_bytes(completion.bytes(), &bytes[completion.tag() as usize..][..100]);
    }
    target.assert_holds(&bytes);
    Ok(())
}

fn frozen_grants_only_reads(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let private = b.pd().frozen(b"constant", Access::empty())?;
    assert_error(private.remote(), ErrorKind::InvalidArgument, &["REMOTE_READ"]);
    for access in [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_error(b.pd().frozen(b"x", access), ErrorKind::InvalidArgument, &["region"]);
        assert_error(
            private.register_with(b.pd(), access),
            ErrorKind::InvalidArgument,
            &["region"],
        );
    }
    let public = private.register_with(b.pd(), Access::REMOTE_READ)?;
    a.qp.post_read(a.pd().buffer(8)?, public.slice(3..)?.remote()?, 1)?;
    assert_eq!(next_completion(&mut a.cq).bytes(), b"stant");
    let write = Op::Write(public.remote()?);
    a.is_refused(2, DENIED, |a| a.post_inline(2, write, b"variable"))?;
    assert_eq!(&private[..], b"constant");
    Ok(())
}

fn read_only_mapping(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let bytes = pattern(1, 10_000);
    let mut mapping = MmapMut::map_anon(bytes.len())?;
    mapping.copy_from_slice(&bytes);
    let frozen = Frozen::from_mapping(a.pd(), mapping.make_read_only()?, Access::REMOTE_READ)?;

    b.qp.post_read(b.pd().buffer(bytes.len())?, frozen.remote()?, 1)?;
    assert_bytes(next_completion(&mut b.cq).bytes(), &bytes);
    b.qp.post_recv(b.pd().buffer(bytes.len())?, 2)?;
    a.qp.post_send(frozen, 3)?;
    assert_bytes(next_completion(&mut b.cq).bytes(), &bytes);

    let frozen = next_completion(&mut a.cq).into_frozen().expect("frozen memory was posted");
    let refused = frozen.into_memory().unwrap_err();
    assert_mentions(&refused, &["read-only"]);
    assert_bytes(&refused.memory.expect("the handle comes back"), &bytes);
    Ok(())
}

fn region_checks_its_ranges(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    assert_eq!(pd.region(100, Access::empty())?.to_vec(), [0; 100]);
    let region = Guarded::blank(&pd, 20)?;
    region.write(17, b"end")?;
    region.store(8, 0x0102)?;
    assert_eq!(region.slice(8..)?.load(0)?, 0x0102);

    let invalid = ErrorKind::InvalidArgument;
    assert_error(region.write(18, b"end"), invalid, &["18..21", "20 bytes"]);
    assert_error(region.read(usize::MAX, &mut [0; 2]), invalid, &["20 bytes"]);
    assert_error(region.slice(..21), invalid, &["0..21"]);
    assert_error(region.store(16, 0), invalid, &["16..24"]);
    assert_error(region.store(4, 0), invalid, &["offset 4", "multiple of 8"]);
    assert_error(region.slice(1..)?.load(0), invalid, &["multiple of 8"]);
    region.assert_holds_at(&[(8, &0x0102_u64.to_ne_bytes()), (17, b"end")]);
    Ok(())
}

fn selected_range_serves_the_next_request(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let mut frozen = a.pd().frozen(b"onetwo", Access::empty())?;
    let target = Guarded::blank(b.pd(), 6)?;
    for (from, to) in [(3, 0), (0, 3)] {
        frozen.select(from..from + 3)?;
        assert!(frozen.select(4..7).is_err());
        assert_eq!((frozen.offset(), frozen.len()), (from, 3));
        a.qp.post_write(frozen, target.target().slice(to..)?, 1)?;
        frozen = next_completion(&mut a.cq).into_frozen().expect("frozen memory was posted");
    }
    target.assert_holds(b"twoone");
    Ok(())
}

fn register_with_another_domain(device: &Device) -> Result<()> {
    let ((mut a, mut b), (mut c, mut d)) = (Safe::pair(device)?, Safe::pair(device)?);
    let memory = Guarded::blank(b.pd(), 7)?;
    let elsewhere = memory.register_with(c.pd(), Access::empty())?;
    b.recv(1, memory.all())?;
    a.post_inline(2, Op::Send, b"relayed")?;
    b.succeeds(1);
    memory.assert_holds(b"relayed");
    drop(memory);
    d.qp.post_recv(d.pd().buffer(64)?, 3)?;
    c.qp.post_send(elsewhere, 4)?;
    assert_eq!(next_completion(&mut d.cq).bytes(), b"relayed");
    Ok(())
}

fn into_memory_waits_for_every_user(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let mapping = MmapMut::map_anon(4096)?;
    let address = mapping.as_ptr();
    let region = Memory::from(mapping).into_region(b.pd(), Access::empty())?;
    let refused = |region: rdma_verbs::Region| {
        let rejected = region.into_memory().unwrap_err();
        assert_error(Err::<(), _>(rejected.error), ErrorKind::InvalidState, &["still in use"]);
        rejected.memory.expect("the handle comes back")
    };

    let slice = region.slice(..0)?;
    let region = refused(region);
    drop(slice);
    let other = region.register_with(a.pd(), Access::empty())?;
    let region = refused(region);
    drop(refused(other));
    b.qp.post_recv(region.slice(100..)?, 1)?;
    let region = refused(region);
    a.post_inline(2, Op::Send, b"kept")?;
    let completion = next_completion(&mut b.cq);
    let region = refused(region);
    drop(completion);

    let mut memory = region.into_memory()?;
    assert_eq!((memory.as_ptr(), memory.len(), &memory[100..104]), (address, 4096, &b"kept"[..]));
    memory[100] = b'w';
    assert_eq!(&memory.into_frozen(b.pd(), Access::empty())?.into_memory()?[100..104], b"wept");
    Ok(())
}

fn into_memory_shuts_peers_out(device: &Device) -> Result<()> {
    let (mut a, b) = Safe::pair(device)?;
    let region = b.pd().region(6, Access::REMOTE_WRITE)?;
    let write = Op::Write(region.remote()?);
    a.post_inline(1, write, b"before")?;
    a.succeeds(1);
    await_delivery(&mut a, b.pd())?;
    let memory = if has(b.pd(), Features::DEREGISTER_IS_BARRIER) {
        let memory = region.into_memory()?;
        a.is_refused(2, DENIED, |a| a.post_inline(2, write, b"after"))?;
        memory
    } else {
        // A write that has begun would go on, so the domain's queue pairs must close first.
        let refused = region.into_memory().unwrap_err();
        assert_error(Err::<(), _>(refused.error), ErrorKind::InvalidState, &["queue pair"]);
        drop(b);
        refused.memory.expect("the handle comes back").into_memory()?
    };
    assert_eq!(&memory[..], b"before");
    Ok(())
}

fn descriptor_travels_as_bytes(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let target = Guarded::blank(b.pd(), 100)?;
    a.qp.post_recv(a.pd().buffer(RemoteRegion::LEN)?, 1)?;
    b.post_inline(2, Op::Send, &target.slice(10..)?.remote()?.to_bytes())?;
    let remote = RemoteRegion::from_bytes(next_completion(&mut a.cq).bytes())?;
    assert_eq!(remote, target.target().slice(10..)?);
    assert!(remote.slice(..91).is_err());
    a.post_inline(3, Op::Write(remote.slice(86..)?), b"last")?;
    a.succeeds(3);
    target.assert_holds_at(&[(96, b"last")]);
    Ok(())
}
