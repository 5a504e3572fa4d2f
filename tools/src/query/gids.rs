//! `verbs gids`.

use super::json::{GidSlot, Identity};
use super::{Answer, Selection, answers, or_dash};
use crate::output;
use anyhow::Result;
use serde::Serialize;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  verbs gids\n  verbs gids -d rxe0 --json")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
}

#[derive(Serialize)]
struct Row {
    device: String,
    port: u8,
    #[serde(flatten)]
    slot: GidSlot,
    /// Whether the library picks it when it knows nothing of the peer.
    default: bool,
    provider: Option<String>,
    numa_node: Option<u32>,
    pci_address: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    options.selection.describe(|all| {
        let rows: Vec<_> = answers(all).flat_map(rows).collect();
        if options.selection.json {
            return output::json(&rows);
        }
        let titles = ["device", "port", "index", "GID", "type", "interface", "default"];
        output::table(titles, &rows.into_iter().map(cells).collect::<Vec<_>>())
    })
}

fn rows(Answer { context, ports }: &Answer) -> Vec<Row> {
    let device = Identity::of(context.device());
    let mut rows = Vec::new();
    for port in ports {
        let chosen = context.select_gid(port.number, None).ok();
        rows.extend(port.gids.iter().map(|entry| Row {
            device: device.name.clone(),
            port: port.number,
            slot: GidSlot::of(context.device(), port.number, entry),
            default: chosen == Some(*entry),
            provider: device.provider.clone(),
            numa_node: device.numa_node,
            pci_address: device.pci_address.clone(),
        }));
    }
    rows
}

fn cells(Row { device, port, slot, default, .. }: Row) -> [String; 7] {
    let GidSlot { index, gid, gid_type, interface } = slot;
    let default = if default { "yes" } else { "" }.into();
    [device, port.to_string(), index.to_string(), gid, gid_type, or_dash(interface), default]
}
