//! No datagram makes the connection manager's parser panic, and what it takes is written back alike.
#![no_main]

use rdma_verbs_providers::cm::roce::message::Message;
use rdma_verbs_providers::roce::protocol::Mad;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut mad: Mad = [0; _];
    mad.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    if let Some(message) = Message::parse(&mad) {
        assert_eq!(Message::parse(&message.to_mad()), Some(message));
    }
});
