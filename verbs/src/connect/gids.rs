//! Choosing GIDs. Peers exchange addresses, never table slots, and each finds its slot last.

use crate::limits::invalid;
use crate::{Context, Endpoint, Error, ErrorKind, Gid, GidEntry, GidType, Result, diagnosis};
use std::cmp::Reverse;
use std::net::IpAddr;

type TypedGid = (Gid, GidType);

fn typed(entry: &GidEntry) -> TypedGid {
    (entry.gid, entry.gid_type)
}

fn is_ipv4(gid: Gid) -> bool {
    gid.to_ip().is_ipv4()
}

fn is_link_local(gid: Gid) -> bool {
    match gid.to_ip() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Higher is better: RoCE v2 and global addresses cross routers, and IPv4 is routed most often.
fn merit((gid, gid_type): TypedGid) -> (bool, bool, bool) {
    (gid_type == GidType::ROCE_V2, !is_link_local(gid), is_ipv4(gid))
}

fn common_prefix(a: Gid, b: Gid) -> u32 {
    (u128::from_be_bytes(a.0) ^ u128::from_be_bytes(b.0)).leading_zeros()
}

/// The slots that can carry traffic, the best first: those with the address `only`, or else all.
fn usable_entries(context: &Context, port: u8, only: Option<Gid>) -> Result<Vec<GidEntry>> {
    const VERB: &str = "select_gid";
    let place = diagnosis::working_port(VERB, context, port)?;
    let table = context.query_gids(port)?;
    let is_wanted = |entry: &GidEntry| only.is_none_or(|only| only == entry.gid);
    let mut wanted: Vec<_> = table.iter().copied().filter(is_wanted).collect();
    if let Some(only) = only {
        let Some(entry) = wanted.first() else {
            let live = list_entries(&table);
            return Err(invalid(VERB, format_args!("gid is {only}, but {place} has {live}")));
        };
        // The same address may be there as RoCE v1 too, which needs no owner.
        if wanted.len() == 1 {
            place.check_owned(entry)?;
        }
    }
    wanted.retain(|entry| place.check_owned(entry).is_ok());
    context.findings(port).table = table;
    if wanted.is_empty() {
        return Err(place.no_address());
    }
    wanted.sort_by_key(|entry| Reverse(merit(typed(entry))));
    Ok(wanted)
}

pub(crate) fn select_gid(context: &Context, port: u8, peer: Option<Gid>) -> Result<GidEntry> {
    let mut table = usable_entries(context, port, None)?;
    if let Some(peer) = peer {
        table.sort_by_key(|entry| {
            let alike = (
                is_ipv4(entry.gid) == is_ipv4(peer),
                is_link_local(entry.gid) == is_link_local(peer),
            );
            Reverse((alike, merit(typed(entry)), common_prefix(entry.gid, peer)))
        });
    }
    Ok(table[0])
}

/// The GIDs for an endpoint: `only` that one, or else all.
///
/// An endpoint holds only the first few, so the best of every kind comes before any kind's second.
pub(super) fn offered(context: &Context, port: u8, only: Option<Gid>) -> Result<Vec<TypedGid>> {
    let wanted: Vec<_> = usable_entries(context, port, only)?.iter().map(typed).collect();
    let kinds = wanted.chunk_by(|a, b| merit(*a) == merit(*b));
    let mut ranked: Vec<_> = kinds.flat_map(|kind| kind.iter().copied().enumerate()).collect();
    ranked.sort_by_key(|(place_in_kind, _)| *place_in_kind);
    Ok(ranked.into_iter().map(|(_, gid)| gid).collect())
}

/// The local and the remote GID to use. The peer, with the lists swapped, picks the same two.
pub(super) fn pair(local: &[TypedGid], remote: &[TypedGid]) -> Result<(TypedGid, Gid)> {
    let pairs = local.iter().flat_map(|ours| remote.iter().map(move |theirs| (*ours, *theirs)));
    let best = pairs
        .filter(|(ours, theirs)| {
            ours.1 == theirs.1 && is_ipv4(ours.0) == is_ipv4(theirs.0) && !theirs.0.is_zero()
        })
        .max_by_key(|&(ours, theirs)| {
            let tie_break = Reverse((ours.min(theirs), ours.max(theirs)));
            (merit(ours).min(merit(theirs)), common_prefix(ours.0, theirs.0), tie_break)
        });
    best.map(|(ours, theirs)| (ours, theirs.0)).ok_or_else(|| {
        let describe = |gids: &[TypedGid]| list(gids.iter().map(|(gid, gid_type)| format!("{gid} ({gid_type:?})")));
        let (local, remote) = (describe(local), describe(remote));
        let message = format_args!("the two ends have no GID of the same type and IP version: this one has {local}, the peer has {remote}");
        Error::new(ErrorKind::Unreachable, "connect", message)
    })
}

impl Endpoint {
    /// This end's GID and the peer's, as a connection between the two would choose them.
    ///
    /// The error is for two ends that share no GID type and IP version, and lists what each has.
    pub fn match_gids(&self, peer: &Self) -> Result<(Gid, Gid)> {
        pair(self.gids(), peer.gids()).map(|((ours, _), theirs)| (ours, theirs))
    }
}

/// The slot that holds `gid` now.
pub(super) fn index_of(context: &Context, port: u8, gid: TypedGid) -> Result<u8> {
    let find = |table: &[GidEntry]| {
        u8::try_from(table.iter().find(|entry| typed(entry) == gid)?.index).ok()
    };
    let last = find(&context.findings(port).table);
    if let Some(index) = last
        && context.query_gid_slot(port, index.into())?.is_some_and(|entry| typed(&entry) == gid)
    {
        return Ok(index);
    }
    let table = context.query_gids(port)?;
    find(&table).ok_or_else(|| {
        let message = format_args!(
            "the local GID {} is no longer in the first 256 slots of port {port}, which has {}",
            gid.0,
            list_entries(&table)
        );
        Error::new(ErrorKind::Unreachable, "connect", message)
    })
}

pub(crate) fn list_entries(table: &[GidEntry]) -> String {
    list(
        table
            .iter()
            .map(|entry| format!("{} ({:?}) at index {}", entry.gid, entry.gid_type, entry.index)),
    )
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| list + ", " + &item).unwrap_or_else(|| "no GID".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v2(address: &str) -> TypedGid {
        (address.parse::<IpAddr>().unwrap().into(), GidType::ROCE_V2)
    }

    #[test]
    fn a_shared_subnet_beats_link_local_and_other_subnets() {
        let local = [v2("fe80::1"), v2("198.51.100.1"), v2("192.0.2.1")];
        let remote = [v2("fe80::2"), v2("192.0.2.2")];
        assert_eq!(pair(&local, &remote).unwrap(), (local[2], remote[1].0));
    }

    #[test]
    fn different_roce_versions_are_refused_by_name() {
        let error = pair(&[v2("192.0.2.1")], &[(v2("192.0.2.2").0, GidType::ROCE_V1)]).unwrap_err();
        assert!(error.to_string().contains("ROCE_V1") && error.to_string().contains("ROCE_V2"));
    }

    #[test]
    fn both_ends_choose_the_same_pair() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = || -> Vec<_> {
            let mut gid = || {
                let address = random.choice(["fe80::", "2001:db8::", "192.0.2."]).unwrap();
                (v2(&format!("{address}{}", random.u8(1..6))).0, GidType(random.u8(1..=2)))
            };
            (0..4).map(|_| gid()).collect()
        };
        for _ in 0..2000 {
            let (a, b) = (table(), table());
            let forward = pair(&a, &b).ok().map(|((ours, kind), theirs)| (ours, theirs, kind));
            let backward = pair(&b, &a).ok().map(|((ours, kind), theirs)| (theirs, ours, kind));
            assert_eq!(forward, backward, "{a:?} {b:?}");
        }
    }
}
