//! Ports, with their GID and P_Key tables.

use super::context::Context;
use super::discovery::Device;
use super::sysfs::{Folder, unless};
use crate::contract::{
    Gid, GidEntry, GidType, LinkLayer, Mtu, PortAttributes, PortState, Result, Transport,
};
use rdma_verbs_sys::{Errno, uverbs as abi};
use std::net::Ipv6Addr;

impl Context {
    pub(crate) fn query_port(&self, port: u8) -> Result<PortAttributes> {
        const VERB: &str = "query_port";
        let native =
            self.file().call_native(VERB, |fd, driver| abi::query_port(fd, driver, port))?;
        let (reply, port_cap_flags2) = match native {
            Some(reply) => (reply.legacy_resp, reply.port_cap_flags2),
            None => {
                let request = abi::QueryPort { port_num: port, ..Default::default() };
                (self.file().call(VERB, &request)?, 0)
            }
        };
        Ok(PortAttributes {
            state: PortState(reply.state),
            max_mtu: Mtu(reply.max_mtu),
            active_mtu: Mtu(reply.active_mtu),
            link_layer: LinkLayer(reply.link_layer),
            grh_required: reply.flags & abi::port_flags::GRH_REQUIRED != 0,
            port_cap_flags2,
            max_msg_sz: reply.max_msg_sz,
            gid_tbl_len: reply.gid_tbl_len,
            pkey_tbl_len: reply.pkey_tbl_len,
            lid: reply.lid,
            lmc: reply.lmc,
            sm_lid: reply.sm_lid,
            sm_sl: reply.sm_sl,
            port_cap_flags: reply.port_cap_flags,
            bad_pkey_cntr: reply.bad_pkey_cntr,
            qkey_viol_cntr: reply.qkey_viol_cntr,
            max_vl_num: reply.max_vl_num,
            subnet_timeout: reply.subnet_timeout,
            init_type_reply: reply.init_type_reply,
            active_width: reply.active_width,
            active_speed: reply.active_speed,
            phys_state: reply.phys_state,
        })
    }

    pub(crate) fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let Some(table) = self.file().call_native(QUERY_GIDS, abi::query_gid_table)? else {
            return gids_in_sysfs(&self.device, port);
        };
        let of_port = table.into_iter().filter(|entry| entry.port_num == u32::from(port));
        Ok(of_port.map(decode_gid).collect())
    }

    pub(crate) fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let native = self.file().call_native(QUERY_GIDS, |fd, driver| {
            match abi::query_gid_entry(fd, driver, port, index) {
                // The slot is empty, or beyond the table.
                Err(Errno::NODATA | Errno::INVAL) => Ok(None),
                entry => entry.map(decode_gid).map(Some),
            }
        })?;
        native.map_or_else(|| gid_in_sysfs(&self.device, port, index), Ok)
    }

    pub(crate) fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        let parse = |text: &str| u16::from_str_radix(text.strip_prefix("0x")?, 16).ok();
        self.sysfs("query_pkey")?.parse(format!("ports/{port}/pkeys/{index}"), parse)
    }
}

const QUERY_GIDS: &str = "query_gids";

fn decode_gid(entry: abi::GidEntry) -> GidEntry {
    GidEntry {
        gid: Gid(zerocopy::transmute!(entry.gid)),
        gid_type: GidType(entry.gid_type as u8),
        index: entry.gid_index,
        interface_index: Some(entry.netdev_ifindex).filter(|&index| index != 0),
    }
}

fn gid_in_sysfs(device: &Device, port: u8, index: u32) -> Result<Option<GidEntry>> {
    let folder = device.folder(QUERY_GIDS).join(format!("ports/{port}"));
    unless(libc::ENOENT, gid_slot(device, &folder, index)).map(Option::flatten)
}

pub(super) fn gids_in_sysfs(device: &Device, port: u8) -> Result<Vec<GidEntry>> {
    let folder = device.folder(QUERY_GIDS).join(format!("ports/{port}"));
    let names = folder.join("gids").list()?;
    let mut indices: Vec<u32> = names.iter().filter_map(|name| name.parse().ok()).collect();
    indices.sort_unstable();
    let slots = indices.into_iter().map(|index| gid_slot(device, &folder, index));
    slots.filter_map(Result::transpose).collect()
}

/// Reads one slot, unless it is empty or belongs to another network namespace.
fn gid_slot(device: &Device, port: &Folder, index: u32) -> Result<Option<GidEntry>> {
    let parse_gid = |text: &str| Some(Gid(text.parse::<Ipv6Addr>().ok()?.octets()));
    let gid = unless_hidden(port.parse(format!("gids/{index}"), parse_gid))?;
    let Some(gid) = gid.filter(|gid| !gid.is_zero()) else {
        return Ok(None);
    };
    let parse_type = |text: &str| match text {
        "IB/RoCE v1" => Some(GidType::INFINIBAND),
        "RoCE v2" => Some(GidType::ROCE_V2),
        _ => None,
    };
    let gid_type = match unless_hidden(port.parse(format!("gid_attrs/types/{index}"), parse_type))?
    {
        None => return Ok(None),
        // sysfs has one name for both.
        Some(GidType::INFINIBAND)
            if device.transport == Transport::INFINIBAND
                && port.text("link_layer")? == "Ethernet" =>
        {
            GidType::ROCE_V1
        }
        Some(gid_type) => gid_type,
    };
    let interface_index = match unless_hidden(port.text(format!("gid_attrs/ndevs/{index}")))? {
        Some(name) => interface_index(device, &name)?,
        None => None,
    };
    Ok(Some(GidEntry { gid, gid_type, index, interface_index }))
}

/// The index of an interface, if this network namespace has it.
fn interface_index(device: &Device, name: &str) -> Result<Option<u32>> {
    let interface = device.root.class(QUERY_GIDS, "net").join(name);
    unless(libc::ENOENT, interface.number("ifindex"))
}

/// sysfs answers `EINVAL` for what a slot does not have, or does not show to this process.
fn unless_hidden<T>(read: Result<T>) -> Result<Option<T>> {
    unless(libc::EINVAL, read)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake::Machine;

    const PORT: &str = "sys/class/infiniband/rxe0/ports/1";
    const ADDRESS: &str = "0000:0000:0000:0000:0000:ffff:c000:0201";

    /// A table of twelve slots, of which these are live.
    fn machine(live: &[u32]) -> Machine {
        let machine = Machine::with_rxe();
        machine.write("sys/class/net/eth0/ifindex", "3");
        for index in 0..12 {
            let gid = if live.contains(&index) { ADDRESS } else { "0:0:0:0:0:0:0:0" };
            machine.write(&format!("{PORT}/gids/{index}"), gid);
        }
        for index in live {
            machine.write(&format!("{PORT}/gid_attrs/types/{index}"), "RoCE v2");
            machine.write(&format!("{PORT}/gid_attrs/ndevs/{index}"), "eth0");
        }
        machine
    }

    fn gids(machine: &Machine) -> Result<Vec<GidEntry>> {
        gids_in_sysfs(&machine.devices()[0], 1)
    }

    #[test]
    fn holes_and_foreign_slots_are_skipped_and_indices_kept() {
        let machine = machine(&[2, 5, 7, 11]);
        machine.refuse_reads(&format!("{PORT}/gid_attrs/types/2"));
        machine.refuse_reads(&format!("{PORT}/gids/5"));
        let entry = |index| GidEntry {
            gid: Gid::from(std::net::IpAddr::from([192, 0, 2, 1])),
            gid_type: GidType::ROCE_V2,
            index,
            interface_index: Some(3),
        };
        assert_eq!(gids(&machine).unwrap(), [entry(7), entry(11)]);
    }

    #[test]
    fn a_slot_may_have_no_interface_here() {
        let machine = machine(&[0, 1]);
        machine.refuse_reads(&format!("{PORT}/gid_attrs/ndevs/0"));
        machine.write(&format!("{PORT}/gid_attrs/ndevs/1"), "elsewhere0");
        let interfaces: Vec<_> =
            gids(&machine).unwrap().iter().map(|e| e.interface_index).collect();
        assert_eq!(interfaces, [None, None]);
    }

    #[test]
    fn the_link_layer_tells_roce_v1_from_infiniband() {
        let machine = machine(&[0]);
        machine.write(&format!("{PORT}/gid_attrs/types/0"), "IB/RoCE v1");
        for (link, expected) in
            [("Ethernet", GidType::ROCE_V1), ("InfiniBand", GidType::INFINIBAND)]
        {
            machine.write(&format!("{PORT}/link_layer"), link);
            assert_eq!(gids(&machine).unwrap()[0].gid_type, expected);
        }
    }

    #[test]
    fn other_errors_surface_with_their_path() {
        let garbled = machine(&[4]);
        garbled.write(&format!("{PORT}/gids/4"), "nonsense");
        let error = gids(&garbled).unwrap_err().to_string();
        assert!(error.contains("gids/4") && error.contains("nonsense"), "{error}");

        let incomplete = machine(&[4]);
        incomplete.remove(&format!("{PORT}/gid_attrs/types/4"));
        let error = gids(&incomplete).unwrap_err();
        assert_eq!(error.errno(), libc::ENOENT);
        assert!(error.to_string().contains("types/4"), "{error}");
    }
}
