//! Carrying out one send request.
#![allow(unsafe_code)]

use super::copy::{Action, at, copy};
use super::foreign::Errand;
use super::layout::{CELL_BYTES, Piece, kind};
use super::peer::{Peer, Stop, slowly};
use super::protocol::Arrival;
use super::qp::Qp;
use super::tandem::LONG;
use crate::contract::{
    FlushExtent, LocalKey, Placement, RemoteAddress, RemoteKey, SendFlags, SendOperation, Sge,
};
use crate::soft::{Limits, Recent, Rights, Stretch, Violation, Work, stretches};
use std::sync::atomic::{Ordering, fence};

/// Checks that the request's own keys cover its pieces.
#[inline(always)]
pub(super) fn check_local<const QUICK: bool>(
    qp: &Qp,
    recent: &mut Recent,
    work: &Work,
    pieces: &[Sge],
) -> Result<(), Stop> {
    let needed = match work.header.operation {
        SendOperation::Read { .. }
        | SendOperation::FetchAdd { .. }
        | SendOperation::CompareSwap { .. } => Rights::LOCAL_WRITE,
        _ => Rights::LOCAL_READ,
    };
    for piece in pieces.iter().filter(|_| !work.has(SendFlags::INLINE)) {
        if !recent.covers(qp.keys(), needed, *piece) {
            slowly::<QUICK>()?;
            if !recent.look_up(qp.keys(), qp.domain, needed, *piece) {
                return Err(Stop::Broke(Violation::LocalKey));
            }
        }
    }
    Ok(())
}

impl Peer {
    /// Runs a request, or as much of it as can be run now.
    ///
    /// # Safety
    ///
    /// The pieces are the device's, and `work` has passed the checks above the provider.
    #[inline(always)]
    pub(super) unsafe fn execute<const QUICK: bool>(
        &mut self,
        work: &Work,
        pieces: &[Sge],
    ) -> Result<(), Stop> {
        let _busy = self.enter::<QUICK>()?;
        let (length, solicited) = (work.length, work.has(SendFlags::SOLICITED));
        let arrival = |kind, imm: Option<u32>| Arrival {
            length,
            imm: imm.unwrap_or(0),
            kind: kind | imm.map_or(0, |_| kind::IMM),
        };
        // SAFETY: the mark is set, and the caller vouches for the rest.
        unsafe {
            match work.header.operation {
                SendOperation::Send { imm } => {
                    if self.await_receive::<QUICK>()? {
                        let kind = self.deliver_pooled(length, pieces)?;
                        self.hand_in(arrival(kind, imm), solicited);
                    } else {
                        let kind = self.deliver::<QUICK, false>(length, pieces)?;
                        self.arrive::<QUICK>(arrival(kind, imm), solicited);
                    }
                }
                SendOperation::Write { to, imm: None } => {
                    self.access::<QUICK>(Action::Write, to, length, pieces)?
                }
                SendOperation::Write { to, imm } => {
                    self.check_operation(Action::Write)?;
                    let is_pooled = self.await_receive::<QUICK>()?;
                    self.access::<QUICK>(Action::Write, to, length, pieces)?;
                    if is_pooled {
                        self.hand_in(arrival(kind::WRITE, imm), solicited);
                    } else {
                        self.arrive::<QUICK>(arrival(kind::WRITE, imm), solicited);
                    }
                }
                SendOperation::Read { from } => {
                    self.access::<QUICK>(Action::Read, from, length, pieces)?
                }
                SendOperation::FetchAdd { word, add } => {
                    self.access::<QUICK>(Action::FetchAdd { add }, word, length, pieces)?
                }
                SendOperation::CompareSwap { word, expected, new } => self.access::<QUICK>(
                    Action::CompareSwap { expected, new },
                    word,
                    length,
                    pieces,
                )?,
                SendOperation::SendInvalidate { key } => {
                    self.send_and_invalidate(key, length, pieces, solicited)?
                }
                SendOperation::Flush { at, extent, placement } => {
                    self.flush(at, extent, placement)?
                }
                SendOperation::AtomicWrite { word, value } => self.store(word, value)?,
                // These need no connection, and the backlog carries them out.
                SendOperation::SendTo { .. }
                | SendOperation::Invalidate { .. }
                | SendOperation::Bind(_) => return Err(Stop::Detour),
            }
        }
        if !QUICK {
            self.moved = 0;
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn send_and_invalidate(
        &mut self,
        key: RemoteKey,
        length: u32,
        pieces: &[Sge],
        solicited: bool,
    ) -> Result<(), Stop> {
        let serial = self.link.device.keys.entry(key.0).invalidable(key.0, self.visitor);
        let serial = serial.ok_or(Stop::Broke(Violation::RemoteKey))?;
        let is_pooled = self.await_receive::<false>()?;
        // SAFETY: the caller's contract is passed on.
        let kind = unsafe {
            if is_pooled {
                self.deliver_pooled(length, pieces)
            } else {
                self.deliver::<false, false>(length, pieces)
            }
        }?;
        self.link.device.keys.entry(key.0).invalidate(serial);
        let arrival = Arrival { length, imm: u32::from_be(key.0), kind: kind | kind::INVALIDATED };
        if is_pooled {
            self.hand_in(arrival, solicited);
        } else {
            self.arrive::<false>(arrival, solicited);
        }
        Ok(())
    }

    /// Earlier writes have been made already, so a fence takes them to every processor.
    #[inline(never)]
    fn flush(
        &mut self,
        at: RemoteAddress,
        extent: FlushExtent,
        placement: Placement,
    ) -> Result<(), Stop> {
        let length = match extent {
            FlushExtent::Bytes(length) => length,
            FlushExtent::Registration => 0,
        };
        if !self.grant::<false>(at.key.0)?.allows(Rights::to_flush(placement), at.address, length) {
            return Err(Stop::Broke(Violation::RemoteKey));
        }
        fence(Ordering::SeqCst);
        Ok(())
    }

    #[inline(never)]
    unsafe fn store(&mut self, word: RemoteAddress, value: u64) -> Result<(), Stop> {
        self.grant::<false>(word.key.0)?;
        if !self.owners_address(word.address).is_multiple_of(8) {
            return Err(Stop::Broke(Violation::OperationForbidden));
        }
        let source = Sge::new((&raw const value).cast(), 8, LocalKey::default());
        // SAFETY: the caller has set the mark, the word is aligned, and a store only reads its source.
        unsafe { self.access::<false>(Action::Store, word, 8, &[source]) }
    }

    #[inline(always)]
    fn check_operation(&self, action: Action) -> Result<(), Stop> {
        if self.door.allows(action.needs()) {
            Ok(())
        } else {
            Err(Stop::Broke(Violation::OperationForbidden))
        }
    }

    /// A one-sided operation. An empty one needs no key.
    #[inline(always)]
    unsafe fn access<const QUICK: bool>(
        &mut self,
        action: Action,
        remote: RemoteAddress,
        length: u32,
        pieces: &[Sge],
    ) -> Result<(), Stop> {
        self.check_operation(action)?;
        let far = Sge { address: remote.address, length, key: LocalKey(remote.key.0) };
        // SAFETY: the caller's contract is passed on.
        unsafe { self.transfer_whole::<QUICK>(action, pieces, far) }
    }

    /// Moves a whole message, which is contiguous at the far end.
    #[inline(always)]
    unsafe fn transfer_whole<const QUICK: bool>(
        &mut self,
        action: Action,
        pieces: &[Sge],
        far: Sge,
    ) -> Result<(), Stop> {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match pieces {
                [piece] => {
                    self.transfer::<QUICK>(action, Stretch { offset: 0, local: piece.address, far })
                }
                _ => self.transfer_lists(action, pieces, &[far]),
            }
        }
    }

    #[inline(never)]
    unsafe fn deliver_pooled(&mut self, length: u32, pieces: &[Sge]) -> Result<u32, Stop> {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.deliver::<false, true>(length, pieces) }
    }

    /// Puts a message in the next receive or in its cell, and returns the cell's kind.
    #[inline(always)]
    unsafe fn deliver<const QUICK: bool, const POOLED: bool>(
        &mut self,
        length: u32,
        pieces: &[Sge],
    ) -> Result<u32, Stop> {
        if length > self.shortest {
            let first = self.receive::<POOLED>().0[0].get();
            if length > first.length {
                slowly::<QUICK>()?;
                // SAFETY: the caller's contract is passed on.
                return unsafe { self.scatter::<POOLED>(length, pieces) }.map(|()| 0);
            }
            let far = Sge { length, ..first };
            if length > CELL_BYTES {
                if length >= LONG {
                    slowly::<QUICK>()?;
                }
                // SAFETY: the caller's contract is passed on.
                return unsafe {
                    if !QUICK && !POOLED && self.moved == 0 && self.errand == Errand::None {
                        self.begin_delivery(pieces, far)
                    } else {
                        self.transfer_whole::<QUICK>(Action::Deliver, pieces, far).map(|()| 0)
                    }
                };
            }
            // The poller places it, in the bytes that were checked when the receive was posted.
            self.admit::<QUICK>(
                Action::Deliver,
                Sge { length: first.length.min(CELL_BYTES), ..first },
            )?;
        }
        let mut end = self.receive::<POOLED>().1.payload.as_ptr().cast::<u8>().cast_mut();
        for piece in pieces {
            // SAFETY: the pieces add up to `length`, which fits the cell, and the cell is ours.
            unsafe { copy(at(piece.address), end, piece.length as usize) };
            end = end.wrapping_add(piece.length as usize);
        }
        Ok(kind::IN_CELL)
    }

    /// Picks the way to a receive of the connection's own, and returns the cell's kind.
    #[inline(never)]
    unsafe fn begin_delivery(&mut self, pieces: &[Sge], far: Sge) -> Result<u32, Stop> {
        let is_foreign = self.admit::<false>(Action::Deliver, far)?.is_none();
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match pieces {
                _ if is_foreign && self.spool(far.length, pieces) => return Ok(kind::IN_CELL),
                [source] if far.length >= LONG => self.deliver_in_tandem(*source, far)?,
                _ => self.transfer_whole::<false>(Action::Deliver, pieces, far)?,
            }
        }
        Ok(0)
    }

    /// Lays a message over all the pieces of the next receive.
    #[inline(never)]
    unsafe fn scatter<const POOLED: bool>(
        &mut self,
        length: u32,
        pieces: &[Sge],
    ) -> Result<(), Stop> {
        let (mut receive, mut count) = ([Sge::default(); Limits::HIGHEST.max_sge as usize], 0);
        for piece in
            self.receive::<POOLED>().0.iter().map(Piece::get).take_while(|piece| piece.length > 0)
        {
            receive[count] = piece;
            count += 1;
        }
        if receive.iter().map(|piece| u64::from(piece.length)).sum::<u64>() < length.into() {
            return Err(Stop::Broke(Violation::ReceiveTooShort));
        }
        // SAFETY: the caller's contract is passed on.
        unsafe { self.transfer_lists(Action::Deliver, pieces, &receive[..count]) }
    }

    /// Checks every stretch before it moves any, so that a refused request changes nothing.
    #[inline(never)]
    unsafe fn transfer_lists(
        &mut self,
        action: Action,
        local: &[Sge],
        far: &[Sge],
    ) -> Result<(), Stop> {
        let stretches = || stretches(local.iter().copied(), far.iter().copied());
        stretches().try_for_each(|stretch| self.admit::<false>(action, stretch.far).map(drop))?;
        // SAFETY: the caller's contract is passed on.
        stretches().try_for_each(|stretch| unsafe { self.transfer::<false>(action, stretch) })
    }
}
