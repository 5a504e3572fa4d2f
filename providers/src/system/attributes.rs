//! The attributes of a device and its ports.

use super::object::{Session, errno_of, failure, function};
use crate::contract::{
    AtomicSupport, DeviceAttributes, Error, ErrorKind, Gid, GidEntry, GidType, LinkLayer, Mtu,
    PortAttributes, PortState, Result,
};
use rdma_verbs_sys::copy_fields;
use rdma_verbs_sys::libibverbs::{self as abi, Opaque};
use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;

type QueryDevice =
    unsafe extern "C" fn(*mut abi::Context, Opaque, *mut abi::DeviceAttrEx, usize) -> c_int;
type QueryPort = unsafe extern "C" fn(*mut abi::Context, u8, *mut abi::PortAttr, usize) -> c_int;

impl Session {
    /// The table of newer functions. It lies before the context, and grows at its start.
    fn extended(&self, verb: &'static str) -> Result<*const abi::ExtendedContext> {
        let start = self.context.wrapping_byte_sub(offset_of!(abi::ExtendedContext, context));
        let table: *const abi::ExtendedContext = start.cast();
        // SAFETY: the context is open, and that mark says that the size stands before it.
        if unsafe {
            (*self.context).abi_compat == usize::MAX
                && (*table).sz >= size_of::<abi::ExtendedContext>()
        } {
            return Ok(table);
        }
        Err(Error::new(ErrorKind::Unsupported, verb, "libibverbs has no extended context"))
    }

    pub(super) fn query_device(&self) -> Result<DeviceAttributes> {
        const VERB: &str = "query_device";
        let mut reply = abi::DeviceAttrEx::default();
        // SAFETY: that is the slot's type, and the call is given the size of the reply.
        unsafe {
            let query: QueryDevice = function(VERB, (*self.extended(VERB)?).query_device_ex)?;
            let size = size_of_val(&reply);
            self.call(VERB, |_| query(self.context, ptr::null(), &raw mut reply, size))?;
        }
        let base = &reply.orig_attr;
        let version = base.fw_ver.split(|byte| *byte == 0).next().unwrap_or_default();
        let mut to = DeviceAttributes {
            fw_ver: String::from_utf8_lossy(version).into(),
            node_guid: u64::from_be(base.node_guid),
            sys_image_guid: u64::from_be(base.sys_image_guid),
            device_cap_flags: reply.device_cap_flags_ex | u64::from(base.device_cap_flags),
            atomic_cap: AtomicSupport(base.atomic_cap),
            ..Default::default()
        };
        copy_fields! { to, base;
            max_mr_size page_size_cap vendor_id vendor_part_id hw_ver max_qp max_qp_wr max_sge
            max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_ee_rd_atom max_res_rd_atom
            max_qp_init_rd_atom max_ee_init_rd_atom max_ee max_rdd max_mw max_raw_ipv6_qp
            max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach max_ah
            max_fmr max_map_per_fmr max_srq max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay
            phys_port_cnt
        }
        copy_fields! { to, reply;
            completion_timestamp_mask hca_core_clock raw_packet_caps max_wq_type_rq max_dm_size
        }
        copy_fields!(to.odp_caps, reply; xrc_odp_caps);
        copy_fields!(to.odp_caps, reply.odp_caps; general_caps rc_odp_caps uc_odp_caps ud_odp_caps);
        copy_fields!(to.tso_caps, reply.tso_caps; max_tso supported_qpts);
        copy_fields! { to.rss_caps, reply.rss_caps;
            supported_qpts max_rwq_indirection_tables max_rwq_indirection_table_size
            rx_hash_fields_mask rx_hash_function
        }
        copy_fields! { to.packet_pacing_caps, reply.packet_pacing_caps;
            qp_rate_limit_min qp_rate_limit_max supported_qpts
        }
        copy_fields!(to.tm_caps, reply.tm_caps; max_rndv_hdr_size max_num_tags flags max_ops max_sge);
        copy_fields!(to.cq_mod_caps, reply.cq_mod_caps; max_cq_count max_cq_period);
        Ok(to)
    }

    pub(super) fn query_port(&self, port: u8) -> Result<PortAttributes> {
        const VERB: &str = "query_port";
        let mut reply = abi::PortAttr::default();
        // SAFETY: as in `query_device`.
        unsafe {
            let query: QueryPort = function(VERB, (*self.extended(VERB)?).query_port)?;
            let size = size_of_val(&reply);
            self.call(VERB, |_| query(self.context, port, &raw mut reply, size))?;
        }
        let mut to = PortAttributes {
            state: PortState(reply.state as u8),
            max_mtu: Mtu(reply.max_mtu as u8),
            active_mtu: Mtu(reply.active_mtu as u8),
            link_layer: LinkLayer(reply.link_layer),
            grh_required: u32::from(reply.flags) & abi::IBV_QPF_GRH_REQUIRED != 0,
            ..Default::default()
        };
        copy_fields! { to, reply;
            gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr pkey_tbl_len lid
            sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed
            phys_state port_cap_flags2
        }
        Ok(to)
    }

    pub(super) fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        const VERB: &str = "query_gids";
        let ibv = self.enter(VERB)?;
        // The one call gives every port's entries, or fails.
        let slots = (1..=self.query_device()?.phys_port_cnt)
            .map(|port| self.query_port(port).map(|port| port.gid_tbl_len as usize))
            .sum::<Result<usize>>()?;
        let mut table = vec![abi::GidEntry::default(); slots.max(1)];
        let (room, size) = (table.len(), size_of::<abi::GidEntry>());
        // SAFETY: the call is given the number of entries and their size.
        let count =
            unsafe { (ibv._ibv_query_gid_table)(self.context, table.as_mut_ptr(), room, 0, size) };
        table.truncate(count.try_into().map_err(|_| failure(VERB, errno_of(count as c_int)))?);
        let of_port = table.into_iter().filter(|entry| entry.port_num == u32::from(port));
        let entries = of_port.map(|entry| GidEntry {
            gid: Gid(entry.gid.0),
            gid_type: GidType(entry.gid_type as u8),
            index: entry.gid_index,
            interface_index: Some(entry.ndev_ifindex).filter(|&index| index != 0),
        });
        Ok(entries.collect())
    }
}
