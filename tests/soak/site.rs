//! The device under test, and the link and the addresses that the walk may break.

use crate::board::{Board, ELDER, WORKERS};
use anyhow::ensure;
use nix::sched::{CloneFlags, unshare};
use rdma_verbs::{Device, PortState, Provider};
use rdma_verbs_tests::{Cable, Result, await_while, ip};
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

/// What workers are told when each has a `roce` device on its own address.
pub const OWN_ROCE: &str = "roce";

pub enum Site {
    Shm,
    /// The loopback interface of a network namespace of the walk's own, with an address for each worker.
    Roce,
    /// A device of the walk's own, with one address for all.
    Kernel(Cable),
}

impl Site {
    pub fn new(device: &Device, board: &Board) -> Result<Self> {
        let site = match device.provider() {
            Some(Provider::Roce) => {
                unshare(CloneFlags::CLONE_NEWNET)?;
                ip("link set lo up")?;
                Self::Roce
            }
            Some(provider @ (Provider::Rxe | Provider::Siw)) => {
                // A connect of siw's to an address that has gone keeps its thread until TCP gives up.
                fs::write("/proc/sys/net/ipv4/tcp_syn_retries", "2")?;
                Self::Kernel(Cable::new(provider)?)
            }
            _ => Self::Shm,
        };
        for (number, worker) in board.workers.iter().enumerate() {
            worker.set_address(match &site {
                Self::Shm => Ipv4Addr::LOCALHOST,
                Self::Roce => Ipv4Addr::new(10, 0, number as u8, 1),
                Self::Kernel(cable) => cable.address,
            });
            if matches!(site, Self::Roce) {
                ip(&format!("address add {}/29 dev lo", worker.address()))?;
            }
        }
        site.await_address(board.workers[ELDER].address())?;
        Ok(site)
    }

    pub fn device_name(&self) -> &str {
        match self {
            Self::Shm => "shm0",
            Self::Roce => OWN_ROCE,
            Self::Kernel(cable) => cable.device.name(),
        }
    }

    pub fn interface(&self) -> Option<&str> {
        match self {
            Self::Shm => None,
            Self::Roce => Some("lo"),
            Self::Kernel(cable) => Some(&cable.near),
        }
    }

    pub fn cut_link(&self, interface: &str, outage: Duration, board: &Board) -> Result<()> {
        ip(&format!("link set {interface} down"))?;
        thread::sleep(outage);
        ip(&format!("link set {interface} up"))?;
        self.await_address(board.workers[ELDER].address())
    }

    /// The workers that have the address that `worker` has.
    pub fn sharing_with(&self, worker: usize) -> Vec<usize> {
        if matches!(self, Self::Roce) { vec![worker] } else { (0..WORKERS).collect() }
    }

    /// Replaces the address of `workers` by the next one of its /29.
    pub fn move_on(&self, interface: &str, workers: &[usize], board: &Board) -> Result<()> {
        let old = board.workers[workers[0]].address();
        let new = Ipv4Addr::from_bits(old.to_bits() & !7 | ((old.to_bits() & 7) % 6 + 1));
        ip(&format!(
            "address delete {old}/29 dev {interface}\naddress add {new}/29 dev {interface}"
        ))?;
        self.await_address(new)?;
        workers.iter().for_each(|&worker| board.workers[worker].set_address(new));
        Ok(())
    }

    /// A kernel device follows its interface with a delay.
    fn await_address(&self, address: Ipv4Addr) -> Result<()> {
        let Self::Kernel(cable) = self else { return Ok(()) };
        cable.await_port(PortState::ACTIVE)?;
        if cable.device.provider() == Some(Provider::Siw) {
            return Ok(());
        }
        let context = cable.device.open()?;
        await_while(|| {
            let addresses = context.query_gids(1)?.into_iter().map(|entry| entry.gid.to_ip());
            Ok(!addresses.filter(|own| own.is_ipv4()).eq([address]))
        })
    }

    /// How many objects of each kind the kernel has for the device.
    pub fn kernel_objects(&self) -> Result<String> {
        let Self::Kernel(cable) = self else { return Ok(String::new()) };
        let output =
            Command::new("rdma").args(["resource", "show", cable.device.name()]).output()?;
        ensure!(output.status.success(), "{output:?}");
        Ok(String::from_utf8(output.stdout)?)
    }
}
