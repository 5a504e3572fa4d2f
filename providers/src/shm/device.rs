//! `shm0`, and the test devices that are made of the same code.

use super::address::{self, Address};
use super::context::Context;
use super::{lock, random};
use crate::contract::{
    self, DeviceInfo, Error, ErrorKind, OpenOptions, Provider, Result, Transport,
};
use crate::soft::{Faults, Limits};
use std::sync::{Arc, Mutex};

/// Which device a context belongs to.
#[derive(Clone)]
pub(super) struct Identity {
    pub(super) limits: Limits,
    /// Its place in its test network.
    pub(super) index: u16,
    network: Option<TestNetwork>,
    /// Asked only to word an error.
    pub(super) has_kernel_device: fn() -> bool,
}

impl Identity {
    /// It is worked out anew for each context, as a process may change its user or its namespace.
    pub(super) fn address(&self, verb: &'static str) -> Result<Address> {
        Address::here(verb, self.network_id())
    }

    pub(super) fn guid(&self, verb: &'static str, user: u32) -> Result<u64> {
        Ok(address::guid(verb, self.network_id(), user)?.wrapping_add(self.index.into()))
    }

    fn network_id(&self) -> u32 {
        self.network.as_ref().map_or(0, |network| network.id)
    }

    pub(super) fn faults(&self) -> Option<Faults> {
        self.faults_of(self.index)
    }

    pub(super) fn faults_of(&self, index: u16) -> Option<Faults> {
        lock(&self.network.as_ref()?.devices).get(usize::from(index)).cloned()
    }
}

struct Device {
    info: DeviceInfo,
    identity: Identity,
}

impl Device {
    fn create(name: String, identity: Identity) -> Result<Arc<dyn contract::Device>> {
        let info = DeviceInfo {
            name,
            guid: identity.guid("get_device_list", rustix::process::geteuid().as_raw())?,
            transport: Transport::INFINIBAND,
            node_type: contract::NodeType::CHANNEL_ADAPTER,
            kernel_index: None,
            provider: Some(Provider::Shm),
        };
        Ok(Arc::new(Self { info, identity }))
    }
}

impl contract::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_active(&self) -> bool {
        !self.identity.faults().is_some_and(|faults| faults.is_port_down())
    }

    fn open(&self, _: &OpenOptions) -> Result<Box<dyn contract::Context>> {
        Ok(Box::new(Context::open(self.identity.clone())?))
    }
}

pub(crate) fn built_in(has_kernel_device: fn() -> bool) -> Result<Arc<dyn contract::Device>> {
    Device::create(
        "shm0".into(),
        Identity { limits: Limits::default(), index: 0, network: None, has_kernel_device },
    )
}

/// Devices that reach each other and nothing else.
#[derive(Clone, Debug)]
pub struct TestNetwork {
    id: u32,
    devices: Arc<Mutex<Vec<Faults>>>,
}

impl Default for TestNetwork {
    fn default() -> Self {
        Self { id: (random() as u32).max(1), devices: Arc::default() }
    }
}

impl TestNetwork {
    /// Adds a device, and gives the control of its faults.
    pub fn add(&self, limits: Limits) -> Result<(Arc<dyn contract::Device>, Faults)> {
        const VERB: &str = "add_device";
        limits.check(VERB)?;
        let (faults, mut devices) = (Faults::default(), lock(&self.devices));
        let full = |_| {
            Error::new(ErrorKind::LimitExceeded, VERB, "a test network holds at most 65536 devices")
        };
        let index = u16::try_from(devices.len()).map_err(full)?;
        devices.push(faults.clone());
        let identity =
            Identity { limits, index, network: Some(self.clone()), has_kernel_device: || false };
        Ok((Device::create(format!("test{index}"), identity)?, faults))
    }
}
