//! Each message of each handshake, cut off or replaced.

use crate::assert_explains;
use crate::pair::Pair;
use rdma_verbs::Endpoint;

const ENDPOINTS: usize = 1064;
const TARGET: usize = ENDPOINTS + 2 * Endpoint::LEN;

/// A command, and an offset within each message of its handshake.
const HANDSHAKES: [(&str, &[usize]); 3] = [
    // The program, the version, the settings, the seed, the core, the longest round, the endpoints
    // and the target.
    ("perf write bw", &[0, 5, 13, 20, 1044, 1052, 1060, ENDPOINTS, TARGET - 9, TARGET]),
    // The address, the last word and the settings.
    ("pingpong", &[0, 30, 54, 70]),
    // The first address, a further one, and one of the unused.
    ("pingpong --transport srq -q 2", &[30, 52, 9000]),
];

/// From each offset on, first the server and then the client gets only `rest`.
fn spoil(rest: Option<u8>, reason: &str) {
    for (command, offsets) in HANDSHAKES {
        for (victim, &start) in offsets.iter().flat_map(|start| [(0, start), (1, start)]) {
            let pass = move |end, offset, byte| {
                if end == victim && offset >= start { rest } else { Some(byte) }
            };
            let output = Pair::relayed(command, command, pass).output(victim);
            assert_explains(&output, 1, "the handshake with 127.0.0.1 failed: ");
            assert_explains(&output, 1, reason);
        }
    }
}

#[test]
fn a_cut_off_handshake_is_named() {
    spoil(None, "the peer closed the connection");
}

/// All ones also make every number as large as it can be.
#[test]
fn garbage_is_refused() {
    spoil(Some(0xff), "");
}

#[test]
fn a_peers_sizes_are_only_compared() {
    // The first digit of SIZE, which follows the address, `done` and three short fields.
    let size = |offset, byte| if offset == 57 + 8 && byte == b'0' { b'f' } else { byte };
    let server = Pair::start("pingpong", "pingpong", size).output(0);
    assert_explains(&server, 1, "-s is 4096 here but 17293822569102708736 at the peer");

    // A high byte of the target's length.
    let length = |offset, byte| if offset == TARGET + 17 { 0x7f } else { byte };
    let server = Pair::start("perf write bw", "perf write bw", length).output(0);
    assert_explains(&server, 1, "bytes of memory, but the test needs 65536");
}
