//! The C tools' handshake, and what follows it between two `verbs` processes.

use super::Options;
use super::end::End;
use super::options::{MAX_LANES, Transport};
use super::wire::{Address, DONE, MANAGED, Settings, check_equal};
use crate::link::{Link, Missing, Role};
use crate::manager::Manager;
use crate::output::say;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rdma_verbs::{Gid, GidEntry, LinkLayer};

const ONE_IS_IWARP: &str = "only one end's device is iWARP; choose two of the same kind with -d";
const SAME_TRANSPORT: &str = "do both ends have the same --transport?";

/// Connects `end`. It gives the peer's settings, or none if the peer is a C tool.
pub fn run(end: &mut End, link: &Link, options: &Options) -> Result<Option<Settings>> {
    let mut handshake = Handshake { end, link, options };
    let result = match (&handshake.end.manager, link.role) {
        (Some(manager), _) => handshake.through(manager).map(Some),
        (None, Role::Client) => handshake.as_client(),
        (None, Role::Server) => handshake.as_server(),
    };
    result.with_context(|| format!("the handshake with {} failed", link.peer))
}

struct Handshake<'a> {
    end: &'a mut End,
    link: &'a Link,
    options: &'a Options,
}

impl Handshake<'_> {
    fn as_client(&mut self) -> Result<Option<Settings>> {
        let entry = self.local_gid(None)?;
        self.link.send(&self.local_addresses(&entry)?)?;
        let remote = match self.receive_addresses() {
            // Without -g, a C server fails to connect its queue pair, and hangs up.
            Err(error) if error.downcast_ref() == Some(&Missing::Closed) && self.is_ethernet() => {
                let (twin, advice) = (self.options.transport.twin(), self.gid_advice(&entry));
                bail!("{error} without giving its address; if it is {twin}, {advice}")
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

    fn as_server(&mut self) -> Result<Option<Settings>> {
        let remote = self.receive_addresses()?;
        let entry = self.local_gid(Some(remote[0].gid).filter(|gid| !gid.is_zero()))?;
        let local = self.local_addresses(&entry)?;
        let connected = self.connect(&entry, &remote);
        // Also after a failure: with our address, a client that is out of reach can say why too.
        connected.and(self.link.send(&local))?;
        let word = self.link.receive()?;
        let shown = word.escape_ascii();
        ensure!(word == DONE, "expected \"done\", but got \"{shown}\"; {SAME_TRANSPORT}");
        // A C client reads no more and hangs up, so this write may fail, and does it no harm.
        if self.link.send(&self.settings().encode()).is_err() {
            return Ok(None);
        }
        self.agree(self.receive_settings()?)
    }

    /// The C tools cannot use such a device, so the peer is `verbs`.
    fn through(&self, manager: &Manager) -> Result<Settings> {
        self.link.send(&MANAGED)?;
        let greeting = self.link.receive()?;
        ensure!(Address::decode(&greeting).is_err(), ONE_IS_IWARP);
        let shown = greeting.escape_ascii();
        ensure!(
            greeting == MANAGED,
            "it is not `verbs pingpong` of this release: it sent \"{shown}\""
        );
        self.link.send(&self.settings().encode())?;
        let theirs = Settings::decode(&self.link.receive()?)?;
        self.settings().check_against(&theirs)?;

        let connections = manager.connect(self.link, &self.end.queues.handles)?;
        connections.iter().try_for_each(|each| say!("  local address:  {}", each.local_addr()))?;
        connections.iter().try_for_each(|each| say!("  remote address: {}", each.peer_addr()))?;
        Ok(theirs)
    }

    fn local_gid(&self, peer: Option<Gid>) -> Result<GidEntry> {
        let (context, port) = (self.end.context(), self.options.ib_port);
        Ok(match self.options.gid_index {
            Some(index) => context.query_gid(port, index)?,
            None => {
                // A loopback address says nothing about the network that the device is on.
                let route = Some(self.link.local).filter(|address| !address.is_loopback());
                context.select_gid(port, peer.or(route.map(Gid::from)))?
            }
        })
    }

    /// `ibv_srq_pingpong` sends the whole of its table, in which unused entries are zero.
    fn table_length(&self) -> usize {
        if self.options.transport == Transport::Srq { MAX_LANES as usize + 1 } else { 1 }
    }

    /// Prints them, and gives their message.
    fn local_addresses(&self, entry: &GidEntry) -> Result<Vec<u8>> {
        let mut table = self.end.queues.addresses(entry)?;
        table.iter().try_for_each(|address| say!("  local address:  {address}"))?;
        table.resize(self.table_length(), Address::default());
        Ok(table.iter().flat_map(Address::encode).collect())
    }

    /// Gives at least one.
    fn receive_addresses(&self) -> Result<Vec<Address>> {
        let first = self.link.receive()?;
        ensure!(first != MANAGED, ONE_IS_IWARP);
        let mut table = vec![Address::decode(&first)?];
        for count in 1..self.table_length() {
            let next = self.link.receive().and_then(|message| Address::decode(&message));
            let next =
                next.map_err(|error| anyhow!("{error:#} after address {count}; {SAME_TRANSPORT}"))?;
            table.extend(Some(next).filter(|address| *address != Address::default()));
        }
        Ok(table)
    }

    fn connect(&mut self, entry: &GidEntry, remote: &[Address]) -> Result<()> {
        remote.iter().try_for_each(|address| say!("  remote address: {address}"))?;
        check_equal("-q", self.end.queues.handles.len(), remote.len())?;
        if remote[0].gid.is_zero() && self.is_ethernet() {
            bail!("the peer sent no GID; {}", self.gid_advice(entry));
        }
        self.end.queues.connect(entry, remote)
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
        Settings::new(&self.end.plan, self.options.check)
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
