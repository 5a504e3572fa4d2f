//! Times `verbs pingpong` against `ibv_rc_pingpong`, each as both server and client.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Folders;
use super::report::{Report, Row};
use crate::cargo;
use crate::guest::Script;

const PEER: &str = "ibv_rc_pingpong";

/// Message sizes, each with a number of exchanges that takes about a second under emulation.
const SIZES: [(u32, u32); 3] = [(8, 4000), (4096, 2000), (1 << 20, 20)];

/// Both programs get every setting that bears on speed, so their defaults play no part.
const SETTINGS: &str = "-d rxe0 -g 1 -m 1024 -r 500";

/// The only round with `-c`, whose time does not count: `verbs` checks every byte of every message,
/// and the peer one byte of each page, after its last message.
const CHECKED_ROUND: usize = 0;

/// `pingpong LOG PORT COMMAND...` keeps what both ends print. The client comes last in the log.
const FUNCTION: &str = r#"pingpong() {
    log=$1 port=$2
    shift 2
    timeout 120 "$@" -p "$port" > /run/server.log 2>&1 &
    until [ -n "$(ss -Hltn "sport = :$port")" ] || ! kill -0 $! 2> /dev/null; do sleep 0.1; done
    timeout 120 "$@" -p "$port" 127.0.0.1 > /run/client.log 2>&1 && wait $! ||
        { echo "$* failed:"; cat /run/server.log /run/client.log; exit 1; }
    cat /run/server.log /run/client.log > "$log"
}"#;

const FIRST_PORT: u16 = 18600;

pub struct Pingpongs {
    folder: PathBuf,
    rounds: usize,
    cases: Vec<Case>,
}

struct Case {
    name: String,
    arguments: String,
}

impl Pingpongs {
    /// The logs go to `folder`.
    pub fn new(folder: &Path, quick: bool) -> Self {
        let (rounds, shortening) = if quick { (1, 10) } else { (9, 1) };
        let mut cases = Vec::new();
        for (mode, flag) in [("polling", ""), ("events", " -e")] {
            cases.extend(SIZES.map(|(size, exchanges)| Case {
                name: format!("{mode}/{size}"),
                arguments: format!("{SETTINGS} -s {size} -n {}{flag}", exchanges / shortening),
            }));
        }
        Self { folder: folder.to_owned(), rounds, cases }
    }

    /// Builds `verbs`, and adds the runs to `script`. The programs take turns at going first.
    pub fn add_to(&self, script: &mut Script, folders: &Folders) -> Result<()> {
        cargo::run(&mut cargo::command("build --release --package rdma-verbs-tools"))?;
        let verbs = folders.target_directory.join("release/verbs");
        let mut programs = [("ours", vec![verbs, "pingpong".into()]), ("peer", vec![PEER.into()])];
        let mut port = FIRST_PORT;
        script.code(FUNCTION);
        for round in CHECKED_ROUND..=self.rounds {
            script.code(&format!("echo Pingpong round {round} of {}", self.rounds));
            for case in &self.cases {
                for (side, program) in &programs {
                    let mut words = vec![self.log(case, side, round), port.to_string().into()];
                    words.extend_from_slice(program);
                    words.extend(case.arguments.split(' ').map(PathBuf::from));
                    words.extend((round == CHECKED_ROUND).then(|| "-c".into()));
                    script.line("pingpong", words);
                    port += 1;
                }
            }
            programs.reverse();
        }
        Ok(())
    }

    /// The median round trip of each case.
    pub fn report(&self) -> Result<Report> {
        let rows = self.cases.iter().map(|case| {
            let (ours, peer) = (self.median(case, "ours")?, self.median(case, "peer")?);
            let row = Row::cost(format!("rxe/pingpong/{}", case.name), ours, (PEER, peer), "us");
            Ok(row.with_target(Some(1.0)))
        });
        rows.collect::<Result<_>>().map(Report)
    }

    fn median(&self, case: &Case, side: &str) -> Result<f64> {
        let times = (CHECKED_ROUND..=self.rounds).map(|round| {
            let log = self.log(case, side, round);
            round_trip(&fs::read_to_string(&log)?).with_context(|| format!("in {log:?}"))
        });
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.remove(CHECKED_ROUND);
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    fn log(&self, case: &Case, side: &str, round: usize) -> PathBuf {
        self.folder.join(format!("pingpong-{}-{side}-{round}.log", case.name.replace('/', "-")))
    }
}

/// The microseconds of the last result in `log`.
pub fn round_trip(log: &str) -> Result<f64> {
    // The peer reports a failed `-c` in words only.
    ensure!(!log.contains("invalid data"), "the wrong bytes arrived");
    let result = log.lines().rev().find_map(|line| line.strip_suffix(" usec/iter"));
    let (_, time) = result.and_then(|line| line.rsplit_once(' ')).context("there is no result")?;
    Ok(time.parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_time_counts_unless_the_bytes_were_wrong() {
        let server = "10 iters in 0.01 seconds = 900.00 usec/iter\n";
        let client = "160 bytes in 0.00 seconds = 0.1 Mbit/sec\n\
                      10 iters in 0.00 seconds = 148.25 usec/iter\n";
        assert_eq!(round_trip(&format!("{server}{client}")).unwrap(), 148.25);
        assert!(round_trip(&format!("{server}invalid data in page 0\n{client}")).is_err());
        assert!(round_trip("").is_err());
    }
}
