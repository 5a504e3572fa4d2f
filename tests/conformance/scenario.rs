//! Situations that users of RDMA run into, and that belong to no one verb.
#![allow(unsafe_code)]

use anyhow::bail;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::raw::{MemoryRegion, RemoteAddress, SendFlags, SendRequest};
use rdma_verbs::{Access, Device, Endpoint, GidType, Mtu, PortState, Provider, Status};
use rdma_verbs_tests::*;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Instant;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        child_uses_the_other_half_of_a_registered_page,
        registrations_come_and_go_without_a_trace,
        queue_full_of_unsignalled_requests_says_so.only(Provider::Shm),
        range_that_wraps_round_changes_nothing.only(Provider::Shm),
        unknown_codes_are_kept.only(Provider::Shm),
        immediate_data_is_big_endian_on_the_wire.only(Provider::Rxe).in_guest(),
    );
}

fn child_uses_the_other_half_of_a_registered_page(device: &Device) -> Result<()> {
    const HALF: usize = 2048;
    let (mut a, b) = Raw::pair(device)?;
    let (mut page, bytes) = (MmapMut::map_anon(2 * HALF)?, pattern(1, HALF));
    let (start, source) = (page.as_mut_ptr(), Guarded::holding(a.pd(), &bytes)?);
    let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    // SAFETY: the page outlives the registration, and its first half is read only after that ends.
    let half = unsafe { MemoryRegion::register(b.pd(), start, HALF, writable) }?;
    // SAFETY: the second half is mapped, and nothing else refers to it.
    let touch = |byte| unsafe { start.add(HALF).write_volatile(byte) };
    in_forked_child((), |()| {
        touch(1);
        Ok(())
    })?;
    // Were the page still shared with the child, this would give the parent a copy that the
    // device does not know.
    touch(2);
    a.post(1, Op::Write(half.remote()), source.all())?;
    a.succeeds(1);
    // On iWARP only a later read proves that a write has landed.
    let other = Guarded::blank(b.pd(), HALF)?;
    a.post(2, Op::Read(other.target()), source.all())?;
    a.succeeds(2);
    half.deregister()?;
    assert_bytes(&page[..=HALF], &[&bytes[..], &[2]].concat());
    Ok(())
}

fn registrations_come_and_go_without_a_trace(device: &Device) -> Result<()> {
    let (pd, mut memory) = (device.open()?.alloc_pd()?, MmapMut::map_anon(1 << 20)?);
    let mut random = fastrand::Rng::with_seed(1);
    let mut churn = |rounds| -> Result<Resources> {
        for _ in 0..rounds {
            let range = &mut memory[random.usize(..900_000)..][..random.usize(1..20_000)];
            // SAFETY: no request and no peer uses the memory.
            unsafe {
                MemoryRegion::register(&pd, range.as_mut_ptr(), range.len(), Access::empty())
            }?
            .deregister()?;
        }
        Resources::now()
    };
    let (before, after) = (churn(10)?, churn(1000)?);
    assert!(after.is_within(&before), "{before:?} became {after:?}");
    Ok(())
}

/// Adapters free a slot only with a later request's completion, and `shm0` is as strict.
fn queue_full_of_unsignalled_requests_says_so(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair_with(device, &Setup::default().depth(16))?;
    let target = Guarded::blank(b.pd(), 1)?;
    let mut post = || a.post_exactly(0, Op::Write(target.target()), &[], SendFlags::empty());
    (0..16).try_for_each(|_| post())?;
    assert_mentions(post().unwrap_err(), &["depth of 16", "unsignalled"]);
    Ok(())
}

fn range_that_wraps_round_changes_nothing(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let (source, target) = (Guarded::holding(a.pd(), &[1; 64])?, Guarded::blank(b.pd(), 64)?);
    let to = RemoteAddress { address: u64::MAX - 7, ..target.target().start() };
    let pieces = a.lend(source.all());
    // SAFETY: the memory was lent.
    unsafe { a.qp.post_send(SendRequest::write(1, &pieces, to)) }?;
    assert_eq!(a.fails(1), Status::REMOTE_ACCESS);
    target.assert_untouched();
    Ok(())
}

fn unknown_codes_are_kept(_: &Device) -> Result<()> {
    assert_eq!([Mtu(0), Mtu(200)].map(Mtu::bytes), [None; 2]);
    assert_mentions(Mtu(0), &["unknown", "0"]);
    assert_mentions(format!("{:?}", PortState(77)), &["77"]);
    assert_mentions(Status(201), &["201"]);
    Ok(())
}

/// Two ends of this library would agree on either order, so the packet itself is read.
fn immediate_data_is_big_endian_on_the_wire(device: &Device) -> Result<()> {
    const QP_NUMBER: [u8; 4] = [0, 0xfe, 0xdc, 0xba];
    /// After the Ethernet, IPv4 and UDP headers.
    const TRANSPORT_HEADER: usize = 42;
    let (family, flags) = (AddressFamily::Packet, SockFlag::SOCK_CLOEXEC);
    let tap = socket::socket(family, SockType::Raw, flags, SockProtocol::EthAll)?;
    let mut end = Safe::open(device, &Setup::default())?;
    // The far end of the guest's own cable.
    let far = (IpAddr::from([192, 0, 2, 2]).into(), GidType::ROCE_V2);
    end.qp.connect(&Endpoint::new(u32::from_be_bytes(QP_NUMBER), 0, [far]))?;
    end.post(1, Op::SendImm(0x89ab_cdef), &[])?;

    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let mut frame = [0; TRANSPORT_HEADER + 16];
        socket::recv(tap.as_raw_fd(), &mut frame, MsgFlags::empty())?;
        let header = &frame[TRANSPORT_HEADER..];
        if header[4..8] == QP_NUMBER {
            assert_eq!(header[12..], [0x89, 0xab, 0xcd, 0xef]);
            return Ok(());
        }
    }
    bail!("the packet never went out")
}
