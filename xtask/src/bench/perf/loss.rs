//! A loopback interface that loses RoCE's packets, in a network namespace of its own.
//!
//! Offload carries a burst of up to 15 packets through loopback in one piece, so it is lost whole.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::apt;

/// A packet with the largest payload, and its headers.
const PACKET_BYTES: u32 = 4200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Loss {
    /// 0.1% of the bursts, and so of the packets.
    Share,
    /// Each burst that 0.1% of single packets would hit.
    Events,
}

impl Loss {
    /// A command that runs its further arguments there.
    pub fn command(self, sh: &Shell) -> Result<Cmd<'_>> {
        apt::install(&["iproute2", "nftables"])?;
        let rule = |packets: u32| {
            let (least, most) = ((packets - 1) * PACKET_BYTES + 1, packets * PACKET_BYTES);
            let odds = if self == Self::Events { packets } else { 1 };
            let most = most.min(u16::MAX.into());
            format!(
                "udp dport 4791 meta length {least}-{most} numgen random mod 1000 < {odds} drop;"
            )
        };
        let rules: String = (1..=16).map(rule).collect();
        let table = format!(
            "table ip loss {{ chain in {{ type filter hook input priority 0; {rules} }}; }}"
        );
        let script = r#"PATH=$PATH:/usr/sbin; ip link set lo up && nft "$0" && exec "$@""#;
        Ok(cmd!(sh, "unshare --map-root-user --net sh -c {script} {table}"))
    }
}
