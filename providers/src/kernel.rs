//! Pairs each kernel device with the provider that drives it.

use crate::contract::{
    Context, Device, DeviceInfo, Error, ErrorKind, OpenOptions, PciLocation, Provider, Result,
};
use crate::{rxe, siw, system, uverbs};
use rdma_verbs_sys as sys;
use std::env;
use std::sync::Arc;

const VERB: &str = "open_device";

/// Set to `system`, it has libibverbs drive every kernel device.
const PROVIDER_VARIABLE: &str = "RDMA_VERBS_PROVIDER";

/// Every kernel device, sorted by name. A machine with no RDMA stack has none.
pub(crate) fn devices() -> Result<Vec<Arc<dyn Device>>> {
    let found = uverbs::discover()?.into_iter();
    Ok(found.map(|device| Arc::new(KernelDevice::new(device)) as _).collect())
}

struct KernelDevice {
    info: DeviceInfo,
    device: uverbs::Device,
}

impl KernelDevice {
    fn new(device: uverbs::Device) -> Self {
        let info = DeviceInfo {
            name: device.name.clone(),
            guid: device.guid,
            transport: device.transport,
            node_type: device.node_type,
            kernel_index: device.index,
            provider: match device.driver_id {
                sys::rxe::DRIVER_ID => Some(Provider::Rxe),
                sys::siw::DRIVER_ID => Some(Provider::Siw),
                _ => cfg!(feature = "system").then_some(Provider::System),
            },
        };
        Self { info, device }
    }

    fn open_node(&self, options: &OpenOptions) -> Result<Box<dyn Context>> {
        match self.info.provider {
            _ if options.force_system || is_system_forced()? => self.open_system(options),
            Some(Provider::Rxe) => uverbs::open::<rxe::Rxe>(&self.device, options),
            Some(Provider::Siw) => uverbs::open::<siw::Siw>(&self.device, options),
            _ => self.open_system(options),
        }
    }

    fn open_system(&self, options: &OpenOptions) -> Result<Box<dyn Context>> {
        if options.command_path.is_some() {
            let message = "command_path is set, but libibverbs chooses its own";
            return Err(Error::new(ErrorKind::Unsupported, VERB, message));
        }
        // libibverbs would only leave the device out of its list.
        self.device.check_node()?;
        let library = system::Library::load().map_err(|error| {
            let (name, driver) = (&self.info.name, self.device.driver_name());
            error.context(format_args!("cannot drive {name:?}, whose kernel driver is {driver}"))
        })?;
        let driver = system::Driver::with_id(self.device.driver_id);
        system::open(library, &self.info, driver, self.device.board_id())
    }
}

fn is_system_forced() -> Result<bool> {
    let value = env::var_os(PROVIDER_VARIABLE).unwrap_or_default();
    if value.is_empty() || value.eq_ignore_ascii_case("system") {
        return Ok(!value.is_empty());
    }
    let message = format_args!(
        "{PROVIDER_VARIABLE} is set to {value:?}, but takes only `system`; RDMA_VERBS_DEVICE chooses a device"
    );
    Err(Error::new(ErrorKind::InvalidArgument, VERB, message))
}

impl Device for KernelDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_active(&self) -> bool {
        self.device.is_active()
    }

    fn interface(&self, port: u8) -> Option<String> {
        self.device.interface(port)
    }

    fn pci(&self) -> Option<PciLocation> {
        self.device.pci()
    }

    fn open(&self, options: &OpenOptions) -> Result<Box<dyn Context>> {
        self.open_node(options).or_else(|error| {
            let may_have_moved = error.kind() != ErrorKind::Exhausted;
            let moved = may_have_moved.then(|| self.device.with_new_node()).flatten();
            Self::new(moved.ok_or(error)?).open_node(options)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;

    #[test]
    fn an_unknown_driver_is_listed_beside_rxe_and_left_to_libibverbs() {
        let machine = Machine::with_rxe();
        machine.add_device("mlx9_0", "uverbs1");
        machine.link("sys/class/infiniband/mlx9_0/device/driver", "../drivers/mlx5_core");

        let devices: Vec<_> = machine.devices().into_iter().map(KernelDevice::new).collect();
        let providers: Vec<_> = devices.iter().map(|device| device.info.provider).collect();
        assert_eq!(
            providers,
            [cfg!(feature = "system").then_some(Provider::System), Some(Provider::Rxe)]
        );
        let error = devices[0].open(&OpenOptions::default()).err().unwrap();
        // No libibverbs has this device, whether or not one loads.
        let message = error.to_string();
        assert!(message.contains("libibverbs"), "{message}");
    }
}
