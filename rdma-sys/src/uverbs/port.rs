//! Port attributes and GID tables.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use zerocopy::IntoBytes;

use super::command::{commands, number};
use super::ioctl::{Method, attribute, method};
use crate::Errno;
use crate::declare::abi;

abi! {
    /// Asks for a port's attributes.
    struct QueryPort = "struct ib_uverbs_query_port" {
        response: u64,
        port_num: u8,
        reserved: [u8; 7],
    }

    /// The reply to [`QueryPort`].
    struct QueryPortResp = "struct ib_uverbs_query_port_resp" {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        gid_tbl_len: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        reserved: u8,
    }

    /// The reply to [`query_port`].
    struct QueryPortRespEx = "struct ib_uverbs_query_port_resp_ex" {
        legacy_resp: QueryPortResp,
        port_cap_flags2: u16,
        reserved: [u8; 6],
    }

    /// An occupied slot of a GID table. `gid` holds its bytes in wire order.
    struct GidEntry = "struct ib_uverbs_gid_entry" {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        netdev_ifindex: u32,
    }

    /// Bits of `QueryPortResp::flags`.
    constants port_flags: u8 = "IB_UVERBS_QPF_" {
        GRH_REQUIRED = 1 << 0,
    }
}

commands! {
    QueryPort => QueryPortResp = number::QUERY_PORT;
}

/// Queries a port by the native ioctl method, the only way to get `port_cap_flags2`.
pub fn query_port(fd: BorrowedFd<'_>, driver_id: u32, port: u8) -> Result<QueryPortRespEx, Errno> {
    let mut reply = QueryPortRespEx::default();
    let query = Method::of_device(method::QUERY_PORT)
        .constant(attribute::QUERY_PORT_PORT_NUM, port.into())
        .output(attribute::QUERY_PORT_RESP, reply.as_mut_bytes());
    // SAFETY: the method only fills its output.
    unsafe { query.invoke(fd, driver_id) }?;
    Ok(reply)
}

/// Reads one slot of a port's GID table. An empty slot gives `ENODATA`.
pub fn query_gid_entry(
    fd: BorrowedFd<'_>,
    driver_id: u32,
    port: u8,
    index: u32,
) -> Result<GidEntry, Errno> {
    let mut entry = GidEntry::default();
    let query = Method::of_device(method::QUERY_GID_ENTRY)
        .constant(attribute::QUERY_GID_ENTRY_PORT, port.into())
        .constant(attribute::QUERY_GID_ENTRY_GID_INDEX, index.into())
        .constant(attribute::QUERY_GID_ENTRY_FLAGS, 0)
        .output(attribute::QUERY_GID_ENTRY_RESP_ENTRY, entry.as_mut_bytes());
    // SAFETY: the method only fills its output.
    unsafe { query.invoke(fd, driver_id) }?;
    Ok(entry)
}

/// Reads the occupied GID slots of all ports, in order.
///
/// Gives `EINVAL` if they exceed the 64 KiB that one call can carry.
pub fn query_gid_table(fd: BorrowedFd<'_>, driver_id: u32) -> Result<Vec<GidEntry>, Errno> {
    // Both sides clear all the room that is offered, and few tables need more than a little.
    query_gids_into(fd, driver_id, 16).or_else(|errno| match errno {
        Errno::INVAL => {
            query_gids_into(fd, driver_id, usize::from(u16::MAX) / size_of::<GidEntry>())
        }
        _ => Err(errno),
    })
}

fn query_gids_into(
    fd: BorrowedFd<'_>,
    driver_id: u32,
    room: usize,
) -> Result<Vec<GidEntry>, Errno> {
    let entry_size = size_of::<GidEntry>();
    let mut entries = vec![GidEntry::default(); room];
    let mut count = 0u64;
    let query = Method::of_device(method::QUERY_GID_TABLE)
        .constant(attribute::QUERY_GID_TABLE_ENTRY_SIZE, entry_size as u64)
        .output(attribute::QUERY_GID_TABLE_RESP_ENTRIES, entries.as_mut_bytes())
        .output(attribute::QUERY_GID_TABLE_RESP_NUM_ENTRIES, count.as_mut_bytes());
    // SAFETY: the method only fills its outputs.
    unsafe { query.invoke(fd, driver_id) }?;
    entries.truncate(count as usize);
    Ok(entries)
}
