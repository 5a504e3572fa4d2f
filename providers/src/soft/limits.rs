//! What a software device offers, and how much of it is in use.

use super::{Faults, keys};
use crate::contract::{
    AtomicSupport, Capabilities, DeviceAttributes, Error, ErrorKind, Features, Mtu, PortAttributes,
    PortState, Result,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

/// Windows and registrations share the key table.
const WINDOWS: u32 = 1 << 16;
/// The most queue pairs in a multicast group, of all contexts together.
pub(crate) const GROUP_MEMBERS: u32 = 64;
/// InfiniBand's codes for a link that is disabled and one that is up.
const PHYSICALLY_DOWN: u8 = 3;
const PHYSICALLY_UP: u8 = 5;

/// The `IBV_DEVICE_*` bits, and the features that each stands for.
const CAPABILITY_FLAGS: [(u32, Features); 8] = [
    (10, Features::empty()),   // PORT_ACTIVE_EVENT
    (11, Features::empty()),   // SYS_IMAGE_GUID
    (12, Features::RNR_RETRY), // RC_RNR_NAK_GEN
    (13, Features::SRQ_RESIZE),
    (17, Features::MEMORY_WINDOWS), // MEM_WINDOW
    (24, Features::MEMORY_WINDOWS), // MEM_WINDOW_TYPE_2B
    (38, Features::FLUSH),          // FLUSH_GLOBAL
    (40, Features::ATOMIC_WRITE),
];

/// The limits of a software device. The defaults are those of `shm0`, and the highest allowed.
///
/// The counts of objects hold for each open context.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The optional operations that it has.
    pub features: Features,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most registrations.
    pub max_mr: u32,
    /// The most memory windows.
    pub max_mw: u32,
    /// The longest registration, in bytes.
    pub max_mr_size: u64,
    /// The most completion queues.
    pub max_cq: u32,
    /// The most entries in a completion queue.
    pub max_cqe: u32,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The deepest send or receive queue.
    pub max_qp_wr: u32,
    /// The most shared receive queues.
    pub max_srq: u32,
    /// The deepest shared receive queue.
    pub max_srq_wr: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most places that queue pairs have in multicast groups.
    pub max_total_mcast_qp_attach: u32,
    /// The most pieces in a request.
    pub max_sge: u32,
    /// The most inline bytes in a request.
    pub max_inline_data: u32,
    /// The most reads and atomics in flight on a queue pair, in each direction.
    pub max_qp_rd_atom: u8,
    /// The longest message, in bytes.
    pub max_msg_sz: u32,
    /// The port's MTU.
    pub mtu: Mtu,
}

impl Limits {
    pub(crate) const HIGHEST: Self = Self {
        features: Features::all()
            .difference(Features::ERROR_IS_FINAL)
            .difference(Features::DMA_BUF)
            .difference(Features::ON_DEMAND_PAGING)
            .difference(Features::RELAXED_ORDERING),
        max_pd: 1 << 20,
        max_mr: keys::SLOTS as u32 - WINDOWS,
        max_mw: WINDOWS,
        max_mr_size: 1 << 46,
        max_cq: 1 << 16,
        max_cqe: 1 << 22,
        max_qp: 1 << 16,
        max_qp_wr: 1 << 16,
        max_srq: 1 << 12,
        max_srq_wr: 1 << 16,
        max_ah: 1 << 20,
        max_total_mcast_qp_attach: 1 << 12,
        max_sge: 32,
        max_inline_data: 1024,
        max_qp_rd_atom: 128,
        max_msg_sz: 1 << 31,
        mtu: Mtu::BYTES_4096,
    };

    pub(crate) fn check(&self, verb: &'static str) -> Result<()> {
        macro_rules! at_most_the_default {
            ($($field:ident),*) => {$(
                let (value, limit) = (self.$field, Self::HIGHEST.$field);
                if value > limit {
                    let message = format_args!("{} is {value}, but the limit is {limit}", stringify!($field));
                    return Err(Error::new(ErrorKind::LimitExceeded, verb, message));
                }
            )*};
        }
        at_most_the_default!(
            max_pd,
            max_mr,
            max_mr_size,
            max_cq,
            max_cqe,
            max_qp,
            max_qp_wr,
            max_mw,
            max_srq,
            max_srq_wr,
            max_ah,
            max_total_mcast_qp_attach,
            max_sge,
            max_inline_data,
            max_qp_rd_atom,
            max_msg_sz,
            mtu
        );
        // Some are promises, on whose word the safe level hands memory back.
        let extra = self.features - Self::HIGHEST.features;
        if !extra.is_empty() {
            let message = format_args!("features has {extra:?}, but can only leave defaults out");
            return Err(Error::new(ErrorKind::LimitExceeded, verb, message));
        }
        Ok(())
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities {
            features: self.features,
            max_inline_data: self.max_inline_data,
            completion_vectors: 1,
        }
    }

    pub(crate) fn device_attributes(&self, guid: u64) -> DeviceAttributes {
        let has_atomics = self.features.contains(Features::ATOMICS);
        let with = |feature, limit| if self.features.contains(feature) { limit } else { 0 };
        let flags = CAPABILITY_FLAGS.iter().filter(|(_, needed)| self.features.contains(*needed));
        let memberships = with(Features::MULTICAST, self.max_total_mcast_qp_attach);
        DeviceAttributes {
            device_cap_flags: flags.map(|(bit, _)| 1 << bit).sum(),
            fw_ver: env!("CARGO_PKG_VERSION").into(),
            node_guid: guid,
            sys_image_guid: guid,
            // IEEE's number for no vendor, which rxe reports too. Programs take 0 for a fault.
            vendor_id: 0xff_ffff,
            phys_port_cnt: 1,
            max_mr_size: self.max_mr_size,
            page_size_cap: !0xfff,
            max_qp: self.max_qp,
            max_qp_wr: self.max_qp_wr,
            max_sge: self.max_sge,
            max_sge_rd: self.max_sge,
            max_cq: self.max_cq,
            max_cqe: self.max_cqe,
            max_mr: self.max_mr,
            max_pd: self.max_pd,
            max_qp_rd_atom: self.max_qp_rd_atom.into(),
            max_qp_init_rd_atom: self.max_qp_rd_atom.into(),
            max_res_rd_atom: self.max_qp * u32::from(self.max_qp_rd_atom),
            atomic_cap: if has_atomics { AtomicSupport::GLOBAL } else { AtomicSupport::NONE },
            max_mw: with(Features::MEMORY_WINDOWS, self.max_mw),
            max_ah: with(Features::DATAGRAMS, self.max_ah),
            max_srq: with(Features::SHARED_RECV_QUEUES, self.max_srq),
            max_srq_wr: with(Features::SHARED_RECV_QUEUES, self.max_srq_wr),
            max_srq_sge: with(Features::SHARED_RECV_QUEUES, self.max_sge),
            max_mcast_grp: memberships,
            max_mcast_qp_attach: memberships.min(GROUP_MEMBERS),
            max_total_mcast_qp_attach: memberships,
            max_pkeys: 1,
            ..DeviceAttributes::default()
        }
    }

    pub(crate) fn port_attributes(&self, is_up: bool) -> PortAttributes {
        PortAttributes {
            state: if is_up { PortState::ACTIVE } else { PortState::DOWN },
            phys_state: if is_up { PHYSICALLY_UP } else { PHYSICALLY_DOWN },
            max_mtu: self.mtu,
            active_mtu: self.mtu,
            max_msg_sz: self.max_msg_sz,
            gid_tbl_len: 1,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            active_width: 1,
            active_speed: 1,
            ..PortAttributes::default()
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::HIGHEST
    }
}

/// Refuses a new depth of a shared receive queue that is too small or too large.
pub(crate) fn check_srq_depth(depth: u32, posted: u32, limits: &Limits) -> Result<()> {
    let most = limits.max_srq_wr;
    if (posted..=most).contains(&depth) {
        return Ok(());
    }
    let message = format_args!(
        "depth is {depth}, but {posted} receives are posted and the device's max_srq_wr is {most}"
    );
    Err(Error::new(ErrorKind::InvalidArgument, "modify_srq", message))
}

#[derive(Clone, Copy)]
pub(crate) enum Object {
    Domain,
    Registration,
    CompletionQueue,
    QueuePair,
    SharedRecvQueue,
    AddressHandle,
    Window,
    Membership,
}

/// Counts a context's objects against its limits, and fails the allocation that a test has chosen.
pub(crate) struct Quota {
    pub(crate) limits: Limits,
    pub(crate) faults: Option<Faults>,
    used: [Arc<AtomicU32>; 8],
}

/// One object's share of a quota.
pub(crate) struct Ticket(Arc<AtomicU32>);

impl Quota {
    pub(crate) fn new(limits: Limits, faults: Option<Faults>) -> Self {
        Self { limits, faults, used: Default::default() }
    }

    /// An allocation that has no limit of its own.
    pub(crate) fn allocate(&self, verb: &'static str) -> Result<()> {
        if self.faults.as_ref().is_some_and(Faults::fails_allocation) {
            return Err(Error::new(
                ErrorKind::Exhausted,
                verb,
                "the allocation failed, as the test asked",
            ));
        }
        Ok(())
    }

    pub(crate) fn take(&self, verb: &'static str, object: Object) -> Result<Ticket> {
        self.allocate(verb)?;
        let (name, limit) = match object {
            Object::Domain => ("max_pd", self.limits.max_pd),
            Object::Registration => ("max_mr", self.limits.max_mr),
            Object::CompletionQueue => ("max_cq", self.limits.max_cq),
            Object::QueuePair => ("max_qp", self.limits.max_qp),
            Object::SharedRecvQueue => ("max_srq", self.limits.max_srq),
            Object::AddressHandle => ("max_ah", self.limits.max_ah),
            Object::Window => ("max_mw", self.limits.max_mw),
            Object::Membership => {
                ("max_total_mcast_qp_attach", self.limits.max_total_mcast_qp_attach)
            }
        };
        let used = &self.used[object as usize];
        match used.fetch_update(Ordering::Acquire, Ordering::Acquire, |used| {
            (used < limit).then_some(used + 1)
        }) {
            Ok(_) => Ok(Ticket(used.clone())),
            Err(_) => Err(Error::new(
                ErrorKind::Exhausted,
                verb,
                format_args!("the device's {name} is {limit}, and that many exist"),
            )),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}
