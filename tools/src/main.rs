//! `verbs`: tools for RDMA devices, on the safe API of `rdma-verbs`.
#![forbid(unsafe_code)]

mod devinfo;
mod link;
mod loopback;
mod numbers;
mod output;
mod pattern;
mod perf;
mod pingpong;
mod rendezvous;
mod tuning;
mod watchdog;

use clap::Parser;
use std::process::ExitCode;

/// Tools for RDMA devices
#[derive(Parser)]
#[command(name = "verbs", version, args_override_self = true)]
enum Command {
    /// Print each device's identity and ports, as ibv_devinfo does
    Devinfo(devinfo::Options),
    /// Measure the latency or the bandwidth of sends, writes, reads or atomics
    Perf(perf::Options),
    /// Bounce messages off a peer, which may be ibv_rc_pingpong, and time them
    Pingpong(pingpong::Options),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Devinfo(options) => devinfo::run(&options),
        Command::Perf(options) => perf::run(&options),
        Command::Pingpong(options) => pingpong::run(&options),
    };
    match result {
        Err(error) if !error.is::<output::ReaderGone>() => {
            output::warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
