//! `verbs`: tools for RDMA devices, on the safe API of `rdma-verbs`.
#![forbid(unsafe_code)]

mod completions;
mod doctor;
mod interrupt;
mod link;
mod loopback;
mod manager;
mod numbers;
mod output;
mod pattern;
mod perf;
mod ping;
mod pingpong;
mod query;
mod rendezvous;
mod software_devices;
mod tuning;
mod watchdog;

use clap::{CommandFactory, Parser};
use query::{asyncwatch, devices, devinfo, gids};
use std::process::ExitCode;

const EXAMPLES: &str = "Examples:
  verbs devices                     what this machine has
  verbs pingpong --loopback         whether the default device works
  verbs perf write bw --loopback    how fast it is
  verbs help perf                   a command's options and examples";

/// Tools for RDMA devices
#[derive(Parser)]
#[command(name = "verbs", version, args_override_self = true, after_help = EXAMPLES)]
enum Command {
    /// Print a device's events as they come, such as a port going down
    Asyncwatch(asyncwatch::Options),
    /// Print a script that completes commands and options in a shell
    Completions(completions::Options),
    /// List the devices, with their providers and network interfaces
    Devices(devices::Options),
    /// Print each device's identity and ports, as ibv_devinfo does
    Devinfo(devinfo::Options),
    /// Find what keeps RDMA from working, on this machine or between two
    Doctor(doctor::Options),
    /// List the live GIDs of each port, with their types and network interfaces
    Gids(gids::Options),
    /// Make or delete a soft-RoCE or soft-iWARP device
    Link(software_devices::Options),
    /// Measure the latency or the bandwidth of sends, writes, reads or atomics
    Perf(perf::Options),
    /// Connect by address and echo a text by read and write, with a peer that may be rping
    Ping(ping::Options),
    /// Bounce messages off a peer, which may be an ibv_*_pingpong, and time them
    Pingpong(pingpong::Options),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Asyncwatch(options) => asyncwatch::run(&options),
        Command::Completions(options) => completions::run(&options, Command::command()),
        Command::Devices(options) => devices::run(&options),
        Command::Devinfo(options) => devinfo::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Gids(options) => gids::run(&options),
        Command::Link(options) => software_devices::run(&options),
        Command::Perf(options) => perf::run(&options),
        Command::Ping(options) => ping::run(&options),
        Command::Pingpong(options) => pingpong::run(&options),
    };
    match result {
        Err(error) if error.is::<interrupt::Interrupted>() => interrupt::exit(),
        Err(error) if !error.is::<output::ReaderGone>() => {
            output::warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
