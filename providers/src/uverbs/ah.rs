//! Address handles.

use super::file::DriverReply;
use super::handle::Handle;
use super::pd::ProtectionDomain;
use super::qp::encode_path;
use crate::contract::{AddressVector, Result};
use rdma_verbs_sys::uverbs::{AhAttr, CreateAh, DestroyAh, GlobalRoute};

/// A path that the kernel has resolved.
pub(crate) struct AddressHandle {
    _handle: Handle,
}

impl AddressHandle {
    pub(crate) fn new<Out: DriverReply>(
        pd: &ProtectionDomain,
        path: &AddressVector,
    ) -> Result<(Self, Out)> {
        let dest = encode_path(*path);
        let attr = AhAttr {
            grh: GlobalRoute {
                dgid: dest.dgid,
                flow_label: dest.flow_label,
                sgid_index: dest.sgid_index,
                hop_limit: dest.hop_limit,
                traffic_class: dest.traffic_class,
                reserved: 0,
            },
            dlid: dest.dlid,
            sl: dest.sl,
            src_path_bits: dest.src_path_bits,
            static_rate: dest.static_rate,
            is_global: dest.is_global,
            port_num: dest.port_num,
            reserved: 0,
        };
        let request = CreateAh { pd_handle: pd.handle.id, attr, ..Default::default() };
        let (reply, driver) = pd.file().call_driver("create_ah", &request)?;
        let handle = Handle::new(pd.file(), reply.ah_handle, |file, ah_handle| {
            file.call("destroy_ah", &DestroyAh { ah_handle })
        });
        Ok((Self { _handle: handle }, driver))
    }
}
