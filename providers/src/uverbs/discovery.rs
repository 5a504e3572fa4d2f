//! Finds the kernel's devices: by netlink, and in sysfs where netlink gives no answer.

use super::node::Node;
use super::sysfs::{Folder, Root, unless};
use crate::contract::{Error, ErrorKind, NodeType, PortState, Result, Transport};
use crate::machine::not_loaded;
use rdma_verbs_sys::nldev::{self, CharDevice, node_type};
use rdma_verbs_sys::uverbs::driver_id;
use std::mem;
use std::sync::Mutex;

const LIST: &str = "get_device_list";
const OPEN: &str = "open_device";

/// The nodes that the last listing found. A device keeps its own until `ib_uverbs` is unloaded, and
/// its index is not used again. Nobody waits for the lock, as a fork may leave it held.
static NODES: Mutex<Vec<(nldev::Device, CharDevice)>> = Mutex::new(Vec::new());

fn swap_nodes(new: Vec<(nldev::Device, CharDevice)>) -> Vec<(nldev::Device, CharDevice)> {
    NODES.try_lock().map(|mut nodes| mem::replace(&mut *nodes, new)).unwrap_or_default()
}

/// A kernel device, whether or not it can be opened.
#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) guid: u64,
    pub(crate) transport: Transport,
    pub(crate) node_type: NodeType,
    /// The kernel's number for it, which only netlink tells.
    pub(crate) index: Option<u32>,
    pub(crate) driver_id: u32,
    /// An error here waits for whoever opens the device, so that it hides no other device.
    pub(super) node: Result<Node>,
    pub(super) root: Root,
}

/// Lists the devices, sorted by name.
pub(crate) fn discover() -> Result<Vec<Device>> {
    discover_in(&Root("/".into()), nldev::Socket::open().ok())
}

pub(super) fn discover_in(root: &Root, netlink: Option<nldev::Socket>) -> Result<Vec<Device>> {
    let mut devices = match netlink.and_then(|socket| by_netlink(root, socket)) {
        Some(devices) => devices,
        None => by_sysfs(root)?,
    };
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(devices)
}

fn by_netlink(root: &Root, mut socket: nldev::Socket) -> Option<Vec<Device>> {
    let (mut known, mut nodes) = (swap_nodes(Vec::new()), Vec::new());
    let devices = socket.devices().ok()?.into_iter().map(|device| {
        let remembered = known.extract_if(.., |(old, _)| *old == device).next();
        let node =
            remembered.map(|(_, node)| node).or_else(|| socket.uverbs_node(device.index).ok());
        let (name, index) = (device.name.clone(), Some(device.index));
        let found = Device::new(root, name, device.node_guid, device.node_type, node.as_ref());
        nodes.extend(node.map(|node| (device, node)));
        Device { index, ..found }
    });
    let devices = devices.collect();
    swap_nodes(nodes);
    Some(devices)
}

fn by_sysfs(root: &Root) -> Result<Vec<Device>> {
    let class = root.class(LIST, "infiniband");
    let names = unless(libc::ENOENT, class.list())?.unwrap_or_default();
    let devices = names.into_iter().map(|name| {
        let folder = class.join(&name);
        let parse_guid = |text: &str| u64::from_str_radix(&text.replace(':', ""), 16).ok();
        let guid = folder.parse("node_guid", parse_guid).unwrap_or_default();
        Device::new(root, name, guid, folder.number("node_type").unwrap_or_default(), None)
    });
    Ok(devices.collect())
}

impl Device {
    /// Without a `node` from netlink, looks for one in sysfs.
    fn new(root: &Root, name: String, guid: u64, node_type: u8, node: Option<&CharDevice>) -> Self {
        let driver_id = match node {
            Some(node) => node.driver_id.unwrap_or(driver_id::UNKNOWN),
            None => driver_in_sysfs(&root.class(LIST, "infiniband").join(&name)),
        };
        let node = match node {
            Some(node) => Ok(Node::new(root, node)),
            None => node_in_sysfs(root, &name).map(|node| Node::new(root, &node)),
        };
        Self {
            name,
            guid,
            transport: transport(node_type),
            node_type: NodeType(node_type),
            index: None,
            driver_id,
            node,
            root: root.clone(),
        }
    }

    /// The same device, if the kernel now gives it another node than it was listed with.
    pub(crate) fn with_new_node(&self) -> Option<Self> {
        let index = self.index?;
        swap_nodes(Vec::new());
        let now = discover().ok()?.into_iter().find(|now| now.index == Some(index))?;
        (now.guid == self.guid && now.node.as_ref().ok() != self.node.as_ref().ok()).then_some(now)
    }

    /// Its sysfs folder, read on behalf of `verb`.
    pub(super) fn folder(&self, verb: &'static str) -> Folder {
        self.root.class(verb, "infiniband").join(&self.name)
    }

    pub(crate) fn is_active(&self) -> bool {
        let ports = self.folder(LIST).join("ports");
        let is_active = |port: &String| {
            let state = ports.join(port).number("state");
            state.is_ok_and(|state| PortState(state) == PortState::ACTIVE)
        };
        ports.list().is_ok_and(|names| names.iter().any(is_active))
    }

    /// Says what would keep anyone from opening it, and how to mend that.
    pub(crate) fn check_node(&self) -> Result<()> {
        self.node.clone()?.check()
    }

    pub(crate) fn board_id(&self) -> Option<String> {
        self.folder(OPEN).text("board_id").ok()
    }

    /// The kernel driver, as a message would name it.
    pub(crate) fn driver_name(&self) -> String {
        match self.driver_id {
            driver_id::RXE => "rxe".into(),
            // Its `device` link leads to the network card beneath it.
            driver_id::SIW => "siw".into(),
            id => (self.folder(OPEN).link_name("device/driver"))
                .unwrap_or_else(|| format!("unknown (id {id})")),
        }
    }
}

fn transport(node_type: u8) -> Transport {
    match node_type {
        node_type::IB_CA | node_type::IB_SWITCH | node_type::IB_ROUTER => Transport::INFINIBAND,
        node_type::RNIC => Transport::IWARP,
        node_type::USNIC => Transport::USNIC,
        node_type::USNIC_UDP => Transport::USNIC_UDP,
        node_type::UNSPECIFIED => Transport::UNSPECIFIED,
        _ => Transport::UNKNOWN,
    }
}

/// sysfs has no driver id, and a device can have any name. But only rxe has a `parent` file, and
/// siw describes itself.
fn driver_in_sysfs(device: &Folder) -> u32 {
    if device.text("parent").is_ok() {
        driver_id::RXE
    } else if device.text("node_desc").is_ok_and(|text| text.starts_with("Software iWARP")) {
        driver_id::SIW
    } else {
        driver_id::UNKNOWN
    }
}

fn node_in_sysfs(root: &Root, device: &str) -> Result<CharDevice> {
    let class = root.class(OPEN, "infiniband_verbs");
    let no_node = format!("{device:?} has no uverbs node");
    let Some(names) = unless(libc::ENOENT, class.list())? else {
        return Err(not_loaded(ErrorKind::NoDevice, OPEN, "ib_uverbs", &no_node));
    };
    let serves_device = |name: &String| class.join(name).text("ibdev").is_ok_and(|of| of == device);
    let name = names.into_iter().find(serves_device).ok_or_else(|| {
        let message = format!("{no_node}: it is being deleted, or serves only the kernel");
        Error::new(ErrorKind::NoDevice, OPEN, message)
    })?;
    let folder = class.join(&name);
    let (major, minor) = folder.device_number()?;
    let abi_version = folder.number("abi_version")?;
    Ok(CharDevice { name, major, minor, abi_version, driver_id: None })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;

    #[test]
    fn a_machine_without_rdma_has_no_devices() {
        assert!(Machine::empty().devices().is_empty());
    }

    #[test]
    fn drivers_are_told_apart_whatever_the_devices_are_called() {
        let machine = Machine::with_rxe();
        machine.add_device("rxe_lookalike", "uverbs1");
        machine.add_device("b", "uverbs2");
        machine.write("sys/class/infiniband/b/node_desc", "Software iWARP stack");
        machine.write("sys/class/infiniband/b/node_type", "4: RNIC");
        machine.add_device("a", "uverbs3");
        machine.write("sys/class/infiniband/a/parent", "eth1");

        let devices = machine.devices();
        let found: Vec<_> = devices.iter().map(|d| (&*d.name, d.driver_id, d.transport)).collect();
        let expected = [
            ("a", driver_id::RXE, Transport::INFINIBAND),
            ("b", driver_id::SIW, Transport::IWARP),
            ("rxe0", driver_id::RXE, Transport::INFINIBAND),
            ("rxe_lookalike", driver_id::UNKNOWN, Transport::INFINIBAND),
        ];
        assert_eq!(found, expected);
        assert_eq!(devices[0].guid, 0x5054_00ff_fe12_3456);
    }

    #[test]
    fn a_broken_device_is_listed_and_hides_no_other() {
        let machine = Machine::with_rxe();
        machine.write("sys/class/infiniband/broken/node_guid", "what");
        let devices = machine.devices();
        let error = devices[0].node.clone().err().unwrap();
        assert!(error.to_string().contains("has no uverbs node"), "{error}");
        assert!(devices[1].node.is_ok());
    }

    #[test]
    fn without_any_uverbs_node_the_module_is_blamed() {
        let machine = Machine::empty();
        machine.write("sys/class/infiniband/mlx5_0/node_type", "1: CA");
        let error = machine.devices()[0].node.clone().err().unwrap();
        assert_eq!(error.remedy(), Some("modprobe ib_uverbs"));
    }

    #[test]
    fn one_active_port_makes_a_device_active() {
        let machine = Machine::with_rxe();
        let device = &machine.devices()[0];
        machine.write("sys/class/infiniband/rxe0/ports/1/state", "1: DOWN");
        assert!(!device.is_active());
        machine.write("sys/class/infiniband/rxe0/ports/2/state", "4: ACTIVE");
        assert!(device.is_active());
    }
}
