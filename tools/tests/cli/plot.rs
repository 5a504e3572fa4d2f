//! What `verbs perf` draws: its plot and its progress bar.

use crate::{assert_fails, succeeded, verbs};
use nix::pty::openpty;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;

#[test]
fn a_plot_has_a_point_for_each_figure() {
    let folder = tempfile::tempdir().unwrap();
    for (test, title, points) in [
        ("send lat", "Send latency, one way, on shm0", 9),
        ("read bw", "Read bandwidth on shm0", 3),
    ] {
        let mut command = verbs(&format!("perf {test} --loopback -n 9 -s 1K,0,8 --plot a.svg"));
        succeeded(&command.current_dir(&folder).output().unwrap());
        let svg = fs::read_to_string(folder.path().join("a.svg")).unwrap();
        assert!(svg.contains(title) && svg.contains("1 KiB"), "{svg}");
        assert_eq!(svg.matches("<circle").count(), points);
    }
}

#[test]
fn a_run_that_fails_leaves_the_folder_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("old.svg"), "kept").unwrap();
    for (flags, status, reason) in [
        ("--plot a.png", 2, "must end in .svg"),
        ("--plot absent/a.svg", 1, "cannot write \"absent/a.svg\" (--plot)"),
        ("--plot old.svg -d absent", 1, "no device is named"),
        ("--plot new.svg -d absent", 1, "no device is named"),
    ] {
        let mut command = verbs(&format!("perf send bw --loopback {flags}"));
        assert_fails(&command.current_dir(&folder).output().unwrap(), status, reason);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(fs::read(folder.path().join("old.svg")).unwrap(), b"kept");
}

#[test]
fn a_terminal_shows_progress_and_ctrl_c_gives_the_results_so_far() {
    let (folder, terminal) = (tempfile::tempdir().unwrap(), openpty(None, None).unwrap());
    let child = verbs("perf write bw --loopback -s 4K,8 -D 25 --json --plot a.svg")
        .current_dir(&folder)
        .env("TERM", "xterm")
        .env_remove("NO_COLOR")
        .process_group(0)
        .stdout(Stdio::piped())
        .stderr(terminal.slave)
        .spawn()
        .unwrap();
    let mut frames = BufReader::new(File::from(terminal.master)).split(b'%').map_while(Result::ok);
    let frame = frames.find(|frame| !frame.ends_with(b" 0")).expect("the bar moves");
    // As a terminal does, to both processes.
    killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).unwrap();
    let output = child.wait_with_output().unwrap();

    assert!(String::from_utf8_lossy(&frame).contains("4 KiB ["), "{}", frame.escape_ascii());
    assert_eq!(output.status.signal(), Some(Signal::SIGINT as i32));
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(rows.len() == 1 && rows[0]["size"] == 4096 && rows[0]["iterations"] != 0, "{rows:?}");
    assert!(folder.path().join("a.svg").exists());
}
