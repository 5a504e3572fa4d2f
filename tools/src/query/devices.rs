//! `verbs devices`. It opens nothing, so it needs no permission.

use super::json::Identity;
use super::{or_dash, words};
use crate::output;
use anyhow::Result;
use rdma_verbs::Device;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  verbs devices\n  verbs devices --json")]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.json {
        return print_json();
    }
    let row = |device: &Device| {
        [
            device.name().into(),
            words::guid(device.guid()),
            device.provider().map_or("unsupported".into(), |provider| provider.to_string()),
            or_dash(device.interface(1)),
            or_dash(device.numa_node()),
            or_dash(device.pci_address()),
        ]
    };
    let rows: Vec<_> = Device::list()?.iter().map(row).collect();
    output::table(["device", "node GUID", "provider", "interface", "NUMA", "PCI"], &rows)
}

pub(super) fn print_json() -> Result<()> {
    output::json(&Device::list()?.iter().map(Identity::of).collect::<Vec<_>>())
}
