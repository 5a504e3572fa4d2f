//! `verbs doctor`: finds what keeps RDMA from working, on this machine or between two.
//!
//! It knows few rules. It tries what a program would, and shows the library's errors.

mod connect;
pub mod dialogue;
mod end;
mod machine;
mod report;
mod stages;

use crate::numbers::number;
use crate::rendezvous::Rendezvous;
use anyhow::Result;
use dialogue::Dialogue;
use rdma_verbs::{ConnectOptions, Context, Device};
use report::{Finding, Report};
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  verbs doctor                check this machine
  verbs doctor -d rxe0        check one device
  verbs doctor --listen       test two machines: on the first,
  verbs doctor first.example  and on the second";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// The device that must work [default: the one that programs choose]
    #[arg(short, long)]
    device: Option<String>,
    /// The device's port
    #[arg(short, long, default_value_t = 1, value_parser = number(1..=u8::MAX))]
    ib_port: u8,
    /// Use only the GID in this slot
    #[arg(short, long, value_name = "INDEX", value_parser = number(0..=u32::MAX))]
    gid_index: Option<u32>,
    /// Wait up to 600 seconds for `verbs doctor HOST` elsewhere, and test the path between the two
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "600", value_parser = number(1..=u32::MAX))]
    #[arg(conflicts_with_all = ["host", "loopback"])]
    listen: Option<u32>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    rendezvous: Rendezvous,
}

impl Options {
    fn chosen_device(&self) -> rdma_verbs::Result<Device> {
        self.device.as_deref().map_or_else(Device::find_default, Device::find)
    }

    fn path(&self, context: &Context) -> rdma_verbs::Result<ConnectOptions> {
        let mut path = ConnectOptions::default();
        path.port = self.ib_port;
        let slot = self.gid_index.map(|index| context.query_gid(self.ib_port, index));
        path.gid = slot.transpose()?.map(|entry| entry.gid);
        Ok(path)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut report = Report::new(options.json);
    let verdict = if options.listen.is_some() || options.rendezvous.names_a_peer() {
        between_machines(options, &mut report)
    } else {
        machine::examine(options, &mut report)
    };
    report.finish(verdict)
}

/// Gives the verdict.
fn between_machines(options: &Options, report: &mut Report) -> Result<String, String> {
    let limit = options.listen.map(|seconds| Duration::from_secs(seconds.into()));
    let met = options.rendezvous.run_within(limit, |link| {
        stages::run(&Dialogue::over(link), options, options.chosen_device(), &mut |finding| {
            report.add("path", finding);
        });
        Ok(())
    });
    if let Err(error) = met {
        report.add("path", Finding::fault(stages::REACH, error));
    }
    match report.first_fault("path") {
        None => Ok("RDMA works between the two ends".into()),
        Some(stage) => Err(format!("the first stage that fails is \"{stage}\"")),
    }
}
