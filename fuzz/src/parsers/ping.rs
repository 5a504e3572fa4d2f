//! No offer of `verbs ping` makes its parser panic, and what it takes is written back alike.

use crate::input::{padded, taken};
use crate::ping::end::{decode, encode};

pub fn check(bytes: &[u8]) -> bool {
    let Some(region) = taken(decode(padded(bytes))) else { return false };
    assert_eq!(encode(region).unwrap(), padded(bytes));
    true
}
