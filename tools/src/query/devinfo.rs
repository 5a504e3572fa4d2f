//! `verbs devinfo`.

use super::{Selection, answers, devices, json, text};
use crate::output::{self, printable, say};
use anyhow::Result;
use rdma_verbs::Device;

const EXAMPLES: &str = "Examples:
  verbs devinfo
  verbs devinfo -v -d rxe0 -i 1
  verbs devinfo --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Print only the names of all devices
    #[arg(short, long)]
    list: bool,
    /// Print every attribute, as --json always does
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let selection = &options.selection;
    match (options.list, selection.json) {
        (true, true) => devices::print_json(),
        (true, false) => print_names(),
        (false, true) => selection
            .describe(|all| output::json(&all.iter().map(json::device).collect::<Vec<_>>())),
        (false, false) => selection.describe(|all| {
            let texts = answers(all).map(|answer| text::device(answer, options.verbose));
            texts.reduce(|all, text| all + "\n" + &text).map_or(Ok(()), output::line)
        }),
    }
}

fn print_names() -> Result<()> {
    let devices = Device::list()?;
    say!("{} HCA{} found:", devices.len(), if devices.len() == 1 { "" } else { "s" })?;
    for device in devices {
        say!("\t{}", printable(device.name()))?;
    }
    say!("")
}
