//! Choosing ranges of memory, right and wrong.

use crate::ledger::Facts;
use crate::step::*;
use fastrand::Rng;
use rdma_verbs::Access;

pub const LONGEST: usize = 320;
/// A whole list of pieces this short fits one packet.
pub const SHORT: usize = 80;

/// Mostly around the edges: nothing, a word, a cell and a packet.
pub fn length(rng: &mut Rng, longest: usize) -> usize {
    let edge =
        rng.choice([0, 1, 7, 8, 16, 47, 48, 49, 255, 256, 257]).filter(|edge| *edge <= longest);
    edge.filter(|_| rng.bool()).unwrap_or_else(|| rng.usize(..=longest))
}

fn zone_where(rng: &mut Rng, suits: impl Fn(Zone) -> bool) -> Option<Zone> {
    rng.choice(Zone::ALL.into_iter().filter(|zone| suits(*zone)).collect::<Vec<_>>())
}

/// A piece whose key gives `right`. It is often at an edge of its zone.
pub fn good(rng: &mut Rng, facts: &Facts, right: Access, length: usize) -> Piece {
    let zone = zone_where(rng, |zone| {
        !matches!(zone, Zone::Inbox | Zone::Stranger)
            && zone.access().contains(right)
            && !facts.deregistered.contains(&zone)
    });
    let (zone, last) = (zone.expect("the open zone suits"), ZONE_BYTES - length);
    let offset = [0, last, rng.usize(..=last), rng.usize(..=last.min(600))][rng.usize(..4)];
    let alignment = if right == Access::REMOTE_ATOMIC { 8 } else { 1 };
    Piece { zone, offset: zone.start() + offset / alignment * alignment, length, flaw: None }
}

/// The piece, changed so that its key no longer gives `right`.
pub fn spoil(rng: &mut Rng, facts: &Facts, right: Access, piece: Piece) -> Piece {
    let flaws =
        [Flaw::Key, Flaw::Before, Flaw::Past, Flaw::Rights, Flaw::Domain, Flaw::Deregistered];
    let excess = if right == Access::REMOTE_ATOMIC { 8 } else { 1 };
    let moved = |zone: Zone| (zone, piece.offset - piece.zone.start() + zone.start());
    let (zone, start) = (piece.zone, piece.zone.start());
    loop {
        let flaw = flaws[rng.usize(..flaws.len())];
        let place = match flaw {
            Flaw::Key => Some((zone, piece.offset)),
            Flaw::Before => Some((zone, start - excess)),
            Flaw::Past => Some((zone, start + ZONE_BYTES + excess - piece.length)),
            Flaw::Rights => zone_where(rng, |zone| !zone.access().contains(right)).map(moved),
            Flaw::Domain => Some(moved(Zone::Stranger)),
            Flaw::Deregistered => rng.choice(&facts.deregistered).copied().map(moved),
        };
        if let Some((zone, offset)) = place {
            return Piece { zone, offset, flaw: Some(flaw), ..piece };
        }
    }
}

/// A receive that shares no byte with other work, as a device may fill it until it is polled.
pub fn receive(rng: &mut Rng, facts: &Facts, id: u64) -> Receive {
    let most = LIMITS.recv_pieces as usize;
    let slot = Zone::Inbox.start() + (id % 8) as usize * most * LONGEST;
    let is_roomy = rng.u8(..5) > 0;
    let count = if is_roomy { most } else { rng.usize(..=most + 1) };
    let flaw = facts.deregistered.contains(&Zone::Inbox).then_some(Flaw::Deregistered);
    let mut pieces: Vec<_> = (0..count)
        .map(|index| {
            let length = if is_roomy && rng.u8(..8) > 0 { LONGEST } else { length(rng, LONGEST) };
            Piece { zone: Zone::Inbox, offset: slot + index * LONGEST, length, flaw }
        })
        .collect();
    if count > 0 && rng.u8(..5) == 0 {
        // Most messages end in the first piece.
        let piece = &mut pieces[rng.usize(..count).min(rng.usize(..count))];
        *piece = spoil(rng, facts, Access::LOCAL_WRITE, *piece);
    }
    Receive { id, pieces }
}
