use crate::{
    Context, Error, ErrorKind, NodeType, OpenOptions, Provider, Result, Transport, contract,
};
use std::sync::Arc;
use std::{env, fmt};

/// Names the default device.
pub(crate) const DEVICE_VARIABLE: &str = "RDMA_VERBS_DEVICE";

/// An RDMA device, not yet opened.
///
/// ```
/// for device in rdma_verbs::Device::list()? {
///     println!("{} {:016x}", device.name(), device.guid());
/// }
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_device")]
pub struct Device(pub(crate) Arc<dyn contract::Device>);

impl Device {
    /// The kernel's devices, including those that no provider drives, then those that
    /// `RDMA_VERBS_ROCE` asks for, and then the built-in `shm0`.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<Self>> {
        Ok(rdma_verbs_providers::devices()?.into_iter().map(Self).collect())
    }

    /// The device with this name.
    ///
    /// `roce_<interface>` and `roce_<address>` need not be listed. Opening such a device opens a UDP
    /// port, on which RoCE has no authentication.
    pub fn find(name: &str) -> Result<Self> {
        let mut devices = Self::list()?;
        match devices.iter().position(|device| device.name() == name) {
            Some(found) => Ok(devices.swap_remove(found)),
            None => match rdma_verbs_providers::unlisted_device(name) {
                Some(device) => device.map(Self),
                None => Err(missing(name, &devices)),
            },
        }
    }

    /// The device that `RDMA_VERBS_DEVICE` names, or else the first kernel device, or else the first
    /// that `RDMA_VERBS_ROCE` asks for, or else `shm0`.
    ///
    /// Of the kernel devices, those that a provider drives come first, then the active ones, and then
    /// adapters. One that cannot be opened is still chosen, so that a program never ends up on `shm0` unnoticed.
    pub fn find_default() -> Result<Self> {
        Self::default_candidates().map(Self::first_active)
    }

    /// The devices, at least one, among which only their ports' states decide. Adapters come first.
    pub(crate) fn default_candidates() -> Result<Vec<Self>> {
        if let Some(name) = env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty()) {
            return match Self::find(&name.to_string_lossy()) {
                Ok(device) => Ok(vec![device]),
                Err(error) => {
                    Err(error.context(format_args!("{DEVICE_VARIABLE} is set to {name:?}")))
                }
            };
        }
        let rank =
            |device: &Self| (device.provider() == Some(Provider::Shm), device.provider().is_none());
        let mut devices = Self::list()?;
        let best = devices.iter().map(rank).min();
        devices.retain(|device| Some(rank(device)) == best);
        devices.sort_by_key(|device| device.provider() != Some(Provider::System));
        Ok(devices)
    }

    /// Or else the first. A state costs more than a whole listing, so few are asked for.
    pub(crate) fn first_active(mut candidates: Vec<Self>) -> Self {
        let is_alone = candidates.len() == 1;
        let found = candidates.iter().position(|device| is_alone || device.0.is_active());
        candidates.swap_remove(found.unwrap_or(0))
    }

    /// The name, such as `rxe0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.info().name
    }

    /// The node GUID, in host order.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> u64 {
        self.0.info().guid
    }

    /// The transport family.
    pub fn transport(&self) -> Transport {
        self.0.info().transport
    }

    /// What it is in its network.
    pub fn node_type(&self) -> NodeType {
        self.0.info().node_type
    }

    /// The kernel's number for it, which survives a rename. A built-in device has none, and without
    /// netlink it is unknown.
    #[doc(alias = "ibv_get_device_index")]
    pub fn kernel_index(&self) -> Option<u32> {
        self.0.info().kernel_index
    }

    /// The network interface that a port runs on now, if it is in this network namespace.
    pub fn interface(&self, port: u8) -> Option<String> {
        self.0.interface(port)
    }

    /// Its PCI address, such as `0000:3b:00.0`. A software device gives its network card's.
    pub fn pci_address(&self) -> Option<String> {
        Some(self.0.pci()?.address)
    }

    /// The NUMA node of its [PCI function](Self::pci_address), where its buffers are best kept.
    pub fn numa_node(&self) -> Option<u32> {
        self.0.pci()?.numa_node
    }

    /// What drives it, unless [`OpenOptions::force_system`] or `RDMA_VERBS_PROVIDER` says otherwise.
    /// Without a provider it cannot be opened.
    pub fn provider(&self) -> Option<Provider> {
        self.0.info().provider
    }

    /// Opens the device.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        self.open_with(&OpenOptions::default())
    }

    /// Opens the device in a chosen way.
    pub fn open_with(&self, options: &OpenOptions) -> Result<Context> {
        rdma_verbs_providers::process::Process::prepare("open_device")?;
        Context::new(self.clone(), self.0.open(options)?)
    }
}

fn missing(name: &str, devices: &[Device]) -> Error {
    let names: Vec<_> = devices.iter().map(|device| format!("{:?}", device.name())).collect();
    let message = format!("no device is named {name:?}; this machine has {}", names.join(", "));
    match crate::diagnosis::absence("find_device", devices) {
        Some(cause) => cause.context(message),
        None => Error::new(ErrorKind::NoDevice, "find_device", message),
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.info().fmt(f)
    }
}
