//! The attributes of devices and ports.

use super::ContextHandle;
use crate::abi::{self, Opaque, copy_fields};
use crate::boundary::{
    failure, guard, invalid, narrow, text, write_sized, zero_or_errno, zero_or_minus_one,
};
use nix::errno::Errno;
use rdma_verbs::{DeviceAttributes, GidEntry, GidType, Result};
use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

fn device_attr(from: &DeviceAttributes) -> abi::DeviceAttr {
    let mut to = abi::DeviceAttr {
        fw_ver: text(&from.fw_ver),
        node_guid: from.node_guid.to_be(),
        sys_image_guid: from.sys_image_guid.to_be(),
        atomic_cap: from.atomic_cap.0,
        ..Default::default()
    };
    copy_fields! { to, from;
        max_mr_size page_size_cap vendor_id vendor_part_id hw_ver max_qp max_qp_wr device_cap_flags
        max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_ee_rd_atom
        max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom max_ee max_rdd max_mw
        max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach
        max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq max_srq_wr max_srq_sge
        max_pkeys local_ca_ack_delay phys_port_cnt
    }
    to
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(
    context: ContextHandle,
    attr: &mut MaybeUninit<abi::DeviceAttr>,
) -> c_int {
    attr.write(device_attr(context.raw.attributes()));
    0
}

/// The limits of offloads stay 0, as this library has no verb that uses them.
pub unsafe extern "C" fn query_device_ex(
    context: ContextHandle,
    _input: Opaque,
    attr: *mut u8,
    size: usize,
) -> c_int {
    let from = context.raw.attributes();
    let extended = abi::DeviceAttrEx {
        orig_attr: device_attr(from),
        device_cap_flags_ex: from.device_cap_flags,
        phys_port_cnt_ex: from.phys_port_cnt.into(),
        ..Default::default()
    };
    // SAFETY: the caller gives the size of its struct.
    unsafe { write_sized(&extended, attr, size) };
    0
}

pub unsafe extern "C" fn query_port(
    context: ContextHandle,
    port: u8,
    attr: *mut u8,
    size: usize,
) -> c_int {
    zero_or_errno(|| {
        let from = context.raw.query_port(port)?;
        let mut to = abi::PortAttr {
            state: from.state.0.into(),
            max_mtu: from.max_mtu.0.into(),
            active_mtu: from.active_mtu.0.into(),
            link_layer: from.link_layer.0,
            flags: if from.grh_required { abi::IBV_QPF_GRH_REQUIRED as u8 } else { 0 },
            ..Default::default()
        };
        copy_fields! { to, from;
            gid_tbl_len port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr pkey_tbl_len lid
            sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed
            phys_state port_cap_flags2
        }
        // SAFETY: the caller gives the size of its struct.
        unsafe { write_sized(&to, attr, size) };
        Ok(())
    })
}

/// Programs that call this were built when the struct was shorter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(context: ContextHandle, port: u8, attr: *mut u8) -> c_int {
    // SAFETY: every version of the struct reaches that far.
    unsafe { query_port(context, port, attr, offset_of!(abi::PortAttr, port_cap_flags2)) }
}

fn gid_entry(port: u8, entry: &GidEntry) -> abi::GidEntry {
    abi::GidEntry {
        gid: abi::Gid(entry.gid.0),
        gid_index: entry.index,
        port_num: port.into(),
        gid_type: entry.gid_type.0.into(),
        ndev_ifindex: entry.interface_index.unwrap_or(0),
    }
}

fn check_flags(verb: &'static str, flags: u32) -> Result<()> {
    if flags == 0 { Ok(()) } else { Err(invalid(verb, "flags must be 0")) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: ContextHandle,
    port: u8,
    index: u32,
    gid: &mut [u8; 16],
) -> c_int {
    zero_or_minus_one(|| {
        context.raw.query_gid_slot(port, index).map(|slot| *gid = slot.unwrap_or_default().gid.0)
    })
}

/// It tells only RoCE v2, which is 1, from the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: ContextHandle,
    port: u8,
    index: u32,
    kind: &mut u32,
) -> c_int {
    zero_or_minus_one(|| {
        let slot = context.raw.query_gid_slot(port, index)?;
        *kind = slot.is_some_and(|entry| entry.gid_type == GidType::ROCE_V2).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: ContextHandle,
    port: u32,
    index: u32,
    entry: *mut u8,
    flags: u32,
    size: usize,
) -> c_int {
    const VERB: &str = "query_gid_ex";
    zero_or_errno(|| {
        check_flags(VERB, flags)?;
        let port = narrow(VERB, "port_num", port)?;
        let empty = || failure(VERB, Errno::ENODATA, format_args!("GID slot {index} is empty"));
        let live = context.raw.query_gid_slot(port, index)?.ok_or_else(empty)?;
        // SAFETY: the caller gives the size of its struct.
        unsafe { write_sized(&gid_entry(port, &live), entry, size) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: ContextHandle,
    entries: *mut u8,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    const VERB: &str = "query_gid_table";
    let fill = || {
        check_flags(VERB, flags)?;
        let mut count = 0;
        for port in 1..=context.raw.attributes().phys_port_cnt {
            for live in context.raw.query_gids(port)? {
                if count == room {
                    return Err(invalid(VERB, format_args!("there are more than {room} GIDs")));
                }
                // SAFETY: the caller has room for that many of its structs.
                unsafe { write_sized(&gid_entry(port, &live), entries.add(count * size), size) };
                count += 1;
            }
        }
        Ok(count.cast_signed())
    };
    guard(fill).unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: ContextHandle,
    port: u8,
    index: c_int,
    pkey: &mut u16,
) -> c_int {
    zero_or_minus_one(|| {
        *pkey = context.raw.query_pkey(port, narrow("query_pkey", "index", index)?)?.to_be();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: ContextHandle, port: u8, pkey: u16) -> c_int {
    let find = || {
        for index in 0..context.raw.query_port(port)?.pkey_tbl_len {
            if context.raw.query_pkey(port, index)?.to_be() == pkey {
                return Ok(index.into());
            }
        }
        Err(failure("get_pkey_index", Errno::ENOENT, "the port lacks that partition key"))
    };
    guard(find).unwrap_or(-1)
}
