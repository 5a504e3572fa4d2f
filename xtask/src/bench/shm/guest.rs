//! `verbs pingpong` on `shm0` and on `rxe0`, in turns, in one boot.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::bench::median::{median, median_ratio};
use crate::bench::pingpong::round_trip;
use crate::bench::report::Row;
use crate::guest::{End, Guest, Kernel, Script};

/// The smallest useful message, and the program's default.
pub const SIZES: [usize; 2] = [8, 4096];
/// Ours and the peer, each with round trips enough that its first ones do not matter.
const DEVICES: [(&str, u32); 2] = [("shm0", 40_000), ("rxe0", 4000)];
const TARGET: f64 = 10.0;

pub fn name(size: usize) -> String {
    format!("shm/pingpong/{size}")
}

pub fn measure(verbs: &Path, sizes: &[usize], rounds: u32) -> Result<Vec<Row>> {
    let mut script = Script::default();
    script.code(r#"set -e; pingpong() { label=$1; shift; "$@" > /run/log; echo "$label $(tail -n 1 /run/log)"; }"#);
    let mut devices = DEVICES;
    for _ in 0..rounds {
        for &size in sizes {
            for (device, count) in devices {
                let (label, flags) = (label(device, size), format!("-s {size} -n {count}"));
                let words = ["pingpong", "--loopback", "-d", device].into_iter();
                let words = words.chain(flags.split(' ')).map(OsStr::new);
                script
                    .line("pingpong", [label.as_ref(), verbs.as_os_str()].into_iter().chain(words));
            }
        }
        devices.reverse();
    }
    let command = ["sh".as_ref(), "-c".as_ref(), OsStr::from_bytes(script.as_bytes())];
    let outcome = Guest::new(Kernel::V6_12).run(command)?;
    ensure!(outcome.end == End::Exited(0), "{}", outcome.end);

    let output = String::from_utf8_lossy(&outcome.stdout);
    let row = |&size: &usize| {
        let [ours, peer] = DEVICES.map(|(device, _)| {
            let lines = output.lines().filter(|line| line.starts_with(&label(device, size)));
            lines.map(round_trip).collect::<Result<Vec<_>>>()
        });
        let (ours, peer) = (ours?, peer?);
        ensure!(
            [ours.len(), peer.len()] == [rounds as usize; 2],
            "the guest's output is cut short"
        );
        let row = Row::cost(name(size), median(&ours), ("rxe0, emulated", median(&peer)), "us");
        Ok(row.with_ratio(median_ratio(&ours, &peer)).with_target(Some(TARGET)))
    };
    sizes.iter().map(row).collect()
}

fn label(device: &str, size: usize) -> String {
    format!("{device}, {size} B:")
}
