//! No route header makes its parser panic, and both of its addresses are inside it.

use crate::input::padded;
use rdma_verbs::Sender;
use rdma_verbs::raw::Origin;

pub fn check(bytes: &[u8]) -> bool {
    let header = padded(bytes);
    let sender = Sender::parse(Origin { has_header: true, ..Origin::default() }, &header);
    for gid in [sender.gid, sender.sent_to] {
        assert!(header.windows(4).any(|four| four == &gid.unwrap().0[12..]));
    }
    assert!(sender.flow_label < 1 << 20);
    true
}
