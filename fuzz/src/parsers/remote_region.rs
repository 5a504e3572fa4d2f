//! No bytes make a remote region's parser panic, and what it takes is written back alike.

use crate::input::{damaged, padded, taken};
use rdma_verbs::{RemoteKey, RemoteRegion};

pub fn check(damage: &[u8]) -> bool {
    let valid = RemoteRegion::new(0, 0, RemoteKey(0)).unwrap().to_bytes();
    let Some(region) = taken(RemoteRegion::from_bytes(&damaged(&valid, damage))) else {
        return false;
    };
    assert_eq!(RemoteRegion::from_bytes(&region.to_bytes()).unwrap(), region);
    let [.., from, to]: [u64; 6] = zerocopy::transmute!(padded::<48>(damage));
    assert_eq!(region.slice(from..to).is_ok(), from <= to && to <= region.len());
    true
}
