//! Devices as JSON. Attributes keep libibverbs' names.

use super::{Answer, Port, Surveyed, words};
use nix::net::if_::if_indextoname;
use rdma_verbs::{Context, Device, GidEntry, GidType, Transport};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The named fields of a struct, and then further entries.
macro_rules! object {
    ($from:expr => $($field:ident)* $(; $($key:ident: $value:expr),* $(,)?)?) => {
        Map::from_iter([
            $((stringify!($field).into(), json!($from.$field)),)*
            $($((stringify!($key).into(), json!($value)),)*)?
        ])
    };
}

type Object = Map<String, Value>;

/// What is known without opening a device.
#[derive(Serialize)]
pub struct Identity {
    pub name: String,
    node_guid: String,
    node_type: Option<&'static str>,
    transport: &'static str,
    kernel_index: Option<u32>,
    pub provider: Option<String>,
    interface: Option<String>,
    pub numa_node: Option<u32>,
    pub pci_address: Option<String>,
}

impl Identity {
    pub fn of(device: &Device) -> Self {
        Self {
            name: device.name().into(),
            node_guid: words::guid(device.guid()),
            node_type: device.node_type().name(),
            transport: words::transport(device.transport()),
            kernel_index: device.kernel_index(),
            provider: device.provider().map(|provider| provider.to_string()),
            interface: device.interface(1),
            numa_node: device.numa_node(),
            pci_address: device.pci_address(),
        }
    }
}

#[derive(Serialize)]
pub struct GidSlot {
    pub index: u32,
    pub gid: String,
    #[serde(rename = "type")]
    pub gid_type: String,
    pub interface: Option<String>,
}

impl GidSlot {
    pub fn of(device: &Device, port: u8, entry: &GidEntry) -> Self {
        let gid_type = match entry.gid_type {
            GidType::INFINIBAND if device.transport() == Transport::IWARP => "iWARP".into(),
            GidType::INFINIBAND => "InfiniBand".into(),
            GidType::ROCE_V1 => "RoCE v1".into(),
            GidType::ROCE_V2 => "RoCE v2".into(),
            GidType(code) => format!("unknown ({code})"),
        };
        // That of an address may be a VLAN on the port's own.
        let interface = match entry.interface_index {
            Some(index) => if_indextoname(index).ok().map(|name| name.to_string_lossy().into()),
            None => device.interface(port),
        };
        Self { index: entry.index, gid: entry.gid.to_string(), gid_type, interface }
    }
}

#[derive(Serialize)]
pub struct Description {
    #[serde(flatten)]
    identity: Identity,
    #[serde(flatten)]
    details: Details,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details {
    Open { features: Vec<&'static str>, attributes: Object, ports: Vec<Object> },
    Closed { error: String },
}

pub fn device(Surveyed { device, answer }: &Surveyed) -> Description {
    let details = match answer {
        Ok(Answer { context, ports }) => Details::Open {
            features: context.capabilities().features.iter_names().map(|(name, _)| name).collect(),
            attributes: attributes(context),
            ports: ports.iter().map(|each| port(device, each)).collect(),
        },
        Err(error) => Details::Closed { error: format!("{error:#}") },
    };
    Description { identity: Identity::of(device), details }
}

fn attributes(context: &Context) -> Object {
    let (device, capabilities) = (context.attributes(), context.capabilities());
    object! { device =>
        fw_ver board_id vendor_id vendor_part_id hw_ver phys_port_cnt device_cap_flags max_mr_size
        page_size_cap max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe max_mr max_pd
        max_qp_rd_atom max_res_rd_atom max_qp_init_rd_atom max_mw max_mcast_grp
        max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_srq max_srq_wr max_srq_sge
        max_pkeys local_ca_ack_delay max_ee max_ee_rd_atom max_ee_init_rd_atom max_rdd
        max_raw_ipv6_qp max_raw_ethy_qp max_fmr max_map_per_fmr completion_timestamp_mask
        hca_core_clock raw_packet_caps max_wq_type_rq max_dm_size;
        sys_image_guid: words::guid(device.sys_image_guid),
        atomic_cap: device.atomic_cap.name(),
        max_inline_data: capabilities.max_inline_data,
        num_comp_vectors: capabilities.completion_vectors,
        odp_caps: object!(device.odp_caps =>
            general_caps rc_odp_caps uc_odp_caps ud_odp_caps xrc_odp_caps),
        tso_caps: object!(device.tso_caps => max_tso supported_qpts),
        rss_caps: object!(device.rss_caps => supported_qpts max_rwq_indirection_tables
            max_rwq_indirection_table_size rx_hash_fields_mask rx_hash_function),
        packet_pacing_caps: object!(device.packet_pacing_caps =>
            qp_rate_limit_min qp_rate_limit_max supported_qpts),
        tm_caps: object!(device.tm_caps => max_rndv_hdr_size max_num_tags flags max_ops max_sge),
        cq_mod_caps: object!(device.cq_mod_caps => max_cq_count max_cq_period),
    }
}

fn port(device: &Device, Port { number, attributes, gids }: &Port) -> Object {
    let gids: Vec<_> = gids.iter().map(|entry| GidSlot::of(device, *number, entry)).collect();
    object! { attributes =>
        max_msg_sz gid_tbl_len pkey_tbl_len lid lmc sm_lid sm_sl port_cap_flags port_cap_flags2
        bad_pkey_cntr qkey_viol_cntr max_vl_num subnet_timeout init_type_reply active_width
        active_speed phys_state grh_required;
        port: number,
        interface: device.interface(*number),
        state: attributes.state.name(),
        max_mtu: attributes.max_mtu.bytes(),
        active_mtu: attributes.active_mtu.bytes(),
        link_layer: words::link_layer(attributes.link_layer),
        gids: gids,
    }
}
