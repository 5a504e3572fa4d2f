//! Lists the devices, with their ports and addresses.
//!
//! Run it with `cargo run --example devinfo`.

use rdma_verbs::{Device, Result};

fn main() -> Result<()> {
    let devices = Device::list()?;
    println!("devices: {}", devices.len());
    for device in devices {
        // The list has every device, even one that this library cannot open.
        let Some(provider) = device.provider() else {
            println!("{}: unsupported", device.name());
            continue;
        };
        println!("{}: provider {provider}, GUID {:016x}", device.name(), device.guid());

        let context = device.open()?;
        for number in 1..=context.attributes().phys_port_cnt {
            let port = context.query_port(number)?;
            let (state, link, mtu) = (port.state, port.link_layer, port.active_mtu);
            println!("  port {number}: {state:?}, {link:?}, MTU {mtu}");
            for entry in context.query_gids(number)? {
                println!("    GID {}: {} ({:?})", entry.index, entry.gid, entry.gid_type);
            }
        }
    }
    Ok(())
}
