use crate::{Context, Error, ErrorKind, OpenOptions, Provider, Result, Transport, contract};
use std::sync::Arc;
use std::{env, fmt};

/// Names the default device.
const DEVICE_VARIABLE: &str = "RDMA_VERBS_DEVICE";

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
pub struct Device(Arc<dyn contract::Device>);

impl Device {
    /// Every device of this machine, including those that no provider drives.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<Self>> {
        Ok(rdma_verbs_providers::devices()?.into_iter().map(Self).collect())
    }

    /// The device with this name.
    pub fn find(name: &str) -> Result<Self> {
        let mut devices = Self::list()?;
        match devices.iter().position(|device| device.name() == name) {
            Some(found) => Ok(devices.swap_remove(found)),
            None => Err(missing(format_args!("no device is named {name:?}"), &devices)),
        }
    }

    /// The device that `RDMA_VERBS_DEVICE` names or else the first that a provider drives, an active
    /// one if there is one.
    pub fn find_default() -> Result<Self> {
        if let Some(name) = env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty()) {
            return Self::find(&name.to_string_lossy()).map_err(|error| {
                error.context(format_args!("{DEVICE_VARIABLE} is set to {name:?}"))
            });
        }
        let best = Self::list()?
            .into_iter()
            .min_by_key(|device| (device.provider().is_none(), !device.0.is_active()));
        best.ok_or_else(|| missing("there is no default device", &[]))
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

    /// What drives it. Without a provider it cannot be opened.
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
        Context::new(self.clone(), self.0.open(options)?)
    }
}

fn missing(problem: impl fmt::Display, devices: &[Device]) -> Error {
    let names: Vec<_> = devices.iter().map(|device| format!("{:?}", device.name())).collect();
    let message = match names.as_slice() {
        [] => format!(
            "{problem}: this machine has no RDMA device. As root, make a soft-RoCE one with \
             `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev INTERFACE`"
        ),
        names => format!("{problem}; this machine has {}", names.join(", ")),
    };
    Error::new(ErrorKind::NoDevice, "find_device", message)
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.info().fmt(f)
    }
}
