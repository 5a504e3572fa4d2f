//! One socket between a client's channel and a listener, which all their connections share.

use super::message::{Message, VERSION};
use crate::cm::Key;
use crate::cm::inbox::Inbox;
use crate::shm::{Address, message};
use crate::uninherited::Uninherited;
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketFlags};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use zerocopy::{FromZeros, IntoBytes};

/// A peer that leaves this many messages unread has stopped for good.
const MAX_UNSENT: usize = 1 << 16;

/// Where a trunk leads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// To the listener on this port.
    Client(Address, u16),
    /// From a client of this listener.
    Server(Key),
    /// Its listener has gone, so it takes no more requests.
    Retired,
}

pub(super) struct Trunk {
    pub(super) key: Key,
    pub(super) role: Role,
    /// The local id of each connection.
    pub(super) ids: HashMap<u64, Key>,
    socket: Uninherited,
    /// What the socket had no room for.
    unsent: VecDeque<Message>,
    /// Every channel that has had one of its ids. Any of them may read it.
    readers: Vec<Weak<Inbox>>,
}

impl Trunk {
    pub(super) fn dial(place: Address, port: u16, reader: &Arc<Inbox>) -> Result<Self, Errno> {
        let socket = Uninherited::open(|| message::socket(SocketFlags::NONBLOCK))?;
        net::connect(&socket, &place.port_socket(port)?)?;
        let mut trunk = Self::new(socket, place, Role::Client(place, port))?;
        trunk.add_reader(reader).map(|()| trunk)
    }

    /// Anyone can take an abstract name or call one, so the peer's user is checked.
    pub(super) fn new(socket: Uninherited, place: Address, role: Role) -> Result<Self, Errno> {
        if message::owner(&socket)?.uid != place.user {
            return Err(Errno::ACCESS);
        }
        let (ids, unsent, readers) = Default::default();
        Ok(Self { key: Key::unused(), role, ids, socket, unsent, readers })
    }

    /// Whether the other end is still there, whatever waits to be read.
    pub(super) fn is_open(&self) -> bool {
        let hang_up = &mut [PollFd::new(&self.socket, PollFlags::empty())];
        poll(hang_up, Some(&Timespec::default())) == Ok(0)
    }

    pub(super) fn is_read_by(&self, inbox: &Arc<Inbox>) -> bool {
        self.readers.iter().any(|reader| reader.as_ptr() == Arc::as_ptr(inbox))
    }

    pub(super) fn add_reader(&mut self, inbox: &Arc<Inbox>) -> Result<(), Errno> {
        if !self.is_read_by(inbox) {
            inbox.watch(&self.socket, self.key, self.interest())?;
            self.readers.retain(|reader| reader.strong_count() > 0);
            self.readers.push(Arc::downgrade(inbox));
        }
        Ok(())
    }

    fn interest(&self) -> EventFlags {
        if self.unsent.is_empty() { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT }
    }

    /// It never blocks. A peer that has gone shows in [`receive`](Self::receive).
    pub(super) fn send(&mut self, message: Message) {
        let interest = self.interest();
        if self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(message);
        } else {
            let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        }
        self.flush_from(interest);
    }

    pub(super) fn flush(&mut self) {
        self.flush_from(self.interest());
    }

    fn flush_from(&mut self, interest: EventFlags) {
        while let Some(next) = self.unsent.front() {
            match message::send(&self.socket, next, &[]) {
                Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => break,
                _ => self.unsent.pop_front(),
            };
        }
        if interest != self.interest() {
            for reader in self.readers.iter().filter_map(Weak::upgrade) {
                // Changing a watch allocates nothing, so it cannot fail.
                let _ = reader.watch(&self.socket, self.key, self.interest());
            }
        }
    }

    /// The next message, if one waits. After an error no more will come.
    pub(super) fn receive(&self) -> Result<Option<Message>, Errno> {
        let mut message = Message::new_zeroed();
        match net::recv(&self.socket, message.as_mut_bytes(), RecvFlags::TRUNC) {
            // A reset is reported once, ahead of what the peer sent before it closed.
            Err(Errno::AGAIN | Errno::CONNRESET) => Ok(None),
            Err(errno) => Err(errno),
            Ok((_, 0)) => Err(Errno::CONNRESET),
            Ok((_, length)) if length == size_of::<Message>() && message.version == VERSION => {
                Ok(Some(message))
            }
            Ok(_) => Err(Errno::PROTO),
        }
    }
}

impl Drop for Trunk {
    /// Closing is not enough while a child that is about to `exec` has a copy.
    fn drop(&mut self) {
        for reader in self.readers.iter().filter_map(Weak::upgrade) {
            reader.unwatch(&self.socket);
        }
    }
}
