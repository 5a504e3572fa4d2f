//! `verbs pingpong`.

use crate::pair::{OUT_OF_REACH, Pair, UNCHANGED};
use crate::{assert_explains, assert_fails, keep_to_one_core, succeeded, verbs};

#[test]
fn loopback_checks_every_message() {
    for flags in ["-s 0", "-s 256", "-s 257 -e", "-s 1M -r 1", "-e"] {
        let output = verbs(&format!("pingpong --loopback -c -n 20 {flags}")).output().unwrap();
        assert!(succeeded(&output).contains("\n20 iters in "), "{flags}");
    }
}

#[test]
fn every_transport_checks_every_message() {
    for (flags, bytes) in [
        ("uc", 4096),
        ("uc -s 1M -r 1 -e", 1 << 20),
        ("ud", 1024),
        ("UD -s 0 -r 1", 0),
        ("ud -s 4K -e", 4096),
        ("srq", 4096),
        ("srq -q 1 -s 7", 7),
        ("srq -q 3 -r 3 -s 1M -e", 1 << 20),
        ("srq -q 255 -s 9", 9),
    ] {
        let arguments = format!("pingpong --loopback -c -n 50 --transport {flags}");
        let text = succeeded(&verbs(&arguments).output().unwrap());
        assert!(text.contains(&format!("\n{} bytes in ", 100 * bytes)), "{flags}: {text}");
    }
}

#[test]
fn flags_that_misfit_the_transport_are_refused() {
    for (flags, reason) in [
        ("-q 2", "-q is for --transport srq only"),
        ("--transport ud -m 256", "-m is not for --transport ud"),
        ("--transport ud -s 4097", "a datagram is one packet, and the port's MTU is 4096"),
        ("--transport srq -r 15", "-r is 15, but 16 queue pairs (-q) need a receive each"),
    ] {
        assert_fails(&verbs(&format!("pingpong --loopback {flags}")).output().unwrap(), 1, reason);
    }
}

#[test]
fn unequal_transports_are_named() {
    for (server, client, reason) in [
        ("rc", "uc", "--transport is rc here but uc at the peer"),
        ("rc", "srq", "do both ends have the same --transport?"),
        ("srq --timeout 1", "rc", "do both ends have the same --transport?"),
        ("srq", "srq -q 3", "-q is 16 here but 3 at the peer"),
    ] {
        let [server, client] = [server, client].map(|end| format!("pingpong --transport {end}"));
        let [server, client] = Pair::start(&server, &client, UNCHANGED).outputs();
        assert_explains(&server, 1, reason);
        assert_explains(&client, 1, "the handshake with 127.0.0.1 failed");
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
    for command in ["pingpong", "pingpong --transport ud"] {
        for output in Pair::start(command, command, elsewhere).outputs() {
            assert_explains(&output, 1, OUT_OF_REACH);
        }
    }
}
