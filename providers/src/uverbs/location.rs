//! Where a device sits in the machine.

use super::discovery::Device;
use super::sysfs::Folder;
use crate::contract::PciLocation;
use rdma_verbs_sys::nldev;

const VERB: &str = "locate_device";

impl Device {
    pub(crate) fn interface(&self, port: u8) -> Option<String> {
        match self.index {
            // On Linux 6.1, only netlink knows siw's interface.
            Some(index) => nldev::Socket::open().ok()?.interface(index, port.into()).ok()?,
            None => self.folder(VERB).text(format!("ports/{port}/gid_attrs/ndevs/0")).ok(),
        }
    }

    /// A software device is as near to the memory as the network card beneath it.
    pub(crate) fn pci(&self) -> Option<PciLocation> {
        let of_card = || pci_above(&self.root.class(VERB, "net").join(self.interface(1)?));
        pci_above(&self.folder(VERB)).or_else(of_card)
    }
}

fn pci_above(folder: &Folder) -> Option<PciLocation> {
    let is_pci = |folder: &Folder| folder.link_name("subsystem").is_some_and(|bus| bus == "pci");
    let function = folder.ancestors().into_iter().find(is_pci)?;
    // Without NUMA the file is missing, or holds -1.
    Some(PciLocation { address: function.name()?, numa_node: function.number("numa_node").ok() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;

    const BRIDGE: &str = "sys/devices/pci0000:00/0000:00:1c.0";

    fn with_card(numa_node: &str) -> Machine {
        let machine = Machine::with_rxe();
        for function in [BRIDGE.into(), format!("{BRIDGE}/0000:3b:00.1")] {
            machine.link(&format!("{function}/subsystem"), "../../bus/pci");
        }
        machine.write(&format!("{BRIDGE}/0000:3b:00.1/numa_node"), numa_node);
        machine
    }

    fn card(numa_node: Option<u32>) -> Option<PciLocation> {
        Some(PciLocation { address: "0000:3b:00.1".into(), numa_node })
    }

    #[test]
    fn an_adapter_is_at_its_nearest_pci_function() {
        let machine = with_card("1");
        let folder = format!("{BRIDGE}/0000:3b:00.1/infiniband/mlx5_0");
        machine.write(&format!("{folder}/node_type"), "1: CA");
        machine.link("sys/class/infiniband/mlx5_0", &format!("../../../{folder}"));
        let devices = machine.devices();
        assert_eq!([devices[0].pci(), devices[1].pci()], [card(Some(1)), None]);
    }

    #[test]
    fn a_software_device_is_where_its_card_is() {
        let machine = with_card("-1");
        let folder = format!("{BRIDGE}/0000:3b:00.1/virtio0/net/eth0");
        machine.write(&format!("{folder}/ifindex"), "3");
        machine.link("sys/class/net/eth0", &format!("../../../{folder}"));
        machine.write("sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth0");
        let device = &machine.devices()[0];
        assert_eq!([device.interface(1), device.interface(2)], [Some("eth0".into()), None]);
        assert_eq!(device.pci(), card(None));
    }
}
