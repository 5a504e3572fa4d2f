use crate::control::check_mtu;
use crate::limits::at_most;
use crate::{Access, AckTimeout, Context, Gid, Mtu, Result, RnrTimer};
use std::time::Duration;

/// The default number of reads and atomics in flight, where the device allows it.
const READ_DEPTH: u32 = 16;

/// The default key of UD queue pairs, which `ibv_ud_pingpong` uses too.
pub(super) const QKEY: u32 = 0x1111_1111;

/// How a queue pair connects. The defaults work; change the fields that you care about.
///
/// ```
/// use rdma_verbs::{AckTimeout, ConnectOptions};
/// use std::time::Duration;
///
/// let mut options = ConnectOptions::default();
/// options.traffic_class = 106;
/// options.ack_timeout = AckTimeout::at_least(Duration::from_millis(10));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The local port. Default: 1.
    pub port: u8,
    /// The only local GID to use. Default: the one that best suits the peer.
    pub gid: Option<Gid>,
    /// The largest path MTU to use. Default: the port's active MTU.
    pub mtu: Option<Mtu>,
    /// Reads and atomics in flight, in each direction. Default: 16, or what the device allows.
    pub read_depth: Option<u8>,
    /// What the peer may do, to memory that grants it too. Default: everything.
    ///
    /// siw ignores this, and goes by the memory's rights alone.
    pub access: Access,
    /// The wait for an acknowledgement. Default: 268 ms.
    pub ack_timeout: AckTimeout,
    /// Retransmissions before a silent peer is an error. Default: 6. On rxe, 7 means for ever.
    pub retries: u8,
    /// How long the peer waits when no receive is posted here. Default: 41 ms.
    pub rnr_timer: RnrTimer,
    /// How often to wait for the peer to post a receive. Default: 6. 7 means for ever.
    pub rnr_retries: u8,
    /// How many routers a packet may cross. Default: 64. On RoCE the kernel uses its IP route's.
    pub hop_limit: u8,
    /// The IP traffic class: DSCP and ECN. Default: 0.
    pub traffic_class: u8,
    /// The service level, up to 15. Default: 0.
    pub service_level: u8,
    /// The slot of the partition key. Default: 0.
    pub pkey_index: u16,
    /// The key that a datagram must carry in order to be received. Default: `0x1111_1111`.
    pub qkey: u32,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            port: 1,
            gid: None,
            mtu: None,
            read_depth: None,
            access: Access::REMOTE_ALL | Access::FLUSH_ALL,
            ack_timeout: AckTimeout::at_least(Duration::from_millis(250)),
            retries: 6,
            rnr_timer: RnrTimer::at_least(Duration::from_millis(40)),
            rnr_retries: 6,
            hop_limit: 64,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            qkey: QKEY,
        }
    }
}

impl ConnectOptions {
    /// The read depth on a device that allows `most`.
    pub(crate) fn read_depth_within(&self, most: u32) -> u8 {
        self.read_depth.unwrap_or(most.min(READ_DEPTH) as u8)
    }

    /// Refuses now what would otherwise stop `connect` halfway.
    pub(super) fn check(&self, context: &Context) -> Result<()> {
        let device = context.attributes();
        let deepest = device.max_qp_init_rd_atom.min(device.max_qp_rd_atom);
        let read_depth = u32::from(self.read_depth.unwrap_or(0));
        at_most("init", ("read_depth", read_depth), ("the device's max_qp_rd_atom", deepest))?;
        if self.gid.is_some() {
            super::gids::offered(context, self.port, self.gid)?;
        }
        if let Some(mtu) = self.mtu {
            check_mtu("init", mtu, &context.query_port(self.port)?)?;
        }
        at_most("init", ("retries", self.retries), ("the limit", 7))?;
        at_most("init", ("rnr_retries", self.rnr_retries), ("the limit", 7))?;
        at_most("init", ("service_level", self.service_level), ("the limit", 15))
    }
}
