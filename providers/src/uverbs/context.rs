//! An open device, and its attributes.
#![allow(unsafe_code)]

use super::discovery::Device;
use super::events::EventFile;
use super::file::{CommandFile, DriverReply};
use super::sysfs::Folder;
use crate::contract::{
    AtomicSupport, CqModerationCaps, DeviceAttributes, Error, OdpCaps, OpenOptions, Result,
    RssCaps, TagMatchingCaps,
};
use rdma_verbs_sys::uverbs::ExQueryDevice;
use std::sync::Arc;

/// An open device.
pub(crate) struct Context {
    file: Arc<CommandFile>,
    pub(super) device: Device,
    pub(super) completion_vectors: u32,
    pub(super) events: EventFile,
}

impl Context {
    /// Opens `device`, if its driver speaks `abi_version`.
    pub(crate) fn open<Out: DriverReply>(
        device: &Device,
        abi_version: u64,
        options: &OpenOptions,
    ) -> Result<(Self, DeviceAttributes)> {
        let fd = device.node.clone()?.open(abi_version)?;
        let (file, (reply, _)) =
            CommandFile::start::<Out>(fd, device.driver_id, options.command_path)?;
        let file = Arc::new(file);
        // SAFETY: making the context made the descriptor, by either command path.
        let events = unsafe { EventFile::adopt("open_device", &file, reply.async_fd) }?;

        let completion_vectors = reply.num_comp_vectors;
        let context = Self { file, device: device.clone(), completion_vectors, events };
        // The kernel gives a deleted device's node to the next new one.
        let attributes = context.query_device()?;
        if attributes.node_guid != device.guid {
            return Err(Error::gone(&device.name));
        }
        Ok((context, attributes))
    }

    pub(crate) fn file(&self) -> &Arc<CommandFile> {
        &self.file
    }

    /// The device's sysfs folder, for a verb that has no command.
    pub(super) fn sysfs(&self, verb: &'static str) -> Result<Folder> {
        self.file.check_process(verb)?;
        Ok(self.device.folder(verb))
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        const VERB: &str = "query_device";
        let reply = self.file.call(VERB, &ExQueryDevice::default())?;
        let base = reply.base;
        let [major, minor, patch] = [32, 16, 0].map(|shift| (base.fw_ver >> shift) as u16);
        Ok(DeviceAttributes {
            fw_ver: format!("{major}.{minor}.{patch}"),
            // Neither driver has the file.
            board_id: None,
            node_guid: u64::from_be(base.node_guid),
            sys_image_guid: u64::from_be(base.sys_image_guid),
            device_cap_flags: reply.device_cap_flags_ex | u64::from(base.device_cap_flags),
            atomic_cap: AtomicSupport(base.atomic_cap),
            vendor_id: base.vendor_id,
            vendor_part_id: base.vendor_part_id,
            hw_ver: base.hw_ver,
            phys_port_cnt: base.phys_port_cnt,
            max_mr_size: base.max_mr_size,
            page_size_cap: base.page_size_cap,
            max_qp: base.max_qp,
            max_qp_wr: base.max_qp_wr,
            max_sge: base.max_sge,
            max_sge_rd: base.max_sge_rd,
            max_cq: base.max_cq,
            max_cqe: base.max_cqe,
            max_mr: base.max_mr,
            max_pd: base.max_pd,
            max_qp_rd_atom: base.max_qp_rd_atom,
            max_res_rd_atom: base.max_res_rd_atom,
            max_qp_init_rd_atom: base.max_qp_init_rd_atom,
            max_mw: base.max_mw,
            max_mcast_grp: base.max_mcast_grp,
            max_mcast_qp_attach: base.max_mcast_qp_attach,
            max_total_mcast_qp_attach: base.max_total_mcast_qp_attach,
            max_ah: base.max_ah,
            max_srq: base.max_srq,
            max_srq_wr: base.max_srq_wr,
            max_srq_sge: base.max_srq_sge,
            max_pkeys: base.max_pkeys,
            local_ca_ack_delay: base.local_ca_ack_delay,
            max_ee: base.max_ee,
            max_ee_rd_atom: base.max_ee_rd_atom,
            max_ee_init_rd_atom: base.max_ee_init_rd_atom,
            max_rdd: base.max_rdd,
            max_raw_ipv6_qp: base.max_raw_ipv6_qp,
            max_raw_ethy_qp: base.max_raw_ethy_qp,
            max_fmr: base.max_fmr,
            max_map_per_fmr: base.max_map_per_fmr,
            completion_timestamp_mask: reply.timestamp_mask,
            hca_core_clock: reply.hca_core_clock,
            raw_packet_caps: reply.raw_packet_caps,
            max_wq_type_rq: reply.max_wq_type_rq,
            max_dm_size: reply.max_dm_size,
            odp_caps: OdpCaps {
                general_caps: reply.odp_caps.general_caps,
                rc_odp_caps: reply.odp_caps.per_transport_caps.rc_odp_caps,
                uc_odp_caps: reply.odp_caps.per_transport_caps.uc_odp_caps,
                ud_odp_caps: reply.odp_caps.per_transport_caps.ud_odp_caps,
                xrc_odp_caps: reply.xrc_odp_caps,
            },
            rss_caps: RssCaps {
                supported_qpts: reply.rss_caps.supported_qpts,
                max_rwq_indirection_tables: reply.rss_caps.max_rwq_indirection_tables,
                max_rwq_indirection_table_size: reply.rss_caps.max_rwq_indirection_table_size,
                ..RssCaps::default()
            },
            tm_caps: TagMatchingCaps {
                max_rndv_hdr_size: reply.tm_caps.max_rndv_hdr_size,
                max_num_tags: reply.tm_caps.max_num_tags,
                flags: reply.tm_caps.flags,
                max_ops: reply.tm_caps.max_ops,
                max_sge: reply.tm_caps.max_sge,
            },
            cq_mod_caps: CqModerationCaps {
                max_cq_count: reply.cq_moderation_caps.max_cq_moderation_count,
                max_cq_period: reply.cq_moderation_caps.max_cq_moderation_period,
            },
            // These and the hashes of RSS come only in a vendor's own part of the reply.
            tso_caps: Default::default(),
            packet_pacing_caps: Default::default(),
        })
    }
}
