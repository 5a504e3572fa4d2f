//! Why the kernel has no RDMA device.

use super::{Quoted, interface, modules};
use crate::contract::{Error, ErrorKind};
use rdma_verbs_sys::nldev::Socket;

const NONE: &str = "the kernel has no RDMA device";
const LOAD_RXE: &str = "modprobe rdma_rxe";

/// Drivers of adapters whose RDMA side is a module of its own, and that module.
const ADAPTERS: [(&str, &str); 2] = [("mlx5_core", "mlx5_ib"), ("mlx4_core", "mlx4_ib")];

fn add_rxe(device: &str, interface: Option<&str>) -> String {
    let interface = interface.unwrap_or("INTERFACE");
    format!("rdma link add {} type rxe netdev {}", Quoted(device), Quoted(interface))
}

/// The clause that follows "there is no RDMA device", on a machine that may have others.
pub fn how_to_add_device(interface: Option<&str>) -> String {
    let device = interface.map_or("rxe0".into(), |name| format!("rxe_{name}"));
    format!("as root, make a soft-RoCE one with `{LOAD_RXE} && {}`", add_rxe(&device, interface))
}

/// Explains an empty list of kernel devices, and says how to get one.
pub fn no_kernel_device(verb: &'static str) -> Error {
    let error = |message| Error::new(ErrorKind::NoDevice, verb, message);
    if Socket::open().and_then(|mut socket| socket.devices_are_shared()) == Ok(false) {
        return error(format!(
            "{NONE} in this network namespace, and shows a namespace only its own; move one here \
             with `rdma dev set DEVICE netns NAMESPACE`"
        ));
    }
    let lacks_its_half =
        |(base, rdma): &(&str, &str)| modules::is_loaded(base) && !modules::is_loaded(rdma);
    if let Some((base, rdma)) = ADAPTERS.into_iter().find(lacks_its_half) {
        let consequence = format!("{NONE}, though {base} is loaded");
        return modules::not_loaded(ErrorKind::NoDevice, verb, rdma, &consequence);
    }
    let add = add_rxe("rxe0", interface::first_usable().as_deref());
    if !modules::is_loaded("rdma_rxe") {
        let consequence = format!("{NONE}, and no soft-RoCE to make one");
        modules::not_loaded(ErrorKind::NoDevice, verb, "rdma_rxe", &consequence)
            .with_remedy(format_args!("{LOAD_RXE} && {add}"))
    } else if interface::lacks_roce_socket() {
        error(format!("{NONE}, and {}", interface::ROCE_IS_DEAF))
    } else {
        error(format!("{NONE}, but root can make a soft-RoCE one")).with_remedy(add)
    }
}
