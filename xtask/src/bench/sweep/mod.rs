//! Every provider through every interface, over sizes, queue pairs and threads.

mod plan;
mod plot;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use xshell::{Shell, cmd};

use self::plan::{Game, IN_GUEST, NATIVE, RDMA_CORE};
use super::Folders;
use super::median::{median, median_ratio};
use super::perf::{self, nanos_of};
use super::report::{Report, Row};
use crate::guest::{End, Guest, Kernel, Script};
use crate::process::run_silently;
use crate::{apt, capi, cargo, test};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    rows: perf::Options,
    /// Add the games that take seconds each, for one round: the largest sizes, and 10,000 queue pairs
    #[arg(short, long)]
    long: bool,
}

/// The nanoseconds of a message in each round.
type Times = BTreeMap<(Game, &'static str), Vec<f64>>;

pub fn run(Options { rows, long }: &Options, folders: &Folders) -> Result<bool> {
    let selects = |game: &Game| match game.is_native() {
        true => rows.selects(&game.to_string()),
        false => rows.selects_in_guest(&game.to_string()),
    };
    let games = NATIVE.into_iter().chain(IN_GUEST).flat_map(Game::all);
    let games: Vec<_> = games.filter(|game| selects(game) && (*long || !game.is_long())).collect();
    ensure!(!games.is_empty(), "no game is selected; names look like shm/echo/13B/1qp/1thread");

    let (programs, mut times) = (Programs::build(folders)?, Times::new());
    for games in games.chunk_by(|a, b| a.is_native() == b.is_native()) {
        programs.play(games, rows.rounds, &mut times)?;
    }
    let report = Report(games.iter().flat_map(|game| compare(*game, &times)).collect());
    report.publish(&folders.results(), "sweep")?;
    plot::write_all(&folders.results(), &times)?;
    Ok(true)
}

fn compare(game: Game, times: &Times) -> impl Iterator<Item = Row> {
    let interfaces = game.interfaces();
    let (peer_name, peer) = (interfaces[0], &times[&(game, interfaces[0])]);
    interfaces.into_iter().skip(1).map(move |interface| {
        let ours = &times[&(game, interface)];
        Row::cost(format!("{game}/{interface}"), median(ours), (peer_name, median(peer)), "ns")
            .with_ratio(median_ratio(ours, peer))
    })
}

struct Programs {
    bench: PathBuf,
    in_c: PathBuf,
    c_libraries: PathBuf,
    verbs: PathBuf,
}

impl Programs {
    fn build(folders: &Folders) -> Result<Self> {
        apt::install(test::PACKAGES)?;
        std::fs::create_dir_all(folders.results())?;
        let (sh, in_c) = (Shell::new()?, folders.results().join("sweep-peer"));
        let source = folders.workspace_root.join("benches/sweep/peer.c");
        run_silently(cmd!(sh, "gcc -O2 -Wall {source} -o {in_c} -libverbs -lrdmacm"))?;
        cargo::run(&mut cargo::command("build --release --package rdma-verbs-tools"))?;
        Ok(Self {
            bench: super::build("sweep")?,
            in_c,
            c_libraries: capi::build()?,
            verbs: folders.target_directory.join("release/verbs"),
        })
    }

    /// A game's interfaces run back to back, and their order reverses every round.
    fn play(&self, games: &[Game], rounds: u32, times: &mut Times) -> Result<()> {
        let (mut script, mut runs) = (Script::default(), Vec::new());
        for round in 0..rounds {
            for &game in games.iter().filter(|game| round == 0 || !game.is_long()) {
                let mut interfaces = game.interfaces();
                if round % 2 == 1 {
                    interfaces.reverse();
                }
                for interface in interfaces {
                    script.line("env", self.command(game, interface));
                    runs.push((game, interface));
                }
            }
        }
        let file = self.in_c.with_file_name("sweep.sh");
        std::fs::write(&file, script.as_bytes())?;
        let output = if games[0].is_native() {
            let output =
                Command::new("sh").arg("-e").arg(file).stderr(Stdio::inherit()).output()?;
            output.stdout
        } else {
            let guest = Guest::new(Kernel::V6_12).time_limit(Duration::from_secs(7200));
            let outcome = guest.run(["sh".as_ref(), "-e".as_ref(), file.as_os_str()])?;
            ensure!(matches!(outcome.end, End::Exited(_)), "{}", outcome.end);
            outcome.stdout
        };

        let mut results = serde_json::Deserializer::from_slice(&output).into_iter();
        for (game, interface) in runs {
            let result: serde_json::Value =
                results.next().with_context(|| format!("{game}/{interface} failed"))??;
            let nanos = result.as_f64().map_or_else(|| nanos_of(&result), Ok)?;
            times.entry((game, interface)).or_default().push(nanos);
        }
        Ok(())
    }

    /// The arguments of `env`.
    fn command(&self, game: Game, interface: &str) -> Vec<OsString> {
        let program = match interface {
            "tools" => {
                let forced =
                    (game.provider == "system").then(|| "RDMA_VERBS_PROVIDER=system".into());
                let arguments = game.perf_arguments();
                let arguments = arguments.split(' ').map(OsString::from);
                return forced.into_iter().chain([(&self.verbs).into()]).chain(arguments).collect();
            }
            RDMA_CORE => vec![(&self.in_c).into()],
            "c" => {
                let setting = ["LD_LIBRARY_PATH=".as_ref(), self.c_libraries.as_os_str()];
                vec![OsString::from_iter(setting), (&self.in_c).into()]
            }
            _ => vec![(&self.bench).into(), "end".into(), interface.into()],
        };
        [vec![(&self.bench).into(), game.provider.into(), game.argument().into()], program].concat()
    }
}
