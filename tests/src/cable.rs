//! Interfaces and devices of a case's own, which it may break. They need the guest.

use crate::{PATIENCE, QUIET, Result};
use anyhow::{Context, ensure};
use rdma_verbs::{Device, PortState, Provider, link};
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread;
use std::time::Instant;

/// Runs each line as the arguments of `ip`.
pub fn ip(lines: &str) -> Result<()> {
    let mut child = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
    writeln!(child.stdin.take().context("no pipe")?, "{lines}")?;
    ensure!(child.wait()?.success(), "ip failed on: {lines}");
    Ok(())
}

/// A name that no other case has. It sorts after `rxe0` and `siw0`, which so stay the first.
pub fn own_name(suffix: impl std::fmt::Display) -> String {
    format!("t{}{suffix}", process::id())
}

/// A veth pair with MTU 9000 and a device on its near end. Dropping it deletes both, so make it
/// before anything that opens the device.
///
/// The far end is up and has no address.
pub struct Cable {
    /// The device, whose port is active.
    pub device: Device,
    /// The device's interface.
    pub near: String,
    /// The other end.
    pub far: String,
    /// The near end's address: the first of a /29 that no other case has.
    pub address: Ipv4Addr,
}

impl Cable {
    /// Makes one with an rxe or a siw device.
    pub fn new(provider: Provider) -> Result<Self> {
        static COUNT: AtomicU8 = AtomicU8::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let [near, far, name] = ["n", "f", "d"].map(|part| own_name(format!("{part}{number}")));
        let [.., high, low] = process::id().to_be_bytes();
        let address = Ipv4Addr::new(10, high, low, number * 8 + 1);
        ip(&format!(
            "link add {near} mtu 9000 type veth peer name {far} mtu 9000
             address add {address}/29 dev {near}
             link set {far} up
             link set {near} up"
        ))?;
        let cable = Self { device: link::add(&name, provider, &near)?, near, far, address };
        cable.await_port(PortState::ACTIVE)?;
        Ok(cable)
    }

    /// Waits for the port, which follows its interface with a delay.
    pub fn await_port(&self, state: PortState) -> Result<()> {
        let (context, deadline) = (self.device.open()?, Instant::now() + PATIENCE);
        while context.query_port(1)?.state != state {
            ensure!(Instant::now() < deadline, "the port has not become {state:?}");
            thread::sleep(QUIET);
        }
        Ok(())
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // Deleting the interface of an open device would block, so a failed case leaves both.
        if Device::find(self.device.name()).is_err() || link::delete(&self.device).is_ok() {
            let _ = ip(&format!("link delete {}", self.near));
        }
    }
}
