//! Peers that say what they are told to.

pub mod shm;
pub mod tcp;
