//! Asks what is wrong with this machine's set-up, before a verb runs into it.
//!
//! The errors are the ones that the verbs give, each with its [remedy](crate::Error::remedy) where
//! a command mends it. `verbs doctor` is built on these.
//!
//! ```
//! use rdma_verbs::{Context, diagnosis};
//!
//! if let Err(error) = diagnosis::check_kernel_devices() {
//!     println!("only this machine can be reached: {}", error.reason());
//! }
//! diagnosis::check_port(&Context::open_default()?, 1)?;
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

use crate::{Context, Device, Error, ErrorKind, GidEntry, LinkLayer, Provider, Result};
use rdma_verbs_providers::machine::{self, Port};
use std::net::IpAddr;

pub use machine::Quoted;

/// Fails if the kernel has no RDMA device, and says why and how to get one.
pub fn check_kernel_devices() -> Result<()> {
    absence("find_device", &Device::list()?).map_or(Ok(()), Err)
}

pub(crate) fn absence(verb: &'static str, devices: &[Device]) -> Option<Error> {
    let is_built_in = |device: &Device| device.provider() == Some(Provider::Shm);
    devices.iter().all(is_built_in).then(|| machine::no_kernel_device(verb))
}

/// Fails if the port cannot carry traffic now, and says why.
pub fn check_port(context: &Context, port: u8) -> Result<()> {
    working_port("check_port", context, port)?.check_interface()
}

/// Looks for a fault at this end, once a path from `source` was refused.
pub(crate) fn check_source(context: &Context, port: u8, source: &GidEntry) -> Result<()> {
    let place = working_port("check_port", context, port)?;
    place.check_interface().and_then(|()| place.check_owned(source))
}

/// Blames an address that the connection manager cannot use on the software devices' interfaces,
/// if none of those is up in this network namespace.
pub(crate) fn blame_interfaces(error: &Error) -> Option<Error> {
    let devices = Device::list().ok()?;
    let kernel = devices.iter().filter(|device| device.provider() != Some(Provider::Shm));
    let fault = |device: &Device| {
        let port = Port { verb: error.verb(), device: &*device.0, number: 1 };
        let is_software = matches!(device.provider(), Some(Provider::Rxe | Provider::Siw));
        port.check_interface().and_then(|()| port.ip_address()).err().filter(|_| is_software)
    };
    let faults: Vec<_> = kernel.map(fault).collect::<Option<_>>()?;
    Some(error.clone().caused_by(faults.first()?))
}

/// Makes the checks that are cheap enough for every connection.
pub(crate) fn working_port<'a>(
    verb: &'static str,
    context: &'a Context,
    number: u8,
) -> Result<Port<'a>> {
    let port = Port { verb, device: &*context.device().0, number };
    port.check_state(context.query_port(number)?.state)?;
    if context.device().provider() == Some(Provider::Rxe) && !context.findings(number).has_namespace
    {
        port.check_rxe_namespace()?;
        context.findings(number).has_namespace = true;
    }
    Ok(port)
}

/// The address at which the connection manager reaches an Ethernet port from here.
pub fn ip_address(context: &Context, port: u8) -> Result<IpAddr> {
    const VERB: &str = "ip_address";
    let place = working_port(VERB, context, port)?;
    if context.query_port(port)?.link_layer != LinkLayer::ETHERNET {
        return Err(Error::new(ErrorKind::Unsupported, VERB, format!("{place} is not Ethernet")));
    }
    place.ip_address()
}
