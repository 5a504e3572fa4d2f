//! Registering any memory at the raw level, and the explanations when that fails.
#![allow(unsafe_code)]

use nix::sys::resource::{Resource, setrlimit};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::raw::{LocalKey, MemoryRegion, SendRequest, Sge};
use rdma_verbs::{Access, Device, ErrorKind, Features, Provider, Status};
use rdma_verbs_tests::*;
use std::ptr;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        heap_memory_at_an_odd_address,
        wrong_local_key_fails_the_request,
        bad_arguments_are_named,
        unusable_memory_is_explained,
        locked_memory_limit_is_explained.except(Provider::Shm),
    );
}

fn heap_memory_at_an_odd_address(device: &Device) -> Result<()> {
    let bytes = pattern(1, 5000);
    let (mut source, mut sink) = ([&[0], &bytes[..]].concat(), vec![FILLER; 10_006]);
    let (mut a, mut b) = Raw::pair(device)?;
    let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    // SAFETY: both vectors outlive the queue pairs and the registrations, and nothing touches
    // them until the requests have completed and the registrations have ended.
    unsafe {
        let from =
            MemoryRegion::register(a.pd(), source.as_mut_ptr().add(1), 5000, Access::empty())?;
        let to = MemoryRegion::register(b.pd(), sink.as_mut_ptr().add(3), 10_000, writable)?;
        assert!(to.sge(..10_001).is_err());
        b.qp.post_recv(1, &[to.sge(..5000)?])?;
        a.qp.post_send(SendRequest::send(2, &[from.sge(..)?]))?;
        a.qp.post_send(SendRequest::write(
            3,
            &[from.sge(..)?],
            to.remote().slice(5000..)?.start(),
        ))?;
        a.succeeds(2);
        a.succeeds(3);
        b.succeeds(1);
        await_delivery(&mut a, b.pd())?;
        to.deregister()?;
    }
    assert_bytes(&sink, &[&[FILLER; 3], &bytes[..], &bytes, &[FILLER; 3]].concat());
    Ok(())
}

fn wrong_local_key_fails_the_request(device: &Device) -> Result<()> {
    let (mut a, mut b) = Raw::pair(device)?;
    b.recv(2, &[])?;
    let (source, target) = (Guarded::holding(a.pd(), b"secret")?, Guarded::blank(b.pd(), 6)?);
    let piece = a.lend(source.all())[0];
    let piece = Sge { key: LocalKey(piece.key.0 ^ 0x55), ..piece };
    // SAFETY: the memory was lent.
    unsafe { a.qp.post_send(SendRequest::write(1, &[piece], target.target().start())) }?;
    // Kernels differ in the status.
    a.fails(1);
    if has(a.pd(), Features::ENDPOINT_CONNECT) {
        assert_enters_error_state(&a.qp);
    } else {
        // siw ends the connection, and leaves the state as it was.
        assert_eq!(b.fails(2), Status::FLUSHED);
    }
    target.assert_untouched();
    Ok(())
}

fn bad_arguments_are_named(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let mut bytes = [0; 8];
    // SAFETY: a registration that succeeded would end before `bytes` does, and no peer exists.
    let mut register =
        |length, access| unsafe { MemoryRegion::register(&pd, bytes.as_mut_ptr(), length, access) };
    assert_error(register(0, Access::empty()), ErrorKind::InvalidArgument, &["length is 0"]);
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_error(register(8, access), ErrorKind::InvalidArgument, &["LOCAL_WRITE"]);
    }
    Ok(())
}

fn unusable_memory_is_explained(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let read_only = MmapMut::map_anon(4096)?.make_read_only()?;
    for (start, access, cause) in [
        (read_only.as_ptr().cast_mut(), Access::LOCAL_WRITE, "read-only"),
        (ptr::without_provenance_mut(4096), Access::empty(), "unmapped"),
    ] {
        // SAFETY: no request or peer could use a registration that succeeded.
        let refused = unsafe { MemoryRegion::register(&pd, start, 4096, access) };
        let phrases = [cause, "4096 bytes", &format!("{start:p}")];
        assert_eq!(
            assert_error(refused, ErrorKind::InvalidArgument, &phrases).errno(),
            libc::EFAULT
        );
    }
    Ok(())
}

fn locked_memory_limit_is_explained(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    setrlimit(Resource::RLIMIT_MEMLOCK, 65_536, 262_144)?;
    drop_privileges()?;
    let _within_the_limit = pd.region(32_768, Access::empty())?;

    let mut memory = pd.alloc_memory(131_072)?;
    memory[0] = 7;
    let refused = memory.into_region(&pd, Access::empty()).unwrap_err();
    assert_eq!((refused.error.errno(), refused.memory[0]), (libc::ENOMEM, 7));
    assert_mentions(&refused, &["131072 bytes", "already 32768", "soft limit 65536", "ulimit -l"]);
    assert_error(
        pd.buffer_pool(256, 4096),
        ErrorKind::Exhausted,
        &["hard limit 262144", "limits.conf"],
    );

    // The remedy works.
    setrlimit(Resource::RLIMIT_MEMLOCK, 262_144, 262_144)?;
    refused.memory.into_region(&pd, Access::empty())?;
    setrlimit(Resource::RLIMIT_MEMLOCK, 0, 0)?;
    assert_error(pd.buffer(1), ErrorKind::Exhausted, &["soft limit 0"]);
    Ok(())
}
