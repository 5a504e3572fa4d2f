//! No greeting or control message of `verbs perf` makes its parser panic.

use crate::input::{damaged, taken};
use crate::mocks::tcp::{link_hearing, said_by};
use crate::perf::{Options, control::Message, end::End, handshake::greet};
use clap::{Args, Command, FromArgMatches};

thread_local! {
    static TARGET: (End, Options, Vec<u8>) = {
        let words = ["perf", "send", "lat", "-d", "shm0"];
        let matches = Options::augment_args(Command::new("perf")).get_matches_from(words);
        let options = Options::from_arg_matches(&matches).unwrap();
        let end = End::new(&options).unwrap();
        let greeting = said_by(|link| drop(greet(&end, &link, &options)));
        (end, options, greeting)
    };
}

pub fn check(damage: &[u8]) -> bool {
    let round = Message::Round(0).encode().map(u64::to_be_bytes);
    let mut bytes = damaged(round.as_flattened(), damage);
    // Its receive holds no more.
    bytes.truncate(size_of_val(&round));
    if let Some(message) = taken(Message::decode(&bytes)) {
        assert_eq!(message.encode().map(u64::to_be_bytes).as_flattened(), bytes);
    }
    TARGET.with(|(end, options, greeting)| {
        let heard = damaged(greeting, damage);
        let (link, _peer) = link_hearing(&heard);
        let is_taken = taken(greet(end, &link, options)).is_some();
        assert!(is_taken || heard != *greeting);
        is_taken
    })
}
