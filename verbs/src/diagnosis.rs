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

use crate::{Context, Device, Error, ErrorKind, LinkLayer, Provider, Result};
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
    examine_port("check_port", context, port)
}

pub(crate) fn examine_port(verb: &'static str, context: &Context, port: u8) -> Result<()> {
    working_port(verb, context, port)?.check_interface()
}

/// Makes the checks that are cheap enough for every connection.
pub(crate) fn working_port<'a>(
    verb: &'static str,
    context: &'a Context,
    number: u8,
) -> Result<Port<'a>> {
    let port = Port { verb, device: &*context.device().0, number };
    port.check_state(context.query_port(number)?.state)?;
    if context.device().provider() == Some(Provider::Rxe) {
        port.check_rxe_namespace()?;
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
