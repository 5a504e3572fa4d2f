//! `verbs asyncwatch`.

use super::json::Identity;
use crate::output::{ReaderGone, printable, say};
use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use rdma_verbs::{Context, Device, Event, EventKind, Provider, Subject};
use serde::Serialize;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::SystemTime;

/// How often to look whether the device is still there.
const PAUSE_MILLIS: u16 = 500;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  verbs asyncwatch\n  verbs asyncwatch -d rxe0 --json")]
pub struct Options {
    /// The device [default: $RDMA_VERBS_DEVICE, or a kernel device, or shm0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    device: Option<String>,
    /// Print each event as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Record {
    /// Seconds since 1970.
    time: f64,
    event: Option<&'static str>,
    code: u32,
    port: Option<u8>,
    message: String,
    device: Identity,
}

pub fn run(options: &Options) -> Result<()> {
    let context = options.device.as_deref().map_or_else(Context::open_default, Context::open)?;
    let (device, events, stdout) = (context.device(), context.event_fd()?, io::stdout());
    if !options.json {
        say!("{}: async event FD {}", printable(device.name()), events.as_raw_fd())?;
    }
    loop {
        while let Some(event) = context.try_event()? {
            say!("{}", if options.json { json(device, event)? } else { text(event) })?;
            ensure!(event.kind != EventKind::DEVICE_FATAL, "{:?}: {event}", device.name());
        }
        // A pipe without a reader reports an error, whatever is asked of it.
        let mut watched = [
            PollFd::new(events, PollFlags::POLLIN),
            PollFd::new(stdout.as_fd(), PollFlags::empty()),
        ];
        poll(&mut watched, PAUSE_MILLIS)?;
        ensure!(watched[1].any() != Some(true), ReaderGone);
        // rxe and siw do not announce their deletion, and it waits for this program to leave.
        let is_same = |other: &Device| {
            (other.kernel_index(), other.guid()) == (device.kernel_index(), device.guid())
        };
        // A roce device that was named is in no list.
        let is_there =
            device.provider() == Some(Provider::Roce) || Device::list()?.iter().any(is_same);
        ensure!(is_there, "{:?} has been removed", device.name());
    }
}

fn port(event: Event) -> Option<u8> {
    if let Subject::Port(port) = event.subject { Some(port) } else { None }
}

/// The line of `ibv_asyncwatch`.
fn text(event: Event) -> String {
    let name = event.kind.name().map_or("unexpected".into(), |name| format!("IBV_EVENT_{name}"));
    format!("  event_type {name} ({}), port {}", event.kind.0, port(event).unwrap_or(0))
}

fn json(device: &Device, event: Event) -> Result<String> {
    let record = Record {
        time: SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64(),
        event: event.kind.name(),
        code: event.kind.0,
        port: port(event),
        message: event.kind.to_string(),
        device: Identity::of(device),
    };
    Ok(serde_json::to_string(&record)?)
}
