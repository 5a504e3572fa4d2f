//! `verbs pingpong`.

use crate::pair::{OUT_OF_REACH, Pair};
use crate::{assert_explains, keep_to_one_core, succeeded, verbs};

#[test]
fn loopback_checks_every_message() {
    for flags in ["-s 0", "-s 256", "-s 257 -e", "-s 1M -r 1", "-e"] {
        let output = verbs(&format!("pingpong --loopback -c -n 20 {flags}")).output().unwrap();
        assert!(succeeded(&output).contains("\n20 iters in "), "{flags}");
    }
}

#[test]
fn one_core_is_enough() {
    keep_to_one_core();
    let text = succeeded(&verbs("pingpong --loopback").output().unwrap());
    assert!(text.contains("\n8192000 bytes in "), "{text}");
}

#[test]
fn both_ends_refuse_another_machine() {
    // A digit of the machine's part of the GID, in `LID:QPN:PSN:GID`.
    let elsewhere = |offset, byte| match (offset, byte) {
        (25, b'0') => b'1',
        (25, _) => b'0',
        _ => byte,
    };
    for output in Pair::start("pingpong", "pingpong", elsewhere).outputs() {
        assert_explains(&output, 1, OUT_OF_REACH);
    }
}
