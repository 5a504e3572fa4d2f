//! `verbs pingpong`: round trips with itself, or with one of rdma-core's `ibv_*_pingpong`.

mod check;
mod end;
mod handshake;
mod options;
mod plan;
mod queues;
pub mod wire;

pub use options::Options;

use crate::interrupt::Interrupted;
use crate::link::{Link, Missing};
use crate::output::say;
use crate::tuning::SLOWEST_LINK;
use crate::watchdog::Watchdog;
use anyhow::{Result, bail};
use check::{Checker, Peer};
use end::End;
use options::Transport;
use std::time::{Duration, Instant};

pub fn run(options: &Options) -> Result<()> {
    let mut end = End::new(options)?;
    options.rendezvous.run(|link| run_end(&mut end, link, options))
}

fn run_end(end: &mut End, link: Link, options: &Options) -> Result<()> {
    let theirs = handshake::run(end, &link, options)?;
    let peer = if theirs.is_some() { Peer::Verbs } else { Peer::C };
    let check = options.check || theirs.is_some_and(|theirs| theirs.check);
    let (role, plan) = (link.role, end.plan);
    let checker = check.then(|| Checker::new(peer, role, &plan)).transpose()?;
    let in_flight = 2 * plan.size as u64 * u64::from(plan.lanes);
    let patience = link.timeout + Duration::from_secs(in_flight / SLOWEST_LINK);
    let link = (peer == Peer::Verbs).then_some(link);
    let watchdog = Watchdog::start(end.queues.handles[0].clone(), link, patience)?;

    let start = Instant::now();
    let played = end.play(role, options.events, checker, &watchdog);
    let elapsed = start.elapsed();
    let outcome = played.map_err(|error| watchdog.explain(error)).and_then(|()| watchdog.finish());
    let may_lose = matches!(plan.transport, Transport::Uc | Transport::Ud);
    match outcome {
        Ok(()) => say!("{}", results(plan.size as u64, plan.iters, elapsed)),
        Err(error) if error.is::<Interrupted>() && end.received > 0 => {
            say!("{}", results(plan.size as u64, end.received, elapsed)).and(Err(error))
        }
        Err(error) if error.is::<Missing>() && may_lose => {
            bail!("{error}, or a message was lost, which {} does not repeat", plan.transport)
        }
        Err(error) => Err(error),
    }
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
