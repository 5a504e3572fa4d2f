//! The command line, which is that of `ibv_rc_pingpong` and its siblings.

use crate::numbers::{number, size};
use crate::rendezvous::Rendezvous;
use rdma_verbs::Mtu;
use std::fmt;

const EXAMPLES: &str = "Examples:
  verbs pingpong --loopback                         both ends on this machine
  verbs pingpong -s 64K -c                          a server
  verbs pingpong -s 64K -c node1                    its client
  verbs pingpong --transport srq -q 4 --loopback    four connections, one receive queue";

/// One less than the entries of `ibv_srq_pingpong`'s table.
pub const MAX_LANES: u32 = 255;

/// The handshake numbers them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    /// A reliable connection
    Rc,
    /// An unreliable connection
    Uc,
    /// Datagrams
    Ud,
    /// Reliable connections that share a receive queue
    Srq,
}

impl Transport {
    /// The C tool that can be the peer.
    pub fn twin(self) -> String {
        format!("ibv_{self}_pingpong")
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    pub rendezvous: Rendezvous,
    /// The transport, whose ibv_*_pingpong may be the peer; the same at both ends
    #[arg(long, value_enum, default_value_t = Transport::Rc, ignore_case = true)]
    pub transport: Transport,
    /// The device [default: $RDMA_VERBS_DEVICE, or a kernel device, or shm0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,
    /// The device's port
    #[arg(short, long, value_name = "PORT", default_value_t = 1, value_parser = number(1..=u8::MAX))]
    pub ib_port: u8,
    /// The size of a message, such as 64K or 1MiB; the same at both ends [default: 4096; 1024 for ud]
    #[arg(short, long, value_parser = size)]
    pub size: Option<u64>,
    /// The path MTU; the same at both ends [default: 1024]
    #[arg(short, long, value_parser = mtu)]
    pub mtu: Option<Mtu>,
    /// The number of queue pairs, for srq; the same at both ends [default: 16]
    #[arg(short = 'q', long = "num-qp", value_name = "COUNT", value_parser = number(1..=MAX_LANES))]
    pub lanes: Option<u32>,
    /// How many receives to keep posted [default: 500]
    #[arg(short, long, value_name = "COUNT", value_parser = number(1..=u32::MAX))]
    pub rx_depth: Option<u32>,
    /// The number of round trips; the same at both ends
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 1000, value_parser = number(1..=u64::MAX))]
    pub iters: u64,
    /// The service level
    #[arg(short = 'l', long = "sl", value_name = "LEVEL", default_value_t = 0, value_parser = number(0..=15u8))]
    pub service_level: u8,
    /// Sleep until a completion comes, instead of polling
    #[arg(short, long)]
    pub events: bool,
    /// The index of the local GID [default: the one that suits the peer]
    #[arg(short, long = "gid-idx", value_name = "INDEX", value_parser = number(0..=u32::MAX))]
    pub gid_index: Option<u32>,
    /// Check every byte of every message
    #[arg(short, long = "chk")]
    pub check: bool,
}

fn mtu(text: &str) -> Result<Mtu, String> {
    let mtu = u32::try_from(size(text)?).ok().and_then(Mtu::from_bytes);
    mtu.ok_or_else(|| "it must be 256, 512, 1024, 2048 or 4096".into())
}
