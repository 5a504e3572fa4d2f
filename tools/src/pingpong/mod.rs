//! `verbs pingpong`: round trips on a reliable connection, with itself or with `ibv_rc_pingpong`.

mod check;
mod end;
mod handshake;
mod options;
mod wire;

pub use options::Options;

use crate::link::Link;
use crate::output::say;
use crate::tuning::SLOWEST_LINK;
use crate::watchdog::Watchdog;
use anyhow::Result;
use check::{Checker, Peer};
use end::End;
use std::time::{Duration, Instant};

pub fn run(options: &Options) -> Result<()> {
    let mut end = End::new(options)?;
    options.rendezvous.run(|link| run_end(&mut end, link, options))
}

fn run_end(end: &mut End, link: Link, options: &Options) -> Result<()> {
    let theirs = handshake::run(end, &link, options)?;
    let peer = if theirs.is_some() { Peer::Verbs } else { Peer::C };
    let check = options.check || theirs.is_some_and(|theirs| theirs.check);
    let checker = check.then(|| Checker::new(peer, end.size)).transpose()?;
    let role = link.role;
    let patience = link.timeout + Duration::from_secs(2 * options.size / SLOWEST_LINK);
    let watchdog =
        Watchdog::start(end.qp.handle(), (peer == Peer::Verbs).then_some(link), patience)?;

    let start = Instant::now();
    end.play(role, options, checker, &watchdog).map_err(|error| watchdog.explain(error))?;
    let elapsed = start.elapsed();
    watchdog.finish()?;
    say!("{}", results(options.size, options.iters, elapsed))
}

fn results(size: u64, iters: u64, elapsed: Duration) -> String {
    let bytes = 2 * u128::from(size) * u128::from(iters);
    let seconds = elapsed.as_secs_f64();
    let megabits_per_second = bytes as f64 * 8.0 / 1e6 / seconds;
    let micros_per_iter = seconds * 1e6 / iters as f64;
    format!(
        "{bytes} bytes in {seconds:.2} seconds = {megabits_per_second:.2} Mbit/sec\n\
         {iters} iters in {seconds:.2} seconds = {micros_per_iter:.2} usec/iter"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_days_adds_up() {
        assert_eq!(
            results(1000, 10_000_000_000, Duration::from_secs(200_000)),
            "20000000000000 bytes in 200000.00 seconds = 800.00 Mbit/sec\n\
             10000000000 iters in 200000.00 seconds = 20.00 usec/iter"
        );
    }
}
