//! `verbs perf`: the latency and the bandwidth of sends, writes, reads and atomics.

mod bandwidth;
mod control;
mod cores;
mod end;
mod handshake;
mod latency;
mod memory;
mod options;
mod post;
mod report;
mod round;
mod session;
mod stopwatch;
mod verify;

pub use options::Options;

use crate::link::Link;
use crate::tuning::SLOWEST_LINK;
use crate::watchdog::Watchdog;
use anyhow::Result;
use cores::Spinner;
use end::End;
use report::Report;
use session::Session;
use std::time::Duration;

pub fn run(options: &Options) -> Result<()> {
    options.check()?;
    let mut end = End::new(options)?;
    options.rendezvous.run(|link| run_end(&mut end, link, options))
}

fn run_end(end: &mut End, link: Link, options: &Options) -> Result<()> {
    if options.rendezvous.loopback {
        cores::pin(link.role)?;
    }
    let peer = handshake::run(end, &link, options)?;
    // The lanes share the link, so none may complete before all have moved a message.
    let in_flight = 2 * options.largest_size() as u64 * u64::from(options.qps);
    let patience = link.timeout + Duration::from_secs(in_flight / SLOWEST_LINK);
    let watchdog = Watchdog::start(end.control.qp.handle(), Some(link), patience)?;

    let spinner = Spinner::new(&watchdog, peer.shares_core);
    let mut report = Report::new(options);
    let mut measure = || {
        end.use_idle_once(spinner)?;
        options.sizes().into_iter().try_for_each(|size| {
            report.add(size, Session::new(end, options, &peer, spinner, size)?.run()?)
        })
    };
    measure().map_err(|error| watchdog.explain(error))?;
    watchdog.finish()?;
    report.finish()
}
