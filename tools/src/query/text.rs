//! A device in the text of rdma-core 44's `ibv_devinfo`, which scripts parse.

use super::words::{self, Bits};
use super::{Answer, Port};
use crate::output::printable;
use rdma_verbs::{DeviceAttributes, GidEntry, GidType, LinkLayer, PortAttributes, Transport};
use std::fmt::Display;
use std::net::Ipv6Addr;

/// Adds fields that are labelled with their own names, as C prints an `int`.
macro_rules! counts {
    ($text:ident, $from:ident: $($field:ident)*) => {
        $($text.field(stringify!($field), $from.$field as i32);)*
    };
}

/// All of a device's lines, without the last line end.
pub fn device(Answer { context, ports }: &Answer, verbose: bool) -> String {
    let (name, transport) = (printable(context.device().name()), context.device().transport());
    let mut text = Text { lines: vec![format!("hca_id:\t{name}")], indent: 1, column: 5 };
    text.field("transport", format_args!("{} ({})", words::transport(transport), transport.0));
    text.identity(context.attributes());
    if verbose {
        text.limits(context.attributes());
        text.offloads(context.attributes());
        text.field("num_comp_vectors", context.capabilities().completion_vectors);
    }
    (text.indent, text.column) = (3, 6);
    for Port { number, attributes, gids } in ports {
        text.line(format_args!("\t\tport:\t{number}"));
        text.port(attributes);
        if verbose {
            text.port_details(attributes, transport);
            gids.iter().for_each(|entry| text.gid(entry, attributes.link_layer));
        }
        text.line("");
    }
    text.lines.join("\n")
}

struct Text {
    lines: Vec<String>,
    /// The tab stops of a field's label, and of its value.
    indent: usize,
    column: usize,
}

impl Text {
    fn line(&mut self, line: impl Display) {
        self.lines.push(line.to_string());
    }

    fn field(&mut self, label: &str, value: impl Display) {
        let gap = self.column - self.indent - (label.len() + ":".len()) / 8;
        self.line(format_args!("{}{label}:{}{value}", "\t".repeat(self.indent), "\t".repeat(gap)));
    }

    fn item(&mut self, item: impl Display) {
        self.line(format_args!("\t\t\t\t\t{item}"));
    }

    /// Lists the bits that have names, and gives the others.
    fn named_bits(&mut self, mut bits: u64, names: Bits) -> u64 {
        for (position, name) in names {
            if bits & 1 << position != 0 {
                self.item(name);
            }
            bits &= !(1 << position);
        }
        bits
    }

    fn bits(&mut self, bits: impl Into<u64>, names: Bits) {
        let unknown = self.named_bits(bits.into(), names);
        if unknown != 0 {
            self.item(format_args!("Unknown flags: {unknown:#X}"));
        }
    }

    fn identity(&mut self, device: &DeviceAttributes) {
        if !device.fw_ver.is_empty() {
            self.field("fw_ver", printable(&device.fw_ver));
        }
        self.field("node_guid", words::guid(device.node_guid));
        self.field("sys_image_guid", words::guid(device.sys_image_guid));
        self.field("vendor_id", format_args!("{:#06x}", device.vendor_id));
        counts!(self, device: vendor_part_id);
        self.field("hw_ver", format_args!("{:#X}", device.hw_ver));
        if let Some(board) = &device.board_id {
            self.field("board_id", printable(board));
        }
        counts!(self, device: phys_port_cnt);
    }

    fn limits(&mut self, device: &DeviceAttributes) {
        self.field("max_mr_size", format_args!("{:#x}", device.max_mr_size));
        self.field("page_size_cap", format_args!("{:#x}", device.page_size_cap));
        counts!(self, device: max_qp max_qp_wr);
        let flags = device.device_cap_flags as u32;
        self.field("device_cap_flags", format_args!("{flags:#010x}"));
        self.bits(flags, words::DEVICE_FLAGS);
        counts!(self, device: max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom
            max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom);
        self.field("atomic_cap", words::ATOMICS.show(device.atomic_cap.0));
        counts!(self, device: max_ee max_rdd max_mw max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp
            max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr);
        if device.max_fmr != 0 {
            counts!(self, device: max_map_per_fmr);
        }
        counts!(self, device: max_srq);
        if device.max_srq != 0 {
            counts!(self, device: max_srq_wr max_srq_sge);
        }
        counts!(self, device: max_pkeys local_ca_ack_delay);
    }

    fn offloads(&mut self, device: &DeviceAttributes) {
        self.paging(device);
        match device.completion_timestamp_mask {
            0 => self.line("\tcompletion_timestamp_mask not supported"),
            mask => self.line(format_args!("\tcompletion timestamp_mask:\t\t\t{mask:#018x}")),
        }
        match device.hca_core_clock {
            0 => self.line("\tcore clock not supported"),
            rate => self.field("hca_core_clock", format_args!("{rate}kHZ")),
        }
        if device.raw_packet_caps != 0 {
            self.line("\traw packet caps:");
            self.named_bits(device.raw_packet_caps.into(), words::RAW_PACKET);
        }
        self.field("device_cap_flags_ex", format_args!("{:#X}", device.device_cap_flags));
        self.bits(device.device_cap_flags >> 32 << 32, words::EXTENDED_DEVICE_FLAGS);
        self.packet_offloads(device);
        self.tag_matching(device);
        let moderation = device.cq_mod_caps;
        if moderation.max_cq_count != 0 && moderation.max_cq_period != 0 {
            self.line("\n\tcq moderation caps:");
            self.line(format_args!("\t\tmax_cq_count:\t{}", moderation.max_cq_count));
            self.line(format_args!("\t\tmax_cq_period:\t{} us\n", moderation.max_cq_period));
        }
        if device.max_dm_size != 0 {
            let size = device.max_dm_size;
            self.line(format_args!("\tmaximum available device memory:\t{size}Bytes\n"));
        }
    }

    fn paging(&mut self, device: &DeviceAttributes) {
        let odp = device.odp_caps;
        self.line("\tgeneral_odp_caps:");
        self.bits(odp.general_caps, words::ODP);
        for (service, operations) in [
            ("rc", odp.rc_odp_caps),
            ("uc", odp.uc_odp_caps),
            ("ud", odp.ud_odp_caps),
            ("xrc", odp.xrc_odp_caps),
        ] {
            self.line(format_args!("\t{service}_odp_caps:"));
            match operations {
                0 => self.item("NO SUPPORT"),
                _ => self.bits(operations, words::ODP_OPERATIONS),
            }
        }
    }

    fn packet_offloads(&mut self, device: &DeviceAttributes) {
        let (tso, rss, pacing) = (device.tso_caps, device.rss_caps, device.packet_pacing_caps);
        self.line(format_args!("\ttso_caps:\n\t\tmax_tso:\t\t\t{}", tso.max_tso));
        self.qp_types(tso.max_tso != 0, tso.supported_qpts);
        self.line(format_args!(
            "\trss_caps:\n\
             \t\tmax_rwq_indirection_tables:\t\t\t{}\n\
             \t\tmax_rwq_indirection_table_size:\t\t\t{}\n\
             \t\trx_hash_function:\t\t\t\t{:#x}\n\
             \t\trx_hash_fields_mask:\t\t\t\t{:#X}",
            rss.max_rwq_indirection_tables,
            rss.max_rwq_indirection_table_size,
            rss.rx_hash_function,
            rss.rx_hash_fields_mask
        ));
        self.qp_types(rss.supported_qpts != 0, rss.supported_qpts);
        self.field("max_wq_type_rq", device.max_wq_type_rq);
        self.line("\tpacket_pacing_caps:");
        self.line(format_args!("\t\tqp_rate_limit_min:\t{}kbps", pacing.qp_rate_limit_min));
        self.line(format_args!("\t\tqp_rate_limit_max:\t{}kbps", pacing.qp_rate_limit_max));
        self.qp_types(pacing.qp_rate_limit_max != 0, pacing.supported_qpts);
    }

    fn qp_types(&mut self, is_supported: bool, types: u32) {
        if is_supported {
            self.line("\t\tsupported_qp:");
            self.bits(types, words::QP_TYPES);
        }
    }

    fn tag_matching(&mut self, device: &DeviceAttributes) {
        let tags = device.tm_caps;
        if tags.max_num_tags == 0 {
            return self.line("\ttag matching not supported");
        }
        counts!(self, tags: max_rndv_hdr_size max_num_tags max_ops max_sge);
        self.line("\tflags:");
        self.named_bits(tags.flags.into(), words::TAG_MATCHING);
    }

    fn port(&mut self, port: &PortAttributes) {
        self.field("state", words::STATE.show(port.state.0));
        self.field("max_mtu", words::MTU.show(port.max_mtu.0));
        self.field("active_mtu", words::MTU.show(port.active_mtu.0));
        self.field("sm_lid", port.sm_lid);
        self.field("port_lid", port.lid);
        self.field("port_lmc", format_args!("{:#04x}", port.lmc));
        self.field("link_layer", words::link_layer(port.link_layer));
    }

    fn port_details(&mut self, port: &PortAttributes, transport: Transport) {
        self.field("max_msg_sz", format_args!("{:#x}", port.max_msg_sz));
        self.field("port_cap_flags", format_args!("{:#010x}", port.port_cap_flags));
        self.field("port_cap_flags2", format_args!("{:#06x}", port.port_cap_flags2));
        self.field("max_vl_num", words::VIRTUAL_LANES.show(port.max_vl_num));
        self.field("bad_pkey_cntr", format_args!("{:#x}", port.bad_pkey_cntr));
        self.field("qkey_viol_cntr", format_args!("{:#x}", port.qkey_viol_cntr));
        counts!(self, port: sm_sl pkey_tbl_len gid_tbl_len subnet_timeout init_type_reply);
        self.field("active_width", words::WIDTH.show(port.active_width));
        self.field("active_speed", words::SPEED.show(port.active_speed));
        if transport == Transport::INFINIBAND {
            self.field("phys_state", words::PHYSICAL_STATE.show(port.phys_state));
        }
    }

    fn gid(&mut self, entry: &GidEntry, link_layer: LinkLayer) {
        let address = Ipv6Addr::from(entry.gid.0);
        // A GID with no interface id counts as empty. siw's is one.
        if address.to_bits() as u64 == 0 {
            return;
        }
        let (gid, version) = match entry.gid_type {
            GidType::ROCE_V2 => (address.to_string(), ", RoCE v2"),
            _ => (address.segments().map(|group| format!("{group:04x}")).join(":"), ", RoCE v1"),
        };
        let version = if link_layer == LinkLayer::ETHERNET { version } else { "" };
        self.field(&format!("GID[{:3}]", entry.index), format_args!("{gid}{version}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No software device has these.
    #[test]
    fn an_adapters_offloads_are_listed() {
        let mut device = DeviceAttributes::default();
        device.odp_caps.rc_odp_caps = 0x1_0009;
        device.hca_core_clock = 156_250;
        device.device_cap_flags = 0x15_0000_0001;
        (device.tso_caps.max_tso, device.tso_caps.supported_qpts) = (262_144, 1 << 8);
        device.tm_caps.max_num_tags = 127;
        let mut text = Text { lines: Vec::new(), indent: 1, column: 5 };
        text.offloads(&device);
        let text = text.lines.join("\n").replace("\n\t\t\t\t\t", "|");
        for expected in [
            "\trc_odp_caps:|SUPPORT_SEND|SUPPORT_READ|Unknown flags: 0x10000\n",
            "\thca_core_clock:\t\t\t156250kHZ\n",
            "0x1500000001|RAW_SCATTER_FCS|PCI_WRITE_END_PADDING|Unknown flags: 0x100000000\n",
            "262144\n\t\tsupported_qp:|SUPPORT_RAW_PACKET\n",
            "\tmax_num_tags:\t\t\t127\n",
        ] {
            assert!(text.contains(expected), "no {expected:?} in {text}");
        }
    }
}
