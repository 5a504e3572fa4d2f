//! `verbs devinfo`. Its text is that of rdma-core 44's `ibv_devinfo`, which scripts parse.

use crate::numbers::number;
use crate::output::{ReaderGone, say, warn};
use anyhow::{Result, ensure};
use rdma_verbs::{Device, LinkLayer, Mtu, PortAttributes, PortState, Transport};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  verbs devinfo\n  verbs devinfo -d rxe0 -i 1")]
pub struct Options {
    /// Print only this device
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    device: Option<String>,
    /// Print only this port of each device
    #[arg(short = 'i', long = "ib-port", value_name = "PORT", value_parser = number(1..=u8::MAX))]
    port: Option<u8>,
    /// Print only the names of all devices
    #[arg(short, long)]
    list: bool,
}

pub fn run(options: &Options) -> Result<()> {
    match &options.device {
        _ if options.list => print_names(),
        Some(name) => print_device(&Device::find(name)?, options.port),
        None => print_all(options.port),
    }
}

fn print_names() -> Result<()> {
    let devices = Device::list()?;
    say!("{} HCA{} found:", devices.len(), if devices.len() == 1 { "" } else { "s" })?;
    for device in devices {
        say!("\t{}", device.name())?;
    }
    say!("")
}

fn print_all(port: Option<u8>) -> Result<()> {
    let (driven, unsupported): (Vec<_>, Vec<_>) =
        Device::list()?.into_iter().partition(|device| device.provider().is_some());
    for device in unsupported {
        warn(format_args!("{:?} is unsupported: no provider drives it", device.name()));
    }
    let mut failed = 0;
    for device in &driven {
        match print_device(device, port) {
            Ok(()) => {}
            Err(error) if error.is::<ReaderGone>() => return Err(error),
            Err(error) => {
                warn(format_args!("{:?}: {error:#}", device.name()));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} devices could not be printed", driven.len());
    Ok(())
}

fn print_device(device: &Device, only_port: Option<u8>) -> Result<()> {
    let context = device.open()?;
    let attributes = context.attributes();
    let numbers = only_port.map_or(1..=attributes.phys_port_cnt, |port| port..=port);
    let ports = numbers.map(|number| Ok((number, context.query_port(number)?)));
    let ports = ports.collect::<Result<Vec<_>>>()?;

    say!("hca_id:\t{}", device.name())?;
    say!("\ttransport:\t\t\t{}", transport(device.transport()))?;
    if !attributes.fw_ver.is_empty() {
        say!("\tfw_ver:\t\t\t\t{}", attributes.fw_ver)?;
    }
    say!("\tnode_guid:\t\t\t{}", guid(attributes.node_guid))?;
    say!("\tsys_image_guid:\t\t\t{}", guid(attributes.sys_image_guid))?;
    say!("\tvendor_id:\t\t\t0x{:04x}", attributes.vendor_id)?;
    say!("\tvendor_part_id:\t\t\t{}", attributes.vendor_part_id.cast_signed())?;
    say!("\thw_ver:\t\t\t\t0x{:X}", attributes.hw_ver)?;
    if let Some(board) = &attributes.board_id {
        say!("\tboard_id:\t\t\t{board}")?;
    }
    say!("\tphys_port_cnt:\t\t\t{}", attributes.phys_port_cnt)?;
    ports.iter().try_for_each(|(number, port)| print_port(*number, port))
}

fn print_port(number: u8, port: &PortAttributes) -> Result<()> {
    say!("\t\tport:\t{number}")?;
    say!("\t\t\tstate:\t\t\t{}", state(port.state))?;
    say!("\t\t\tmax_mtu:\t\t{}", mtu(port.max_mtu))?;
    say!("\t\t\tactive_mtu:\t\t{}", mtu(port.active_mtu))?;
    say!("\t\t\tsm_lid:\t\t\t{}", port.sm_lid)?;
    say!("\t\t\tport_lid:\t\t{}", port.lid)?;
    say!("\t\t\tport_lmc:\t\t0x{:02x}", port.lmc)?;
    say!("\t\t\tlink_layer:\t\t{}\n", link_layer(port.link_layer))
}

fn guid(guid: u64) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (guid >> shift) as u16)).join(":")
}

fn transport(transport: Transport) -> String {
    let name = match transport {
        Transport::INFINIBAND => "InfiniBand",
        Transport::IWARP => "iWARP",
        Transport::USNIC => "usNIC",
        Transport::USNIC_UDP => "usNIC UDP",
        Transport::UNSPECIFIED => "unspecified",
        _ => "invalid transport",
    };
    format!("{name} ({})", transport.0)
}

fn state(state: PortState) -> String {
    let name = match state {
        PortState::DOWN => "PORT_DOWN",
        PortState::INIT => "PORT_INIT",
        PortState::ARMED => "PORT_ARMED",
        PortState::ACTIVE => "PORT_ACTIVE",
        _ => "invalid state",
    };
    format!("{name} ({})", state.0)
}

fn mtu(mtu: Mtu) -> String {
    let name = mtu.bytes().map_or("invalid MTU".into(), |bytes| bytes.to_string());
    format!("{name} ({})", mtu.0)
}

fn link_layer(layer: LinkLayer) -> &'static str {
    match layer {
        LinkLayer::UNSPECIFIED => "Unspecified",
        LinkLayer::INFINIBAND => "InfiniBand",
        LinkLayer::ETHERNET => "Ethernet",
        _ => "Unknown",
    }
}
