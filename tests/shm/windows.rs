//! Memory windows and atomic writes between processes.
#![allow(unsafe_code)]

use crate::mode::{Mode, cases_in_every_mode};
use crate::peer::{Line, Peer, steady};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::raw::{
    MemoryRegion, MemoryWindow, RemoteAddress, SendOperation, SendRequest, WindowType,
};
use rdma_verbs::{Access, Device, ErrorKind, Memory, ProtectionDomain, RemoteRegion, Status};
use rdma_verbs_tests::*;
use std::ops::Range;

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite:
        window_opens_exactly_its_range,
        type_2_window_serves_one_connection_until_invalidated,
        revoking_a_window_ends_a_stream,
    );
    cases!(suite: bound_window_keeps_its_registration);
}

const LENGTH: usize = 1 << 20;
/// It starts and ends inside pages.
const OPEN: Range<usize> = 5000..9000;

/// Memory that peers reach through windows only.
struct Wall {
    region: MemoryRegion,
    memory: Memory,
}

impl Wall {
    fn new(pd: &ProtectionDomain, mode: Mode) -> Result<Self> {
        let mut memory = match mode {
            Mode::Library => pd.alloc_memory(LENGTH)?,
            Mode::Foreign | Mode::Bounced => MmapMut::map_anon(LENGTH)?.into(),
        };
        let access = Access::LOCAL_WRITE | Access::WINDOW_BIND;
        // SAFETY: the memory outlives the registration, and is looked at only while no peer writes.
        let region = unsafe { MemoryRegion::register(pd, memory.as_mut_ptr(), LENGTH, access) }?;
        Ok(Self { region, memory })
    }

    fn bind(
        &self,
        end: &mut Raw,
        window: &mut MemoryWindow,
        range: Range<usize>,
        access: Access,
    ) -> Result<RemoteRegion> {
        // SAFETY: as above.
        let remote = unsafe { end.qp.send.post_bind(1, window, &self.region, range, access) }?;
        end.succeeds(1);
        Ok(remote)
    }
}

const WRITE: u8 = 0;
const READ: u8 = 1;
const STORE: u8 = 2;
const INVALIDATE: u8 = 3;
const CONNECT: u8 = 4;

/// A peer that makes the requests that it is told to, on its latest connection.
fn start_puppet(device: &Device) -> Result<Peer> {
    Peer::start(|line| {
        let mut ends: Vec<Raw> = Vec::new();
        loop {
            let order = line.hear()?[0];
            if order == CONNECT {
                ends.push(line.connect(device, &steady())?);
                continue;
            }
            let (end, target) = (ends.last_mut().expect("it has connected"), line.offered()?);
            let local = Guarded::holding(end.pd(), &pattern(1, target.len() as usize))?;
            let bare = |end: &mut Raw, operation| {
                // SAFETY: it has no pieces.
                unsafe { end.qp.post_send(SendRequest::new(1, operation, &[])) }
            };
            match order {
                WRITE => end.post(1, Op::Write(target), local.all()),
                READ => end.post(1, Op::Read(target), local.all()),
                STORE => {
                    bare(end, SendOperation::AtomicWrite { word: target.start(), value: u64::MAX })
                }
                _ => bare(end, SendOperation::SendInvalidate { key: target.start().key }),
            }?;
            line.tell(&end.outcome(1).err().unwrap_or_default().0.to_ne_bytes())?;
        }
    })
}

fn call(line: &mut Line, pd: &ProtectionDomain) -> Result<Raw> {
    line.tell(&[CONNECT])?;
    let end = Raw::new(pd.clone(), &steady())?;
    line.join(&end.qp)?;
    Ok(end)
}

fn order(line: &mut Line, order: u8, target: RemoteRegion) -> Result<Status> {
    line.tell(&[order])?;
    line.offer(target)?;
    Ok(Status(u32::from_ne_bytes(line.hear()?[..].try_into()?)))
}

fn window_opens_exactly_its_range(device: &Device, mode: Mode) -> Result<()> {
    let (mut peer, pd) = (start_puppet(device)?, device.open()?.alloc_pd()?);
    for (kind, base) in [
        (WindowType::One, Access::empty()),
        (WindowType::Two, Access::empty()),
        (WindowType::Two, Access::ZERO_BASED),
    ] {
        let wall = Wall::new(&pd, mode)?;
        for (request, shift) in [(WRITE, -1), (WRITE, 1), (READ, 0)] {
            let (mut end, mut window) = (call(&mut peer, &pd)?, MemoryWindow::alloc(&pd, kind)?);
            let open = wall.bind(&mut end, &mut window, OPEN, Access::REMOTE_WRITE | base)?;
            assert_eq!(order(&mut peer, WRITE, open)?, Status::SUCCESS);
            assert_eq!(order(&mut peer, STORE, open.slice(8..16)?)?, Status::SUCCESS);
            let RemoteAddress { address, key } = open.start();
            // Below zero is as far outside as anything.
            let address = address.checked_add_signed(shift).unwrap_or(open.len());
            assert_eq!(
                order(&mut peer, request, RemoteRegion::new(address, open.len(), key)?)?,
                Status::REMOTE_ACCESS
            );
        }
        let mut expected = vec![0; LENGTH];
        expected[OPEN].copy_from_slice(&pattern(1, OPEN.len()));
        expected[OPEN][8..16].fill(0xff);
        assert_bytes(&wall.memory, &expected);
    }
    Ok(())
}

fn type_2_window_serves_one_connection_until_invalidated(
    device: &Device,
    mode: Mode,
) -> Result<()> {
    let (mut peer, pd) = (start_puppet(device)?, device.open()?.alloc_pd()?);
    let wall = Wall::new(&pd, mode)?;
    let (mut end, mut window) = (call(&mut peer, &pd)?, MemoryWindow::alloc(&pd, WindowType::Two)?);
    let first = wall.bind(&mut end, &mut window, OPEN, Access::REMOTE_WRITE)?;
    assert_eq!(order(&mut peer, WRITE, first)?, Status::SUCCESS);
    end.recv(2, &[])?;
    assert_eq!(order(&mut peer, INVALIDATE, first)?, Status::SUCCESS);
    let completion = end.cq.poll().next().expect("the send has completed");
    assert_eq!(completion.result()?.invalidated, Some(first.start().key));

    let second = wall.bind(&mut end, &mut window, OPEN, Access::REMOTE_WRITE)?;
    assert_eq!(order(&mut peer, WRITE, second)?, Status::SUCCESS);
    assert_eq!(order(&mut peer, WRITE, first)?, Status::REMOTE_ACCESS);
    for request in [WRITE, INVALIDATE] {
        let mut other = call(&mut peer, &pd)?;
        other.recv(2, &[])?;
        assert_eq!(order(&mut peer, request, second)?, Status::REMOTE_ACCESS);
    }
    Ok(())
}

fn revoking_a_window_ends_a_stream(device: &Device, mode: Mode) -> Result<()> {
    let mut peer = Peer::start(|line| {
        loop {
            let mut end: Safe = line.connect(device, &steady())?;
            let (target, source) = (line.offered()?, Guarded::blank(end.pd(), LENGTH)?);
            for count in 0.. {
                end.post(1, Op::Write(target), source.all())?;
                match end.outcome(1) {
                    Ok(_) if count > 0 => {}
                    Ok(_) => line.tell(&[])?,
                    Err(status) => {
                        line.tell(&status.0.to_ne_bytes())?;
                        break;
                    }
                }
            }
        }
    })?;
    let pd = device.open()?.alloc_pd()?;
    for way in ["bind", "invalidate", "drop"] {
        let (mut wall, mut end) = (Wall::new(&pd, mode)?, Raw::new(pd.clone(), &steady())?);
        peer.join(&end.qp)?;
        let kind = if way == "bind" { WindowType::One } else { WindowType::Two };
        let mut window = MemoryWindow::alloc(&pd, kind)?;
        peer.offer(wall.bind(&mut end, &mut window, 0..LENGTH, Access::REMOTE_WRITE)?)?;
        peer.hear()?;
        match way {
            "bind" => drop(wall.bind(&mut end, &mut window, 0..0, Access::empty())?),
            "invalidate" => {
                let request =
                    SendRequest::new(1, SendOperation::Invalidate { key: window.key() }, &[]);
                // SAFETY: it has no pieces, and the window is bound.
                unsafe { end.qp.post_send(request) }?;
                end.succeeds(1);
            }
            _ => drop(window),
        }
        // The end of a write lands last, so it is cleared first.
        wall.memory.rchunks_mut(4096).for_each(|page| page.fill(0));
        assert_eq!(peer.hear()?, Status::REMOTE_ACCESS.0.to_ne_bytes());
        assert_bytes(&wall.memory, &vec![0; LENGTH]);
    }
    Ok(())
}

fn bound_window_keeps_its_registration(device: &Device) -> Result<()> {
    let (mut end, _other) = Raw::pair(device)?;
    let pd = end.pd().clone();
    let (mut wall, mut window) =
        (Wall::new(&pd, Mode::Library)?, MemoryWindow::alloc(&pd, WindowType::One)?);
    wall.bind(&mut end, &mut window, OPEN, Access::REMOTE_READ)?;
    // SAFETY: it gives peers no rights.
    assert_error(
        unsafe { wall.region.reregister(&pd, Access::empty()) },
        ErrorKind::InvalidState,
        &["window"],
    );
    assert_error(wall.region.deregister(), ErrorKind::InvalidState, &["window"]);
    drop(window);
    Ok(())
}
