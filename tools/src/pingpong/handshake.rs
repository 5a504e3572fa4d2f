//! `ibv_rc_pingpong`'s handshake, and what follows it between two `verbs` processes.

use super::Options;
use super::end::End;
use super::wire::{Address, DONE, Settings};
use crate::link::{Link, Missing, Role};
use crate::output::say;
use anyhow::{Context, Result, bail, ensure};
use rdma_verbs::{Gid, GidEntry, LinkLayer};

/// Connects `end`. It gives the peer's settings, or none if the peer is `ibv_rc_pingpong`.
pub fn run(end: &End, link: &Link, options: &Options) -> Result<Option<Settings>> {
    let handshake = Handshake { end, link, options };
    let result = match link.role {
        Role::Client => handshake.as_client(),
        Role::Server => handshake.as_server(),
    };
    result.with_context(|| format!("the handshake with {} failed", link.peer))
}

struct Handshake<'a> {
    end: &'a End,
    link: &'a Link,
    options: &'a Options,
}

impl Handshake<'_> {
    fn as_client(&self) -> Result<Option<Settings>> {
        let (entry, local) = self.local_address(None)?;
        self.link.send(&local.encode())?;
        let remote = match self.receive_address() {
            // Without -g, a C server fails to connect its queue pair, and hangs up.
            Err(error) if error.downcast_ref() == Some(&Missing::Closed) && self.is_ethernet() => {
                let advice = self.gid_advice(&entry);
                bail!("{error} without giving its address; if it is ibv_rc_pingpong, {advice}")
            }
            result => result?,
        };
        self.connect(&entry, &remote)?;
        self.link.send(&DONE)?;
        let theirs = self.receive_settings()?;
        if theirs.is_some() {
            self.link.send(&self.settings().encode())?;
        }
        self.agree(theirs)
    }

    fn as_server(&self) -> Result<Option<Settings>> {
        let remote = self.receive_address()?;
        let (entry, local) = self.local_address(Some(remote.gid).filter(|gid| !gid.is_zero()))?;
        let connected = self.connect(&entry, &remote);
        // Also after a failure: with our address, a client that is out of reach can say why too.
        connected.and(self.link.send(&local.encode()))?;
        let word = self.link.receive()?;
        ensure!(word == DONE, "expected \"done\", but got \"{}\"", word.escape_ascii());
        // A C client reads no more and hangs up, so this write may fail, and does it no harm.
        if self.link.send(&self.settings().encode()).is_err() {
            return Ok(None);
        }
        self.agree(self.receive_settings()?)
    }

    fn local_address(&self, peer: Option<Gid>) -> Result<(GidEntry, Address)> {
        let (context, port) = (self.end.context(), self.options.ib_port);
        let entry = match self.options.gid_index {
            Some(index) => context.query_gid(port, index)?,
            None => {
                // A loopback address says nothing about the network that the device is on.
                let route = Some(self.link.local).filter(|address| !address.is_loopback());
                context.select_gid(port, peer.or(route.map(Gid::from)))?
            }
        };
        let address = self.end.address(entry.gid)?;
        say!("  local address:  {address}")?;
        Ok((entry, address))
    }

    fn receive_address(&self) -> Result<Address> {
        Address::decode(&self.link.receive()?)
    }

    fn connect(&self, entry: &GidEntry, remote: &Address) -> Result<()> {
        say!("  remote address: {remote}")?;
        if remote.gid.is_zero() && self.is_ethernet() {
            bail!("the peer sent no GID; {}", self.gid_advice(entry));
        }
        // The handshake does not carry the GID's type, and only equal types can talk.
        self.end.connect(remote, entry.gid_type)
    }

    fn is_ethernet(&self) -> bool {
        self.end.link_layer == LinkLayer::ETHERNET
    }

    fn gid_advice(&self, entry: &GidEntry) -> String {
        if self.link.is_local() {
            return format!("on Ethernet it needs -g: start it with -g {}", entry.index);
        }
        format!(
            "on Ethernet it needs -g, with the index that `ibv_devinfo -v` shows there for a GID \
             that reaches {}",
            entry.gid
        )
    }

    fn settings(&self) -> Settings {
        let Options { size, iters, mtu, check, .. } = *self.options;
        Settings { size, iters, mtu: mtu.bytes().unwrap_or(0).into(), check }
    }

    fn receive_settings(&self) -> Result<Option<Settings>> {
        match self.link.receive() {
            Err(error) if error.is::<Missing>() => Ok(None),
            message => Settings::decode(&message?).map(Some),
        }
    }

    fn agree(&self, theirs: Option<Settings>) -> Result<Option<Settings>> {
        if let Some(theirs) = &theirs {
            self.settings().check_against(theirs)?;
        }
        Ok(theirs)
    }
}
