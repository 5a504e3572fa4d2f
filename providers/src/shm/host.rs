//! What the objects of one open device share.

use super::address::{Address, BLOCK, BLOCKS};
use super::agent::{Agent, Watchee};
use super::arena::{self, Arena, Lineage};
use super::device::Identity;
use super::fences::Fences;
use super::layout::{DeviceBlock, Shared};
use super::link::Link;
use super::message::{self, DESCRIBE, Description, Request, VERSION};
use super::peer::Peer;
use super::qp::Qp;
use super::{lock, random};
use crate::contract::{AddressVector, Error, ErrorKind, Result};
use crate::soft::{KeyAllocator, Quota};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, RecvFlags, SocketFlags};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long a peer's agent has to describe a queue pair.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Host {
    pub(super) device: Shared<DeviceBlock>,
    pub(super) device_offset: u64,
    pub(super) arena: Arc<Arena>,
    pub(super) id: u64,
    pub(super) address: Address,
    pub(super) identity: Identity,
    pub(super) fences: Fences,
    pub(super) quota: Quota,
    pub(super) keys: Mutex<KeyAllocator>,
    /// Held by the agent while it touches memory for a peer.
    pub(super) serving: Mutex<()>,
    pub(super) agent: Arc<Agent>,
    qps: Mutex<QpTable>,
    links: Mutex<HashMap<u64, Weak<Link>>>,
    lineage: Lineage,
}

#[derive(Default)]
struct QpTable {
    live: HashMap<u32, Arc<Qp>>,
    /// Destroyed with their senders still at work, which deregistration must know of.
    stuck: Vec<Arc<Qp>>,
    /// Numbers to hand out, the longest unused first.
    free: VecDeque<u32>,
}

impl Host {
    pub(super) fn new(identity: Identity) -> io::Result<Self> {
        let part = arena::allocate(size_of::<DeviceBlock>())?;
        let id = random();
        Ok(Self {
            device: Shared::new(part.mapping).ok_or(io::ErrorKind::InvalidInput)?,
            device_offset: part.offset,
            arena: part.arena,
            id,
            address: identity.address(),
            fences: Fences::of_this_process(),
            quota: Quota::new(identity.limits.clone(), identity.faults()),
            identity,
            keys: Mutex::new(KeyAllocator::new(id as u32)),
            serving: Mutex::default(),
            agent: Arc::new(Agent::new()?),
            qps: Mutex::default(),
            links: Mutex::default(),
            lineage: Lineage::current(),
        })
    }

    pub(super) fn check_process(&self, verb: &'static str) -> Result<()> {
        if self.lineage.is_current() { Ok(()) } else { Err(Error::forked(verb)) }
    }

    /// Makes a queue pair with a number that no other process of this user has.
    pub(super) fn add_qp(
        &self,
        make: impl FnOnce(u32) -> io::Result<Arc<Qp>>,
    ) -> io::Result<Arc<Qp>> {
        let number = self.take_number()?;
        let made = make(number);
        let mut table = lock(&self.qps);
        match &made {
            Ok(qp) => drop(table.live.insert(number, qp.clone())),
            Err(_) => table.free.push_front(number),
        }
        self.agent.make_room(table.live.len());
        made
    }

    fn take_number(&self) -> io::Result<u32> {
        let mut table = lock(&self.qps);
        if let Some(number) = table.free.pop_front() {
            return Ok(number);
        }
        let listener = message::socket(SocketFlags::NONBLOCK)?;
        // Block 0 is left out, as numbers 0 and 1 are special.
        let start = random() as u32 % BLOCKS;
        for block in (start..BLOCKS).chain(0..start).filter(|block| *block != 0) {
            match net::bind(&listener, &self.address.socket(block)?) {
                Err(Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            net::listen(&listener, i32::MAX)?;
            let listener = Arc::new(listener);
            self.agent.watch(
                &listener,
                self.agent.new_token(),
                Watchee::Listener(listener.clone()),
            )?;
            table.free.extend(block * BLOCK + 1..(block + 1) * BLOCK);
            return Ok(block * BLOCK);
        }
        Err(io::Error::other("this user's processes have taken every queue pair number"))
    }

    pub(super) fn forget_qp(&self, qp: &Arc<Qp>, is_stuck: bool) {
        let mut table = lock(&self.qps);
        table.live.remove(&qp.number);
        table.free.push_back(qp.number);
        table.stuck.retain(|stuck| !stuck.await_sender(Instant::now()));
        table.stuck.extend(is_stuck.then(|| qp.clone()));
    }

    /// Breaks the cycle between this and its queue pairs.
    pub(super) fn forget_stuck(&self) {
        lock(&self.qps).stuck.clear();
    }

    pub(super) fn qp(&self, number: u32) -> Option<Arc<Qp>> {
        lock(&self.qps).live.get(&number).cloned()
    }

    /// Every queue pair that `wanted` picks, stuck ones included.
    pub(super) fn qps(&self, wanted: impl Fn(&Qp) -> bool) -> Vec<Arc<Qp>> {
        let table = lock(&self.qps);
        table.live.values().chain(&table.stuck).filter(|qp| wanted(qp)).cloned().collect()
    }

    /// Asks the owner of a queue pair number where that is. `None` means that there is none.
    pub(super) fn find_peer(&self, path: &AddressVector, number: u32) -> Result<Option<Peer>> {
        const VERB: &str = "modify_qp";
        let lid = self.address.lid();
        if path.route.is_none() && path.dest_lid != lid {
            let message = format_args!(
                "dest_lid is {:#x}, but shared memory reaches only this user's processes on this machine, whose LID is {lid:#x}",
                path.dest_lid
            );
            return Err(Error::new(ErrorKind::Unreachable, VERB, message));
        }
        let failed = |errno: Errno| match errno {
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => Ok(None),
            Errno::AGAIN => {
                let message = format_args!(
                    "the process that owns queue pair {number:#x} did not answer within {CONNECT_TIMEOUT:?}; it is stopped, or out of descriptors"
                );
                Err(Error::new(ErrorKind::TimedOut, VERB, message))
            }
            errno => Err(Error::os(VERB, errno)),
        };
        let address =
            self.address.socket(number / BLOCK).map_err(|cause| Error::os(VERB, cause))?;
        let (socket, owner) = match dial(&address) {
            Ok(connected) => connected,
            Err(errno) => return failed(errno),
        };
        // Anyone can bind an abstract name, so the name proves nothing.
        if owner.uid != self.address.user {
            return Err(self.address.other_user(VERB, owner.uid));
        }
        let answer = message::send(&socket, &Request::new(DESCRIBE, number), &[])
            .and_then(|()| message::receive::<Description>(&socket, RecvFlags::empty()));
        let (description, files) = match answer {
            Ok(answer) => answer,
            Err(errno) => return failed(errno),
        };
        if description.version != VERSION {
            let message = format_args!(
                "the peer speaks version {} of the shared memory protocol and this process version {VERSION}; run the same release at both ends",
                description.version
            );
            return Err(Error::new(ErrorKind::Unsupported, VERB, message));
        }
        let mut files = files.into_iter();
        let Some(arena) = files.next() else { return Ok(None) };
        let peer = self
            .link(socket, owner.pid, arena, &description)
            .and_then(|link| Peer::new(link, number, &description, files.next(), self.fences));
        let mut peer = peer
            .map_err(|cause| Error::os(VERB, cause).context("cannot map the peer's queue pair"))?;
        peer.faults = self.identity.faults_of(description.test_device);
        Ok(Some(peer))
    }

    /// The link to a described context: the one that there is, or else one on this socket.
    fn link(
        &self,
        socket: OwnedFd,
        pid: Option<rustix::process::Pid>,
        arena: OwnedFd,
        description: &Description,
    ) -> io::Result<Arc<Link>> {
        let mut links = lock(&self.links);
        if let Some(link) = links.get(&description.host).and_then(Weak::upgrade) {
            return Ok(link);
        }
        let link = Link::new(
            &self.agent,
            socket,
            pid,
            arena,
            description,
            description.process == self.arena.process,
        )?;
        if links.len() == links.capacity() {
            links.retain(|_, link| link.strong_count() > 0);
        }
        links.insert(description.host, Arc::downgrade(&link));
        self.agent.make_room(links.len());
        Ok(link)
    }
}

fn dial(address: &net::SocketAddrUnix) -> Result<(OwnedFd, message::Owner), Errno> {
    let socket = message::socket(SocketFlags::empty())?;
    for direction in [Timeout::Send, Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(CONNECT_TIMEOUT))?;
    }
    retry_on_intr(|| net::connect(&socket, address))?;
    let owner = message::owner(&socket)?;
    Ok((socket, owner))
}
