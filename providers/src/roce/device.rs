//! Which devices have been asked for. None exists otherwise.

use super::context::Context;
use super::port::Port;
use crate::contract::{
    self, DeviceInfo, Error, ErrorKind, Gid, Mtu, NodeType, OpenOptions, Provider, Result,
    Transport,
};
use crate::machine::{Interface, Quoted};
use std::env;
use std::hash::{BuildHasher, BuildHasherDefault};
use std::net::IpAddr;
use std::sync::Arc;

/// Lists, with commas, the interfaces and addresses that get a device.
pub const VARIABLE: &str = "RDMA_VERBS_ROCE";
const PREFIX: &str = "roce_";
/// The most that a packet adds to its payload: IPv6, UDP, a write's headers and the checksum.
const FRAMING: u32 = 40 + 8 + 32 + 4;

/// One address of an interface.
#[derive(Clone)]
pub struct Device {
    pub(super) info: DeviceInfo,
    pub(super) interface: Interface,
    address: IpAddr,
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (&self.info.name, &self.interface, self.address)
            == (&other.info.name, &other.interface, other.address)
    }
}

/// The devices that the environment asks for. Each is named after its interface or, if an earlier one
/// has that name, after its address.
pub fn listed() -> Result<Vec<Device>> {
    let list = env::var_os(VARIABLE).unwrap_or_default();
    let mut devices: Vec<Device> = Vec::new();
    for place in list.to_string_lossy().split(',').map(str::trim).filter(|place| !place.is_empty())
    {
        let mut device = Device::at(place)
            .map_err(|error| error.context(format_args!("{VARIABLE} is set to {list:?}")))?;
        let is_first = devices.iter().all(|other| other.interface != device.interface);
        let suffix =
            if is_first { device.interface.name.clone() } else { device.address.to_string() };
        device.info.name = format!("{PREFIX}{suffix}");
        if devices.iter().all(|other| other.address != device.address) {
            devices.push(device);
        }
    }
    Ok(devices)
}

/// The device that a name of the form `roce_<interface>` or `roce_<address>` asks for.
pub fn named(name: &str) -> Option<Result<Device>> {
    name.strip_prefix(PREFIX).map(Device::at)
}

impl Device {
    fn at(place: &str) -> Result<Self> {
        const VERB: &str = "find_device";
        let (interface, address) = match place.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(address) => (Interface::with_address(VERB, address)?, address),
            Err(_) => {
                let interface = Interface::named(VERB, place)?;
                let address = interface.address(VERB)?.ok_or_else(|| {
                    let name = Quoted(place);
                    let message = format_args!("the interface {name} needs an IP address");
                    Error::new(ErrorKind::NoDevice, VERB, message)
                        .with_remedy(format_args!("ip address add ADDRESS/PREFIX dev {name}"))
                })?;
                (interface, address)
            }
        };
        let hash = BuildHasherDefault::<fnv::FnvHasher>::default().hash_one(Gid::from(address));
        let info = DeviceInfo {
            name: format!("{PREFIX}{place}"),
            // The first byte marks it as locally administered.
            guid: 0x02 << 56 | hash & (u64::MAX >> 8),
            transport: Transport::INFINIBAND,
            node_type: NodeType::CHANNEL_ADAPTER,
            kernel_index: None,
            provider: Some(Provider::Roce),
        };
        Ok(Self { info, interface, address })
    }

    /// The address that it binds.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Opens the address, or joins those in this process who have.
    pub fn port(&self, verb: &'static str) -> Result<Arc<Port>> {
        Port::open(verb, self.address, self.interface.index)
    }

    /// The largest that fits the interface now.
    pub fn mtu(&self, verb: &'static str) -> Result<Mtu> {
        let room = self.interface.mtu(verb)?.unwrap_or(0).saturating_sub(FRAMING).clamp(256, 4096);
        Ok(Mtu::from_bytes(1 << room.ilog2()).unwrap_or(Mtu::BYTES_256))
    }
}

impl contract::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_active(&self) -> bool {
        self.interface.is_running("find_device").unwrap_or(false)
    }

    fn interface(&self, _: u8) -> Option<String> {
        Some(self.interface.name.clone())
    }

    fn open(&self, _: &OpenOptions) -> Result<Box<dyn contract::Context>> {
        Ok(Box::new(Context::open(self.clone())?))
    }
}
