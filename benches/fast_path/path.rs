//! The ways through a provider that are measured.

use std::net::SocketAddr;

use anyhow::Result;
use rdma_verbs::{Context, Device, OpenOptions, Provider};
use rdma_verbs_tests::{address_of, mirror};

/// The kinds of queue. `peer.c` mirrors the values.
pub mod shape {
    /// An RC queue pair with a receive queue of its own.
    pub const PLAIN: u8 = 0;
    /// An RC queue pair with a shared receive queue.
    pub const SHARED: u8 = 1;
    /// A UD queue pair.
    pub const DATAGRAM: u8 = 2;
}

pub struct Path {
    pub name: &'static str,
    pub device: &'static str,
    pub shape: u8,
    /// The cases that would cost the same as on another path, and so are left out.
    pub without: &'static [&'static str],
    /// Whether our levels go through libibverbs.
    pub is_system: bool,
}

pub const PATHS: [Path; 6] = {
    use shape::{DATAGRAM, PLAIN, SHARED};
    let but_sends = &["post_send", "post_send_batched", "empty_poll"];
    [
        Path { name: "rxe", device: "rxe0", shape: PLAIN, without: &[], is_system: false },
        Path {
            name: "rxe_srq",
            device: "rxe0",
            shape: SHARED,
            without: but_sends,
            is_system: false,
        },
        Path {
            name: "rxe_ud",
            device: "rxe0",
            shape: DATAGRAM,
            without: &["empty_poll"],
            is_system: false,
        },
        Path { name: "system", device: "rxe0", shape: PLAIN, without: &[], is_system: true },
        Path { name: "siw", device: "siw0", shape: PLAIN, without: &[], is_system: false },
        Path {
            name: "siw_srq",
            device: "siw0",
            shape: SHARED,
            without: but_sends,
            is_system: false,
        },
    ]
};

impl Path {
    pub fn open(&self) -> Result<Context> {
        let mut options = OpenOptions::default();
        options.force_system = self.is_system;
        Ok(Device::find(self.device)?.open_with(&options)?)
    }

    pub fn is_siw(&self) -> Result<bool> {
        Ok(Device::find(self.device)?.provider() == Some(Provider::Siw))
    }

    /// On siw, a new address at which a queue pair is connected to itself.
    pub fn mirror(&self) -> Result<Option<SocketAddr>> {
        self.is_siw()?.then(|| mirror(address_of(&Device::find(self.device)?)?)).transpose()
    }
}
