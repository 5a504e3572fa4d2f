//! The command line, and the output.

use crate::{assert_fails, succeeded, verbs};
use std::fs::File;
use std::io;

#[test]
fn bad_flags_are_explained() {
    for (arguments, reason) in [
        ("pingpong --loopback -s 4Q", "such as 4096, 0x1000, 64K or 1MiB"),
        ("pingpong --loopback -m 1500", "256, 512, 1024, 2048 or 4096"),
        ("pingpong --loopback -n 0", "from 1 to"),
        ("pingpong --loopback -r 0", "from 1 to"),
        ("pingpong --loopback -l 16", "from 0 to 15"),
        ("pingpong --loopback localhost", "cannot be used with"),
        ("pingpong -p 65536 localhost", "from 1 to 65535"),
        ("pingpong localhost:18515", "give the port with -p"),
        ("perf send --loopback", "<MEASURE>"),
        ("perf send bw --loopback -s 8,,16", "such as 4096"),
        ("perf send bw --loopback -s 8 -a", "cannot be used with"),
        ("perf send bw --loopback -n 5 -D 1", "cannot be used with"),
        ("perf send bw --loopback -D 0", "seconds above 0"),
        ("perf send bw --loopback -D nan", "seconds above 0"),
        ("perf send bw --loopback -q 0", "from 1 to"),
        ("devinfo -i 0", "from 1 to 255"),
    ] {
        assert_fails(&verbs(arguments).output().unwrap(), 2, reason);
    }
}

#[test]
fn every_flag_of_the_c_tools_is_taken_and_an_unknown_device_is_named() {
    for arguments in [
        "pingpong -p 0x4853 -d absent -i 1 -s 64K -m 4096 -r 1 -n 5000000000 -l 1 -e -g 0 -c [::1]",
        "pingpong --port=1 --ib-dev=absent --ib-port=1 --size=1MiB --mtu=256 --rx-depth=1 \
         --iters=1 --sl=1 --events --gid-idx=0 --chk localhost",
        "pingpong --loopback -d first -d absent",
        "perf write bw --port=1 --ib-dev=absent --ib-port=1 --all --iters=5000000000 --qp=2 \
         --tx-depth=8 --rx-depth=8 --post_list=2 --bidirectional --inline_size=0 localhost",
        "perf read lat --ib-dev=absent --size=1K --duration=1 --loopback",
        "devinfo --ib-dev=absent --ib-port=1",
    ] {
        assert_fails(&verbs(arguments).output().unwrap(), 1, "no device is named \"absent\"");
    }
}

#[test]
fn a_closed_pipe_ends_quietly_and_a_full_disk_does_not() {
    for arguments in
        ["devinfo -l", "devices", "asyncwatch --json", "gids --json", "completions zsh", "--help"]
    {
        let (_, closed) = io::pipe().unwrap();
        let output = verbs(arguments).stdout(closed).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    }

    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = verbs("devinfo -l").stdout(full).output().unwrap();
    assert_fails(&output, 1, "cannot write to standard output");
}

#[test]
fn every_command_has_examples_and_completions() {
    let help = succeeded(&verbs("--help").output().unwrap());
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"perf"), "{help}");
    let script = succeeded(&verbs("completions bash").output().unwrap());
    for command in commands.into_iter().filter(|command| *command != "help") {
        let help = succeeded(&verbs(&format!("{command} --help")).output().unwrap());
        assert!(help.contains("Examples:\n"), "{help}");
        assert!(script.contains(&format!("verbs,{command})")), "{command}");
    }
}
