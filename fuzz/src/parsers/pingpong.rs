//! No message of `verbs pingpong` makes its parser panic, and what it takes is written back alike.

use crate::input::{damaged, padded, taken};
use crate::manager;
use crate::pingpong::wire::{Address, Settings};

const SETTINGS: &[u8] = b"01:0:00:0000000000000000:0000000000000000:0000:0\0";

pub fn check(damage: &[u8]) -> bool {
    let address = taken(Address::decode(&padded(&damaged(&Address::default().encode(), damage))));
    if let Some(address) = &address {
        assert_eq!(Address::decode(&padded(&address.encode())).unwrap(), *address);
    }
    let settings = taken(Settings::decode(&padded(&damaged(SETTINGS, damage))));
    if let Some(theirs) = &settings {
        assert_eq!(Settings::decode(&padded(&theirs.encode())).unwrap(), *theirs);
        taken(Settings::decode(&padded(SETTINGS)).unwrap().check_against(theirs));
    }
    let message = padded(&damaged(&manager::encode(([0; 4], 0).into()), damage));
    let listener = taken(manager::decode(message));
    if let Some(listener) = listener {
        assert_eq!(manager::decode(padded(&manager::encode(listener))).unwrap(), listener);
    }
    address.is_some() && settings.is_some() && listener.is_some()
}
