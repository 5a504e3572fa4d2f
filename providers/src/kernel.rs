//! Pairs each kernel device with the provider that drives it.

use crate::contract::{
    Context, Device, DeviceInfo, Error, ErrorKind, OpenOptions, PciLocation, Provider, Result,
};
use crate::{rxe, siw, uverbs};
use rdma_verbs_sys as sys;
use std::sync::Arc;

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
                _ => None,
            },
        };
        Self { info, device }
    }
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
        match self.info.provider {
            Some(Provider::Rxe) => uverbs::open::<rxe::Rxe>(&self.device, options),
            Some(Provider::Siw) => uverbs::open::<siw::Siw>(&self.device, options),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "open_device",
                format_args!(
                    "no provider drives {:?}, whose kernel driver is {}",
                    self.info.name,
                    self.device.driver_name()
                ),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;

    #[test]
    fn an_unknown_driver_is_listed_beside_rxe_and_refuses_by_name() {
        let machine = Machine::with_rxe();
        machine.add_device("mlx5_0", "uverbs1");
        machine.link("sys/class/infiniband/mlx5_0/device/driver", "../drivers/mlx5_core");

        let devices: Vec<_> = machine.devices().into_iter().map(KernelDevice::new).collect();
        let providers: Vec<_> = devices.iter().map(|device| device.info.provider).collect();
        assert_eq!(providers, [None, Some(Provider::Rxe)]);
        let error = devices[0].open(&OpenOptions::default()).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("mlx5_core"), "{error}");
    }
}
