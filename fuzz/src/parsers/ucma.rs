//! No event or reply of the kernel's connection manager makes its parser panic, and parameters
//! and addresses are written back alike.

use crate::input::padded;
use rdma_verbs_providers::cm::ucma::{decode, decode_attributes, encode};
use rdma_verbs_sys::ucma::{EventResp, QpAttr, SockAddr};
use zerocopy::FromBytes;

fn read<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(&padded::<512>(bytes)).unwrap().0
}

pub fn check(bytes: &[u8]) -> bool {
    let parameters = decode(&read::<EventResp>(bytes).conn());
    assert_eq!(decode(&encode(&parameters)), parameters);
    let attributes = decode_attributes(&read::<QpAttr>(bytes));
    assert!(attributes.send_psn.max(attributes.recv_psn) < Some(1 << 24));
    let Some(address) = read::<SockAddr>(bytes).to_ip() else { return false };
    assert_eq!(SockAddr::from(address).to_ip(), Some(address));
    true
}
