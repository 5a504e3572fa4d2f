//! `verbs perf`: the latency and the bandwidth of sends, writes, reads and atomics.

mod axis;
mod bandwidth;
pub mod control;
mod cores;
pub mod end;
pub mod handshake;
mod latency;
mod memory;
mod options;
mod plot;
mod post;
mod progress;
mod report;
mod round;
mod session;
mod stopwatch;
mod verify;

pub use options::Options;

use crate::interrupt::{self, Interrupted};
use crate::link::{Link, Role};
use crate::tuning::SLOWEST_LINK;
use crate::watchdog::Watchdog;
use anyhow::Result;
use cores::Spinner;
use end::End;
use handshake::Peer;
use progress::Progress;
use report::Report;
use session::Session;
use std::time::Duration;

pub fn run(options: &Options) -> Result<()> {
    options.check()?;
    options.plot.as_deref().map_or(Ok(()), plot::check_writable)?;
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
    let measured = measure(end, options, &peer, spinner, &mut report);
    let outcome = match measured {
        Ok(()) => watchdog.finish(),
        Err(error) => Err(watchdog.explain(error)),
    };
    if outcome.as_ref().err().is_none_or(|error| error.is::<Interrupted>()) {
        // With `--loopback` the server has the client's command line, but not its part.
        let is_silent = options.rendezvous.loopback && peer.our_role == Role::Server;
        if let Some(path) = options.plot.as_deref().filter(|_| !is_silent) {
            report.plot(path, end.cq.context().device().name())?;
        }
        report.finish()?;
    }
    outcome
}

fn measure(
    end: &mut End,
    options: &Options,
    peer: &Peer,
    spinner: Spinner,
    report: &mut Report,
) -> Result<()> {
    end.use_idle_once(spinner)?;
    let mut progress = Progress::new(options, peer.our_role);
    for (index, size) in options.sizes().into_iter().enumerate() {
        progress.begin(index, size);
        let mut session = Session::new(end, options, peer, spinner, size)?;
        let outcome = session.run(&progress);
        if let Some(totals) =
            session.totals().filter(|_| outcome.is_ok() || interrupt::check().is_err())
        {
            progress.aside(|| report.add(size, totals))?;
        }
        outcome?;
    }
    Ok(())
}
