//! The commands that describe devices: `devices`, `devinfo`, `gids` and `asyncwatch`.

pub mod asyncwatch;
pub mod devices;
pub mod devinfo;
pub mod gids;
mod json;
mod text;
mod words;

use crate::numbers::number;
use crate::output::warn;
use anyhow::{Result, ensure};
use rdma_verbs::{Context, Device, GidEntry, PortAttributes};

/// Which devices and ports to describe, and how.
#[derive(clap::Args)]
pub struct Selection {
    /// Print only this device
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    device: Option<String>,
    /// Print only this port of each device
    #[arg(short = 'i', long = "ib-port", value_name = "PORT", value_parser = number(1..=u8::MAX))]
    port: Option<u8>,
    /// Print JSON, which adds the provider, network interface, NUMA node and PCI address
    #[arg(long)]
    json: bool,
}

/// A device, and what it said when it was opened.
struct Surveyed {
    device: Device,
    answer: Result<Answer>,
}

struct Answer {
    context: Context,
    ports: Vec<Port>,
}

struct Port {
    number: u8,
    attributes: PortAttributes,
    gids: Vec<GidEntry>,
}

impl Selection {
    /// Has `print` describe the devices, and then names those that did not answer.
    fn describe(&self, print: impl FnOnce(&[Surveyed]) -> Result<()>) -> Result<()> {
        let survey = |device| Surveyed { answer: self.ask(&device), device };
        if let Some(name) = &self.device {
            let Surveyed { device, answer } = survey(Device::find(name)?);
            return print(&[Surveyed { device, answer: Ok(answer?) }]);
        }
        let all: Vec<_> = Device::list()?.into_iter().map(survey).collect();
        print(&all)?;
        let mut failed = 0;
        for Surveyed { device, answer } in &all {
            let Err(error) = answer else { continue };
            if device.provider().is_none() {
                warn(format_args!("{:?} is unsupported: no provider drives it", device.name()));
            } else {
                warn(format_args!("{:?}: {error:#}", device.name()));
                failed += 1;
            }
        }
        ensure!(failed == 0, "{failed} of {} devices could not be printed", all.len());
        Ok(())
    }

    fn ask(&self, device: &Device) -> Result<Answer> {
        let context = device.open()?;
        let numbers = self.port.map_or(1..=context.attributes().phys_port_cnt, |port| port..=port);
        let port = |number| {
            let attributes = context.query_port(number)?;
            Ok(Port { number, attributes, gids: context.query_gids(number)? })
        };
        let ports = numbers.map(port).collect::<Result<_>>()?;
        Ok(Answer { context, ports })
    }
}

fn answers(all: &[Surveyed]) -> impl Iterator<Item = &Answer> {
    all.iter().filter_map(|surveyed| surveyed.answer.as_ref().ok())
}

/// A table's cell for a value that may be missing.
fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
