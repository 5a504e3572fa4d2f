//! No bytes make an endpoint's parser panic, and what it takes is written back alike.

use crate::input::{assert_printable, damaged, taken};
use rdma_verbs::Endpoint;

pub fn check(damage: &[u8]) -> bool {
    let bytes = damaged(&Endpoint::new(0, 0, []).to_bytes(), damage);
    let Some(endpoint) = taken(Endpoint::from_bytes(&bytes)) else { return false };
    assert_printable(format_args!("{endpoint:?}"));
    assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()).unwrap(), endpoint);
    true
}
