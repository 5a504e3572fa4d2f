//! `verbs perf`. Its figures are checked against each other, never against a time.

use crate::pair::{Change, OUT_OF_REACH, Pair, UNCHANGED};
use crate::{assert_explains, assert_fails, keep_to_one_core, succeeded, verbs};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const TESTS: [&str; 8] = [
    "send lat",
    "send bw",
    "write lat",
    "write bw",
    "read lat",
    "read bw",
    "atomic lat",
    "atomic bw",
];

/// Offsets in the handshake.
const VERSION: usize = 14;
const SEED_LOW_BYTE: usize = 1047;
const MACHINE_OF_FIRST_GID: usize = 1064 + 25 + 3;

/// Runs a test, and gives each row's size and iterations.
fn measure(arguments: &str) -> Vec<(u64, u64)> {
    let output = verbs(&format!("perf {arguments} --loopback --json")).output().unwrap();
    assert!(output.status.success(), "{arguments}: {output:?}");
    let rows: Vec<Value> = serde_json::from_str(&succeeded(&output)).unwrap();
    let check = |row: &Value| {
        let figure = |name: &str| row[name].as_f64().unwrap_or_else(|| panic!("{name} in {row}"));
        if arguments.contains(" lat") {
            assert!(figure("latency_ns_mean") > 0.0 && figure("latency_ns_p50") > 0.0, "{row}");
            assert!(figure("latency_ns_p50") <= figure("latency_ns_p99"), "{row}");
        } else {
            let (rate, bytes) = (figure("messages_per_s"), figure("bytes_per_s"));
            assert!(rate > 0.0 && (rate * figure("size") - bytes).abs() <= bytes / 1e9, "{row}");
        }
        (row["size"].as_u64().unwrap(), row["iterations"].as_u64().unwrap())
    };
    rows.iter().map(check).collect()
}

/// Runs every test that holds `kind`, with sizes on both sides of the inline limit.
fn measure_all(kind: &str, flags: &str, iterations: u64) {
    for test in TESTS.into_iter().filter(|test| test.contains(kind)) {
        let (list, sizes) = match test.starts_with("atomic") {
            true => ("8", &[8][..]),
            false => ("257,1,49,5K", &[257, 1, 49, 5120][..]),
        };
        let expected: Vec<_> = sizes.iter().map(|size| (*size, iterations)).collect();
        assert_eq!(measure(&format!("{test} -s {list} {flags}")), expected, "{test} {flags}");
    }
}

#[test]
fn every_test_runs() {
    measure_all("", "-n 300", 300);
}

#[test]
fn every_test_verifies() {
    measure_all("", "-n 1100 --verify", 1100);
}

#[test]
fn every_test_verifies_foreign_memory() {
    measure_all("", "-n 20 --verify --foreign -I 0", 20);
}

#[test]
fn one_core_is_enough() {
    keep_to_one_core();
    measure_all("", "-n 100 --verify", 100);
    measure_all("", "-n 10 --foreign", 10);
}

#[test]
fn lists_lanes_and_both_directions_are_counted() {
    measure_all("bw", "-n 100 -l 7 -q 3 -t 16 --verify", 300);
    measure_all("bw", "-n 100 -l 7 -q 2 -b", 400);
    measure_all("bw", "-n 100 -b --verify", 200);
}

#[test]
fn the_shallowest_queues_do() {
    measure_all("", "-n 20 -t 1 -r 1 --verify", 20);
    assert_eq!(measure("send bw -s 0 -n 50 -r 1"), [(0, 50)]);
}

#[test]
fn idle_queue_pairs_carry_nothing() {
    measure_all("send", "-n 20 --idle-qps 30", 20);
}

#[test]
fn all_sizes_run_from_2_bytes_to_8_mib() {
    let expected: Vec<_> = (1..=23).map(|power| (1 << power, 2)).collect();
    assert_eq!(measure("write bw -a -n 2"), expected);
}

#[test]
fn a_duration_ends_by_itself() {
    assert!(matches!(measure("send lat -D 0.05")[..], [(8, 1..)]));
    assert!(matches!(measure("read bw -D 0.05 --verify")[..], [(65536, 1..)]));
}

#[test]
fn both_ends_print_the_same_table() {
    let test = "perf write bw -s 8,1K -n 10";
    let [server, client] = Pair::start(test, test, UNCHANGED).outputs().map(|end| succeeded(&end));
    assert_eq!(server, client);
    let first_two = |line: &str| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
    let lines: Vec<_> = client.lines().map(first_two).collect();
    assert_eq!(lines, ["bytes iterations", "8 10", "1024 10"]);
}

/// Each end expects other contents than its peer sends.
#[test]
fn verify_notices_wrong_data() {
    let other_seed: Change = |offset, byte| byte ^ u8::from(offset == SEED_LOW_BYTE);
    for test in TESTS {
        let test = format!("perf {test} -n 5 --verify");
        let ends = Pair::start(&test, &test, other_seed).outputs();
        assert!(ends.iter().all(|end| end.status.code() == Some(1) && end.stdout.is_empty()));
        let noticed = |end: &_| String::from_utf8_lossy(end).contains("invalid data in message 0");
        assert!(ends.iter().any(|end| noticed(&end.stderr[..])), "{test}: {ends:?}");
    }
}

#[test]
fn impossible_settings_are_refused_before_a_peer_comes() {
    for (arguments, reason) in [
        ("send lat -q 2", "-q is for bw only"),
        ("atomic bw -s 16", "always 8 bytes"),
        ("write lat -s 8,0", "at least 1"),
        ("send bw -s 8G", "-s is 8589934592"),
        ("send bw -l 9 -t 8", "-l is 9, but -t is 8"),
        ("send bw -t 4000000000", "-t is 4000000000"),
        ("send bw -r 4000000000", "-r is 4000000000"),
        ("send bw -I 1M", "-I is 1048576"),
        ("send bw --idle-qps 4000000000", "--idle-qps is 4000000001"),
        ("send bw -q 60000 -t 60000", "completions (-q, -t, -r)"),
    ] {
        assert_fails(&verbs(&format!("perf {arguments} --loopback")).output().unwrap(), 1, reason);
    }
}

#[test]
fn unequal_settings_are_named_at_both_ends() {
    for (client, name, usual, other) in [
        ("read bw", "the test", "send bw", "read bw"),
        ("send bw -s 8,1K", "-s", "65536", "8,1024"),
        ("send bw -n 7", "-n", "not given", "7"),
        ("send bw -D 0.5", "-D", "1", "0.5"),
        ("send bw -q 2", "-q", "1", "2"),
        ("send bw -l 2", "-l", "1", "2"),
        ("send bw -b", "-b", "off", "on"),
        ("send bw --idle-qps 3", "--idle-qps", "0", "3"),
        ("send bw --foreign", "--foreign", "off", "on"),
        ("send bw --verify", "--verify", "off", "on"),
    ] {
        let ends = Pair::start("perf send bw", &format!("perf {client}"), UNCHANGED).outputs();
        assert_fails(&ends[0], 1, &format!("{name} is {usual} here but {other} at the peer"));
        assert_fails(&ends[1], 1, &format!("{name} is {other} here but {usual} at the peer"));
    }
}

#[test]
fn strangers_are_refused() {
    let changes: [(Change, _); 2] = [
        (|offset, byte| if offset == VERSION { 0x1b } else { byte }, r"speaks version 000\x1b"),
        (|offset, byte| byte ^ u8::from(offset == MACHINE_OF_FIRST_GID), OUT_OF_REACH),
    ];
    for (change, reason) in changes {
        for end in Pair::start("perf send lat", "perf send lat", change).outputs() {
            assert_fails(&end, 1, reason);
        }
    }
    let [server, _] = Pair::start("perf send lat", "pingpong", UNCHANGED).outputs();
    assert_fails(&server, 1, "it is not `verbs perf`");
}

#[test]
fn a_killed_peer_ends_the_run() {
    for test in ["send lat", "send bw", "write lat", "read bw"] {
        for (victim, survivor) in [(0, 1), (1, 0)] {
            let test = format!("perf {test} -D 600 --timeout 600");
            let mut pair = Pair::start(&test, &test, UNCHANGED);
            pair.running()[victim].kill().unwrap();
            assert_explains(&pair.output(survivor), 1, "peer");
        }
    }
}

/// The target of writes has no progress of its own to tell a working client from a stopped one.
#[test]
fn only_a_stopped_client_is_silent() {
    let test = "perf write bw -s 8 --timeout 2";
    let longer = format!("{test} -D 3");
    Pair::start(&longer, &longer, UNCHANGED).outputs().iter().for_each(|end| drop(succeeded(end)));

    let endless = format!("{test} -D 600");
    let mut pair = Pair::start(&endless, &endless, UNCHANGED);
    kill(Pid::from_raw(pair.running()[1].id().cast_signed()), Signal::SIGSTOP).unwrap();
    assert_fails(&pair.output(0), 1, "the peer was silent for 2s");
}
