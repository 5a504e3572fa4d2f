//! Address handles. A handle's id holds the path itself, so a send looks nothing up.

use super::host::Host;
use super::lock;
use crate::contract::{self, AddressVector, Gid, GlobalRoute, Result};
use crate::soft::{Object, Ticket, is_multicast};
use std::collections::HashMap;
use std::sync::Arc;

// The flow label lies below these.
const TRAFFIC_CLASS_SHIFT: u32 = 20;
const HOP_LIMIT_SHIFT: u32 = 28;
const SERVICE_LEVEL_SHIFT: u32 = 36;
const ROUTED: u64 = 1 << 40;
/// It names a port that shared memory does not reach.
const ASTRAY: u64 = 1 << 41;
/// The key of a multicast GID in the context's table, or 0.
const GROUP_SHIFT: u32 = 42;
const GROUP_KEYS: u32 = (1 << (u64::BITS - GROUP_SHIFT)) - 1;

/// The GIDs of a context's multicast handles.
#[derive(Default)]
pub(super) struct GroupTable {
    gids: HashMap<u32, Gid>,
    last_key: u32,
}

impl GroupTable {
    /// There are more keys than a context may have handles.
    fn insert(&mut self, gid: Gid) -> u32 {
        loop {
            self.last_key = self.last_key % GROUP_KEYS + 1;
            if !self.gids.contains_key(&self.last_key) {
                self.gids.insert(self.last_key, gid);
                return self.last_key;
            }
        }
    }
}

/// What a handle's id says.
pub(super) struct Path {
    pub(super) route: Option<GlobalRoute>,
    pub(super) service_level: u8,
}

impl Path {
    /// `None` if it leads to nobody.
    pub(super) fn of(host: &Host, id: u64) -> Option<Self> {
        let dest_gid = match (id >> GROUP_SHIFT) as u32 {
            0 => host.gid,
            key => *lock(&host.group_table).gids.get(&key)?,
        };
        let route = GlobalRoute {
            dest_gid,
            source_gid_index: 0,
            hop_limit: (id >> HOP_LIMIT_SHIFT) as u8,
            traffic_class: (id >> TRAFFIC_CLASS_SHIFT) as u8,
            flow_label: id as u32 & ((1 << TRAFFIC_CLASS_SHIFT) - 1),
        };
        (id & ASTRAY == 0).then_some(Self {
            route: (id & ROUTED != 0).then_some(route),
            service_level: (id >> SERVICE_LEVEL_SHIFT) as u8 & 0xf,
        })
    }
}

pub(super) struct AddressHandle {
    id: u64,
    host: Arc<Host>,
    _ticket: Ticket,
}

impl AddressHandle {
    pub(super) fn new(host: &Arc<Host>, path: &AddressVector) -> Result<Self> {
        host.check_process("create_ah")?;
        let _ticket = host.quota.take("create_ah", Object::AddressHandle)?;
        let destination = match path.route.map(|route| route.dest_gid) {
            Some(gid) if is_multicast(gid) => {
                u64::from(lock(&host.group_table).insert(gid)) << GROUP_SHIFT
            }
            Some(gid) if gid == host.gid => 0,
            None if path.dest_lid == host.lid => 0,
            _ => ASTRAY,
        };
        let route = path.route.map_or(0, |route| {
            ROUTED
                | u64::from(route.hop_limit) << HOP_LIMIT_SHIFT
                | u64::from(route.traffic_class) << TRAFFIC_CLASS_SHIFT
                | u64::from(route.flow_label)
        });
        let id = destination | route | u64::from(path.service_level) << SERVICE_LEVEL_SHIFT;
        Ok(Self { id, host: host.clone(), _ticket })
    }
}

impl contract::AddressHandle for AddressHandle {
    fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if self.id >> GROUP_SHIFT != 0 && self.host.check_process("destroy_ah").is_ok() {
            lock(&self.host.group_table).gids.remove(&((self.id >> GROUP_SHIFT) as u32));
        }
    }
}
