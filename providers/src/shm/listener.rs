//! An abstract socket name that this context holds, and its agent answers at.

use super::agent::{Agent, Watchee};
use super::message;
use crate::process::Process;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketAddrUnix, SocketFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// What a call to a listener means.
#[derive(Clone)]
pub(super) enum Role {
    /// It asks for a queue pair by its number.
    Numbers,
    /// It asks for this queue pair, as a member of a multicast group.
    Member(u32),
    /// The members of a group have changed, so this flag is to be set.
    Sender(Arc<AtomicBool>),
}

pub(super) struct Listener {
    socket: Arc<OwnedFd>,
    agent: Arc<Agent>,
    token: u64,
    owner: Process,
}

impl Listener {
    /// Takes the first of the names that is free, and says which that was.
    pub(super) fn bind_any(
        agent: &Arc<Agent>,
        role: Role,
        choices: impl Iterator<Item = u32>,
        name: impl Fn(u32) -> io::Result<SocketAddrUnix>,
    ) -> io::Result<Option<(Self, u32)>> {
        let socket = Arc::new(message::socket(SocketFlags::NONBLOCK)?);
        for choice in choices {
            match net::bind(&socket, &name(choice)?) {
                Err(Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            net::listen(&socket, i32::MAX)?;
            let token = agent.new_token();
            agent.watch(&socket, token, Watchee::Listener(socket.clone(), role))?;
            let listener = Self { socket, agent: agent.clone(), token, owner: Process::current() };
            return Ok(Some((listener, choice)));
        }
        Ok(None)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.agent.unwatch([&self.socket], self.token);
            // A forked child's copy would keep it open.
            let _ = net::shutdown(&self.socket, Shutdown::Both);
        }
    }
}
