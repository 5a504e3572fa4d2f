//! Gives the sides their turns, and writes down what they took.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rdma_verbs::Device;
use rdma_verbs_tests::address_of;

use super::side::{Side, calls_between_marks, traced};

const PEER: &str = "rdma-core";
const SIDES: [&str; 4] = [PEER, "raw", "safe", "c"];
/// Each path's device.
const DEVICES: [(&str, &str); 2] = [("rxe", "rxe0"), ("siw", "siw0")];

/// Each case, with turns that take some milliseconds under emulation.
const CASES: [(&str, u32); 11] = [
    ("list", 16),
    ("open", 16),
    ("pd", 128),
    ("register_small", 64),
    ("register_large", 2),
    ("cq", 16),
    ("cq_with_channel", 16),
    ("qp", 8),
    ("connect", 4),
    ("connect_asking", 4),
    ("connect_cm", 2),
];

/// The cases that are whole processes, with their options.
const PROGRAMS: [(&str, &[&str]); 2] = [("devinfo", &[]), ("devinfo_verbose", &["-v"])];
/// A new process takes so long that it gets only this share of the rounds.
const PROCESS_SHARE: usize = 4;

/// Each side's samples, by `PATH/CASE`, in the order of measuring.
#[derive(Default)]
struct Samples(Vec<(String, BTreeMap<&'static str, Vec<f64>>)>);

impl Samples {
    fn add(&mut self, path: &str, case: &str, side: &'static str, sample: f64) {
        let name = format!("{}/{case}", if case == "list" { "all" } else { path });
        let place = self.0.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            self.0.push((name, BTreeMap::new()));
            self.0.len() - 1
        });
        self.0[place].1.entry(side).or_default().push(sample);
    }

    fn write(&self, file: &Path) -> Result<()> {
        Ok(fs::write(file, serde_json::to_vec(&self.0)?)?)
    }
}

struct Programs<'a> {
    /// It holds the build of `peer.c`, and takes the results.
    folder: &'a Path,
    c_library: &'a Path,
    verbs: &'a Path,
}

/// Counts system calls into `calls.json`, and times `rounds` rounds into `times.json`.
pub fn compare(folder: &Path, c_library: &Path, verbs: &Path, rounds: usize) -> Result<()> {
    let (programs, mut calls, mut times) =
        (Programs { folder, c_library, verbs }, Samples::default(), Samples::default());
    programs.count_processes(&mut calls)?;
    programs.time_processes(rounds.div_ceil(PROCESS_SHARE), &mut times)?;
    for (path, device) in DEVICES {
        println!("Measuring {device}");
        programs.count_steps(path, device, &mut calls)?;
        programs.time_steps(path, device, rounds, &mut times)?;
    }
    calls.write(&folder.join("calls.json"))?;
    times.write(&folder.join("times.json"))
}

fn cases_of(path: &str, side: &str) -> impl Iterator<Item = (&'static str, u32)> {
    // Listing is the same on both paths, and iWARP has no endpoints.
    CASES.into_iter().filter(move |(case, _)| {
        !matches!(
            (path, side, *case),
            ("siw", _, "list" | "connect" | "connect_asking") | (_, "safe", "cq" | "connect")
        )
    })
}

/// The sides in a round's order. Each comes first, and after each neighbour, equally often.
fn in_turn<const N: usize>(round: usize) -> [usize; N] {
    let mut order = std::array::from_fn(|place| (place + round / 2) % N);
    if round % 2 == 1 {
        order.reverse();
    }
    order
}

impl Programs<'_> {
    fn in_c(&self, side: &str, program: &Path) -> Command {
        let mut command = Command::new(program);
        if side != PEER {
            command.env("LD_LIBRARY_PATH", self.c_library);
        }
        command
    }

    fn side(&self, side: &str, device: &str) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        match side {
            "raw" | "safe" => _ = command.arg(side),
            _ => command = self.in_c(side, &self.folder.join("peer")),
        }
        command.arg(device).arg(address_of(&Device::find(device)?)?.to_string());
        Ok(command)
    }

    /// The tool is written on the safe level.
    fn devinfo(&self, options: &[&str]) -> [(&'static str, Command); 3] {
        [PEER, "safe", "c"].map(|side| {
            let mut command = Command::new(self.verbs);
            match side {
                "safe" => _ = command.arg("devinfo"),
                _ => command = self.in_c(side, "/usr/bin/ibv_devinfo".as_ref()),
            }
            command.args(options);
            (side, command)
        })
    }

    fn count_processes(&self, calls: &mut Samples) -> Result<()> {
        for (case, options) in PROGRAMS {
            for (side, command) in self.devinfo(options) {
                let log = self.folder.join(format!("{case}-{side}.trace"));
                describe_devices(&mut traced(&command, &log))?;
                let count = calls_between_marks(&log)?.iter().sum::<usize>();
                calls.add("all", case, side, count as f64);
            }
        }
        Ok(())
    }

    fn time_processes(&self, rounds: usize, times: &mut Samples) -> Result<()> {
        for round in 0..rounds {
            for (case, options) in PROGRAMS {
                let mut commands = self.devinfo(options);
                for place in in_turn::<3>(round) {
                    let (side, command) = &mut commands[place];
                    let start = Instant::now();
                    describe_devices(command)?;
                    times.add("all", case, side, start.elapsed().as_secs_f64() * 1e6);
                }
            }
            for side in in_turn::<4>(round).map(|place| SIDES[place]) {
                let mut fresh = Side::start(&mut self.side(side, DEVICES[0].1)?)?;
                times.add("all", "first_list", side, fresh.time("list", 1)?);
                fresh.finish()?;
            }
        }
        Ok(())
    }

    /// A case's first turn may set something up, so its second counts.
    fn count_steps(&self, path: &str, device: &str, calls: &mut Samples) -> Result<()> {
        for name in SIDES {
            let log = self.folder.join(format!("{path}-{name}.trace"));
            let mut side = Side::start(&mut traced(&self.side(name, device)?, &log))?;
            for (case, _) in cases_of(path, name) {
                side.time(case, 1).and_then(|_| side.time(case, 1))?;
            }
            side.finish()?;
            let stretches = calls_between_marks(&log)?;
            let mut second_turns = stretches.iter().skip(3).step_by(4);
            for (case, _) in cases_of(path, name) {
                let count = second_turns.next().context("the trace is cut short")?;
                calls.add(path, case, name, *count as f64);
            }
        }
        Ok(())
    }

    fn time_steps(&self, path: &str, device: &str, rounds: usize, to: &mut Samples) -> Result<()> {
        if rounds == 0 {
            return Ok(());
        }
        let start = |name| Side::start(&mut self.side(name, device)?);
        let mut sides = SIDES.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        for (case, turns) in cases_of(path, PEER) {
            let takes_part =
                |place: &usize| cases_of(path, SIDES[*place]).any(|(own, _)| own == case);
            for round in 0..=rounds {
                for place in in_turn::<4>(round).into_iter().filter(takes_part) {
                    let micros = sides[place].time(case, turns)?;
                    // The first round warms up.
                    if round > 0 {
                        to.add(path, case, SIDES[place], micros);
                    }
                }
            }
        }
        sides.into_iter().try_for_each(Side::finish)
    }
}

fn describe_devices(command: &mut Command) -> Result<()> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let has_all = DEVICES.iter().all(|(_, device)| text.contains(&format!("hca_id:\t{device}")));
    ensure!(output.status.success() && has_all, "{command:?} has printed {text}");
    Ok(())
}
