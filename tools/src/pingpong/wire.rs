//! The messages on the TCP connection: fixed-width hexadecimal fields, colons between, then a NUL.

use super::options::Transport;
use super::plan::Plan;
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rdma_verbs::Gid;
use std::fmt;

/// The client's last word in the C tools' handshake.
pub const DONE: [u8; 5] = *b"done\0";

/// Stands in for the address of an end that connects through the connection manager.
pub const MANAGED: [u8; Address::LEN] = *b"verbs pingpong 0001, through the connection manager\0";

/// A queue pair, as the C tools describe it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    pub lid: u16,
    pub qp_number: u32,
    pub psn: u32,
    pub gid: Gid,
}

impl Address {
    const WIDTHS: [usize; 4] = [4, 6, 6, 32];
    pub const LEN: usize = length(&Self::WIDTHS);

    pub fn encode(&self) -> Vec<u8> {
        let gid = u128::from_be_bytes(self.gid.0);
        encode(Self::WIDTHS, [self.lid.into(), self.qp_number.into(), self.psn.into(), gid])
    }

    pub fn decode(message: &[u8; Self::LEN]) -> Result<Self> {
        let [lid, qp_number, psn, gid] = decode(Self::WIDTHS, message, "LID:QPN:PSN:GID")?;
        let gid = Gid(gid.to_be_bytes());
        Ok(Self { lid: lid as u16, qp_number: qp_number as u32, psn: psn as u32, gid })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, qp_number, psn, gid } = self;
        write!(f, "LID 0x{lid:04x}, QPN 0x{qp_number:06x}, PSN 0x{psn:06x}, GID {gid}")
    }
}

/// What two `verbs` processes tell each other after the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    transport: Transport,
    lanes: u64,
    size: u64,
    iters: u64,
    mtu: u64,
    pub check: bool,
}

impl Settings {
    const VERSION: u64 = 1;
    const WIDTHS: [usize; 7] = [2, 1, 2, 16, 16, 4, 1];
    pub const LEN: usize = length(&Self::WIDTHS);

    pub fn new(plan: &Plan, check: bool) -> Self {
        let Plan { transport, lanes, size, iters, mtu, .. } = *plan;
        let mtu = mtu.and_then(|mtu| mtu.bytes()).unwrap_or(0).into();
        Self { transport, lanes: lanes.into(), size: size as u64, iters, mtu, check }
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { transport, lanes, size, iters, mtu, check } = *self;
        let fields = [Self::VERSION, transport as u64, lanes, size, iters, mtu, check.into()];
        encode(Self::WIDTHS, fields.map(u128::from))
    }

    pub fn decode(message: &[u8; Self::LEN]) -> Result<Self> {
        let fields = decode(Self::WIDTHS, message, "VERSION:TRANSPORT:QPS:SIZE:ITERS:MTU:CHECK")?;
        let [version, transport, lanes, size, iters, mtu, check] = fields.map(|field| field as u64);
        ensure!(
            version == Self::VERSION,
            "it speaks version {version} and this program {}; run the same release at both ends",
            Self::VERSION
        );
        let known = Transport::value_variants().get(transport as usize);
        let transport =
            *known.with_context(|| format!("its transport, {transport}, is unknown"))?;
        Ok(Self { transport, lanes, size, iters, mtu, check: check != 0 })
    }

    /// Refuses settings with which the two ends would fail or wait for each other.
    pub fn check_against(&self, peer: &Self) -> Result<()> {
        check_equal("--transport", self.transport, peer.transport)?;
        check_equal("-q", self.lanes, peer.lanes)?;
        check_equal("-s", self.size, peer.size)?;
        check_equal("-n", self.iters, peer.iters)?;
        check_equal("-m", self.mtu, peer.mtu)
    }
}

pub fn check_equal<T: PartialEq + fmt::Display>(flag: &str, here: T, there: T) -> Result<()> {
    ensure!(here == there, "{flag} is {here} here but {there} at the peer; make them equal");
    Ok(())
}

const fn length(widths: &[usize]) -> usize {
    match widths {
        [] => 0,
        [width, rest @ ..] => *width + 1 + length(rest),
    }
}

fn encode<const N: usize>(widths: [usize; N], values: [u128; N]) -> Vec<u8> {
    let fields = widths.iter().zip(values).map(|(width, value)| format!("{value:0width$x}"));
    (fields.collect::<Vec<_>>().join(":") + "\0").into_bytes()
}

fn decode<const N: usize>(widths: [usize; N], message: &[u8], form: &str) -> Result<[u128; N]> {
    let parse = || {
        let mut fields = str::from_utf8(message).ok()?.strip_suffix('\0')?.split(':');
        let mut values = [0; N];
        for (value, width) in values.iter_mut().zip(widths) {
            *value = u128::from_str_radix(fields.next().filter(|f| f.len() == width)?, 16).ok()?;
        }
        Some(values)
    };
    parse().with_context(|| format!("expected {form}, but got \"{}\"", message.escape_ascii()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &[u8; Address::LEN] = b"0007:000011:abcdef:00000000000000000000ffffc0000201\0";

    #[test]
    fn an_address_has_the_c_tools_forms() {
        let address = Address::decode(SAMPLE).unwrap();
        let line = "LID 0x0007, QPN 0x000011, PSN 0xabcdef, GID ::ffff:192.0.2.1";
        assert_eq!(address.to_string(), line);
        assert_eq!(address.encode(), SAMPLE);
    }

    #[test]
    fn damage_anywhere_is_refused_and_shown_escaped() {
        for at in 0..Address::LEN {
            let mut message = *SAMPLE;
            message[at] = 0x1b;
            let error = Address::decode(&message).unwrap_err().to_string();
            assert!(error.contains(r"\x1b") && !error.contains('\x1b'), "{error}");
        }
    }

    #[test]
    fn settings_keep_64_bits() {
        let settings = Settings {
            transport: Transport::Srq,
            lanes: 255,
            size: 1 << 31,
            iters: u64::MAX,
            mtu: 4096,
            check: true,
        };
        assert_eq!(Settings::decode(&settings.encode().try_into().unwrap()).unwrap(), settings);
    }
}
