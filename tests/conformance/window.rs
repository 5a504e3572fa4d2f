//! Memory windows, and the three ways to revoke one.
#![allow(unsafe_code)]

use crate::optional::*;
use rdma_verbs::raw::{MemoryRegion, MemoryWindow, SendOperation, WindowType};
use rdma_verbs::{Access, Device, ErrorKind, Inline, Opcode, RemoteRegion, Request, Status};
use rdma_verbs_tests::*;
use std::ops::Range;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        binding_again_revokes_type_one,
        binding_to_nothing_revokes_type_one,
        window_grants_only_its_rights,
        dropping_revokes,
        local_invalidate_revokes_type_two,
        type_two_serves_one_queue_pair,
        raw_send_invalidates,
        safe_send_invalidates,
    );
}

const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Memory that peers reach only through a window. The fields are dropped in the order that works.
struct House {
    window: MemoryWindow,
    owner: Raw,
    region: MemoryRegion,
    memory: Guarded,
}

impl House {
    fn open(device: &Device, kind: WindowType) -> rdma_verbs::Result<Self> {
        let owner = Raw::open(device, &Setup::default())?;
        let window = MemoryWindow::alloc(owner.pd(), kind)?;
        let memory = Guarded::granting(owner.pd(), 256, Access::empty()).expect("memory");
        let access = Access::LOCAL_WRITE | Access::WINDOW_BIND;
        // SAFETY: a region lends no references, and this one outlives the registration.
        let region =
            unsafe { MemoryRegion::register(owner.pd(), memory.as_ptr(), memory.len(), access) }?;
        Ok(Self { window, owner, region, memory })
    }

    fn guest<E: End>(&self, device: &Device) -> Result<E> {
        let guest = E::open(device, &Setup::default())?;
        connect(guest.handle(), &self.owner.qp)?;
        Ok(guest)
    }

    fn bind(&mut self, range: Range<usize>, access: Access) -> rdma_verbs::Result<RemoteRegion> {
        // SAFETY: as in `open`.
        let opened = unsafe {
            self.owner.qp.send.post_bind(1, &mut self.window, &self.region, range, access)
        }?;
        assert_eq!(self.owner.succeeds(1).opcode, Opcode::BIND);
        Ok(opened)
    }
}

fn binding_again_revokes_type_one(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::One));
    let mut guest: Raw = house.guest(device)?;
    let old = house.bind(8..16, READ_WRITE)?;
    assert_eq!(write(&mut guest, old, b"first"), Ok(()));
    let new = house.bind(100..106, READ_WRITE)?;
    assert_eq!(write(&mut guest, new, b"second"), Ok(()));
    let copy = Guarded::blank(guest.pd(), 6)?;
    guest.post(3, Op::Read(new), copy.all())?;
    guest.succeeds(3);
    copy.assert_holds(b"second");

    assert_eq!(write(&mut guest, old, b"stale"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_holds_at(&[(8, b"first"), (100, b"second")]);
    Ok(())
}

fn binding_to_nothing_revokes_type_one(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::One));
    let mut guest: Raw = house.guest(device)?;
    let old = house.bind(0..8, READ_WRITE)?;
    let key = house.bind(0..0, READ_WRITE)?.start().key;
    let guessed = RemoteRegion::new(old.start().address, old.len(), key)?;
    assert_eq!(write(&mut guest, guessed, b"late"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_untouched();
    // Nothing holds the registration any more.
    Ok(house.region.deregister()?)
}

fn window_grants_only_its_rights(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::One));
    let mut guest: Raw = house.guest(device)?;
    assert_error(house.bind(0..8, Access::ZERO_BASED), ErrorKind::InvalidArgument, &["type 2"]);
    let opened = house.bind(0..8, Access::REMOTE_READ)?;
    assert_eq!(write(&mut guest, opened, b"graffiti"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_untouched();
    Ok(())
}

fn dropping_revokes(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::Two));
    let mut guest: Raw = house.guest(device)?;
    let opened = house.bind(0..8, READ_WRITE)?;
    drop(house.window);
    assert_eq!(write(&mut guest, opened, b"late"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_untouched();
    Ok(house.region.deregister()?)
}

fn local_invalidate_revokes_type_two(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::Two));
    let mut guest: Raw = house.guest(device)?;
    let mut opened = RemoteRegion::new(0, 0, house.window.key())?;
    for (start, access) in [(16, READ_WRITE), (64, READ_WRITE | Access::ZERO_BASED)] {
        opened = house.bind(start..start + 8, access)?;
        assert_eq!(write(&mut guest, opened.slice(4..)?, b"here"), Ok(()));
        post_raw(&mut house.owner, 3, SendOperation::Invalidate { key: opened.start().key }, &[])?;
        assert_eq!(house.owner.succeeds(3).opcode, Opcode::INVALIDATE);
    }
    assert_eq!(opened.start().address, 0);
    assert_eq!(write(&mut guest, opened, b"late"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_holds_at(&[(20, b"here"), (68, b"here")]);
    Ok(())
}

fn type_two_serves_one_queue_pair(device: &Device) -> Result<()> {
    let mut house =
        supported!(device.open()?, MEMORY_WINDOWS, House::open(device, WindowType::Two));
    let _guest: Raw = house.guest(device)?;
    let opened = house.bind(0..8, READ_WRITE)?;
    let back_door = Raw::new(house.owner.pd().clone(), &Setup::default())?;
    let mut stranger = Raw::open(device, &Setup::default())?;
    connect(&stranger.qp, &back_door.qp)?;
    assert_eq!(write(&mut stranger, opened, b"sneak"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_untouched();
    Ok(())
}

/// `send` posts "done" as request 3, to invalidate the key of the range that it gets.
fn send_invalidates<E: End>(
    device: &Device,
    send: impl FnOnce(&mut E, RemoteRegion) -> Result<(), rdma_verbs::PostError>,
) -> Result<()> {
    let context = device.open()?;
    let mut house = supported!(context, MEMORY_WINDOWS, House::open(device, WindowType::Two));
    let mut guest: E = house.guest(device)?;
    let (opened, note) = (house.bind(0..8, READ_WRITE)?, Guarded::blank(house.owner.pd(), 4)?);
    house.owner.recv(4, note.all())?;
    assert_eq!(write(&mut guest, opened, b"payload"), Ok(()));

    supported!(context, SEND_WITH_INVALIDATE, send(&mut guest, opened));
    assert_eq!(guest.succeeds(3).opcode, Opcode::SEND);
    let success = raw_completion(&mut house.owner.cq, 4).result()?;
    assert_eq!((success.invalidated, success.imm), (Some(opened.start().key), None));
    note.assert_holds(b"done");
    assert_eq!(write(&mut guest, opened, b"late"), Err(Status::REMOTE_ACCESS));
    house.memory.assert_holds(b"payload");
    Ok(())
}

fn raw_send_invalidates(device: &Device) -> Result<()> {
    send_invalidates(device, |guest: &mut Raw, opened| {
        let note = Guarded::holding(guest.pd(), b"done").expect("memory");
        post_raw(guest, 3, SendOperation::SendInvalidate { key: opened.start().key }, note.all())
    })
}

fn safe_send_invalidates(device: &Device) -> Result<()> {
    send_invalidates(device, |guest: &mut Safe, opened| {
        let request = Request::send_and_invalidate(Inline(b"done"), opened.start().key);
        guest.qp.post(request, 3).map_err(|rejected| rejected.error)
    })
}
