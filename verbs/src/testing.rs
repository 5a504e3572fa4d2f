//! Devices for a program's own tests: isolated, with chosen limits, and with faults on demand.
//!
//! They are made of the same code as `shm0`, need no privileges, and leave nothing behind.
//!
//! ```
//! use rdma_verbs::testing::{Limits, Network};
//! use rdma_verbs::{Inline, Status};
//! use std::time::Duration;
//!
//! let mut limits = Limits::default();
//! limits.max_inline_data = 64;
//! let device = Network::new().add_device(limits)?;
//!
//! let context = device.open()?;
//! let mut cq = context.create_cq(128)?;
//! let mut qp = context.alloc_pd()?.rc_queue_pair(&cq).build()?;
//! qp.connect(&qp.endpoint()?)?;
//!
//! device.faults().fail_request(1, Status::RETRY_EXCEEDED);
//! qp.post_send(Inline(b"lost"), 0)?;
//! let error = cq.wait_one(Duration::from_secs(5))?.result().unwrap_err();
//! assert_eq!(error.status(), Status::RETRY_EXCEEDED);
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

use crate::contract::DeviceInfo;
use crate::{Device, NodeType, Provider, Result, Transport};
use rdma_verbs_providers::shm::TestNetwork;
pub use rdma_verbs_providers::soft::{Faults, Limits};
use std::ops::Deref;
use std::path::Path;

/// Devices that reach each other and nothing else: not `shm0`, and no other network.
#[derive(Clone, Debug, Default)]
pub struct Network(TestNetwork);

impl Network {
    /// A network with no devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a device. They are named `test0`, `test1` and so on, and [`Device::list`] leaves them out.
    pub fn add_device(&self, limits: Limits) -> Result<TestDevice> {
        let (device, faults) = self.0.add(limits)?;
        Ok(TestDevice { device: Device(device), faults })
    }
}

/// A device of a [`Network`]. It derefs to the [`Device`] that the code under test opens.
#[derive(Clone, Debug)]
pub struct TestDevice {
    device: Device,
    faults: Faults,
}

impl TestDevice {
    /// Makes it misbehave.
    pub fn faults(&self) -> &Faults {
        &self.faults
    }
}

impl Deref for TestDevice {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

/// An adapter that only the libibverbs in `library` knows, so that a test can stand in for both.
///
/// # Safety
///
/// The library keeps libibverbs' ABI and promises.
#[doc(hidden)]
#[allow(unsafe_code)]
pub unsafe fn adapter(library: &Path, name: &str, guid: u64, transport: Transport) -> Device {
    let node_type =
        if transport == Transport::IWARP { NodeType::RNIC } else { NodeType::CHANNEL_ADAPTER };
    let (name, provider) = (name.into(), Some(Provider::System));
    let info = DeviceInfo { name, guid, transport, node_type, kernel_index: None, provider };
    // SAFETY: the caller's contract is passed on unchanged.
    Device(unsafe { rdma_verbs_providers::system::unlisted_adapter(info, library.into()) })
}
