//! The command line, which is `ibv_rc_pingpong`'s.

use crate::numbers::{number, size};
use crate::rendezvous::Rendezvous;
use rdma_verbs::Mtu;

const EXAMPLES: &str = "Examples:
  verbs pingpong --loopback          both ends on this machine
  verbs pingpong -s 64K -c           a server
  verbs pingpong -s 64K -c node1     its client";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(flatten)]
    pub rendezvous: Rendezvous,
    /// The device [default: $RDMA_VERBS_DEVICE, or a kernel device, or shm0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,
    /// The device's port
    #[arg(short, long, value_name = "PORT", default_value_t = 1, value_parser = number(1..=u8::MAX))]
    pub ib_port: u8,
    /// The size of a message, such as 4096, 64K or 1MiB; the same at both ends
    #[arg(short, long, default_value_t = 4096, value_parser = size)]
    pub size: u64,
    /// The path MTU; the same at both ends
    #[arg(short, long, default_value = "1024", value_parser = mtu)]
    pub mtu: Mtu,
    /// How many receives to keep posted
    #[arg(short, long, value_name = "COUNT", default_value_t = 500, value_parser = number(1..=u32::MAX - 1))]
    pub rx_depth: u32,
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
