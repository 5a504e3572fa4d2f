//! Finding, making and deleting devices over RDMA netlink.

pub(crate) mod abi;
mod wire;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::Errno;
use abi::{attribute, command, flags, setting};
use wire::{Attributes, Progress};

pub use abi::node_type;

/// An RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The kernel's index for it, which survives a rename.
    pub index: u32,
    /// Its name, such as `rxe0`.
    pub name: String,
    /// Its node GUID, in host order.
    pub node_guid: u64,
    /// One of [`node_type`].
    pub node_type: u8,
}

impl Device {
    fn parse(attributes: Attributes<'_>) -> Result<Self, Errno> {
        Ok(Self {
            index: attributes.number(attribute::DEV_INDEX)?,
            name: attributes.text(attribute::DEV_NAME)?,
            node_guid: attributes.number(attribute::NODE_GUID)?,
            node_type: attributes.number(attribute::DEV_NODE_TYPE)?,
        })
    }
}

/// The character device that takes a device's uverbs commands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CharDevice {
    /// The name of its node, such as `uverbs0`.
    pub name: String,
    /// Its major number.
    pub major: u32,
    /// Its minor number.
    pub minor: u32,
    /// The version of the driver's ABI.
    pub abi_version: u64,
    /// The driver, unless it has no id.
    pub driver_id: Option<u32>,
}

impl CharDevice {
    fn parse(attributes: Attributes<'_>) -> Result<Self, Errno> {
        // The kernel's `huge_encode_dev` puts the major number between the minor's two parts.
        let number = attributes.number::<u64>(attribute::CHARDEV)? as u32;
        Ok(Self {
            name: attributes.text(attribute::CHARDEV_NAME)?,
            major: (number >> 8) & 0xfff,
            minor: (number & 0xff) | ((number >> 20) << 8),
            abi_version: attributes.number(attribute::CHARDEV_ABI)?,
            driver_id: attributes.number(attribute::UVERBS_DRIVER_ID).ok(),
        })
    }
}

/// A connection to the kernel's nldev. A reply that makes no sense gives `EBADMSG`.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    sequence: u32,
}

impl From<OwnedFd> for Socket {
    /// Takes a connected socket that does not block.
    fn from(fd: OwnedFd) -> Self {
        Self { fd, sequence: 0 }
    }
}

impl Socket {
    /// Connects. A kernel without RDMA gives `EPROTONOSUPPORT`.
    pub fn open() -> Result<Self, Errno> {
        // The kernel queues each reply during the send or receive before it, so a receive that
        // would block has nothing to wait for.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let family = AddressFamily::NETLINK;
        let fd = rustix::net::socket_with(family, SocketType::RAW, flags, Some(netlink::RDMA))?;
        // Once connected, the socket takes messages from the kernel alone.
        rustix::net::connect(&fd, &SocketAddrNetlink::new(0, 0))?;
        Ok(fd.into())
    }

    /// Lists the devices of this network namespace.
    pub fn devices(&mut self) -> Result<Vec<Device>, Errno> {
        self.exchange(command::GET, flags::DUMP, &[], Device::parse)
    }

    /// Finds the uverbs node of the device with this index.
    pub fn uverbs_node(&mut self, index: u32) -> Result<CharDevice, Errno> {
        let attributes: [(u16, &[u8]); 2] =
            [(attribute::DEV_INDEX, &index.to_ne_bytes()), (attribute::CHARDEV_TYPE, b"uverbs\0")];
        let mut nodes = self.exchange(command::GET_CHARDEV, 0, &attributes, CharDevice::parse)?;
        nodes.pop().ok_or(Errno::BADMSG)
    }

    /// The name of a port's network interface, if it has one in this network namespace.
    pub fn interface(&mut self, index: u32, port: u32) -> Result<Option<String>, Errno> {
        let attributes: [(u16, &[u8]); 2] = [
            (attribute::DEV_INDEX, &index.to_ne_bytes()),
            (attribute::PORT_INDEX, &port.to_ne_bytes()),
        ];
        let parse = |reply: Attributes<'_>| Ok(reply.text(attribute::NDEV_NAME).ok());
        self.exchange(command::PORT_GET, 0, &attributes, parse)?.pop().ok_or(Errno::BADMSG)
    }

    /// Whether every network namespace sees every device.
    pub fn devices_are_shared(&mut self) -> Result<bool, Errno> {
        let parse = |reply: Attributes<'_>| Ok(reply.number::<u8>(setting::NETNS_MODE)? != 0);
        self.exchange(command::SYS_GET, 0, &[], parse)?.pop().ok_or(Errno::BADMSG)
    }

    /// For each context of a device, the thread that opened it, if this PID namespace has it.
    pub fn context_owners(&mut self, index: u32) -> Result<Vec<Option<u32>>, Errno> {
        let attributes: [(u16, &[u8]); 1] = [(attribute::DEV_INDEX, &index.to_ne_bytes())];
        let parse = |reply: Attributes<'_>| -> Result<Vec<_>, Errno> {
            let contexts = reply.nested(attribute::RES_CTX)?.entries(attribute::RES_CTX_ENTRY)?;
            Ok(contexts.iter().map(|context| context.number(attribute::RES_PID).ok()).collect())
        };
        Ok(self.exchange(command::RES_CTX_GET, flags::DUMP, &attributes, parse)?.concat())
    }

    /// Makes a software device on a network interface. The kernel cuts long names short.
    pub fn add_link(&mut self, name: &CStr, driver: &CStr, interface: &CStr) -> Result<(), Errno> {
        let attributes = [
            (attribute::DEV_NAME, name.to_bytes_with_nul()),
            (attribute::LINK_TYPE, driver.to_bytes_with_nul()),
            (attribute::NDEV_NAME, interface.to_bytes_with_nul()),
        ];
        self.exchange(command::NEWLINK, flags::ACK, &attributes, |_| Ok(())).map(drop)
    }

    /// Deletes a software device. This blocks while the device is open, and no signal ends that.
    pub fn delete_link(&mut self, index: u32) -> Result<(), Errno> {
        let attributes: [(u16, &[u8]); 1] = [(attribute::DEV_INDEX, &index.to_ne_bytes())];
        self.exchange(command::DELLINK, flags::ACK, &attributes, |_| Ok(())).map(drop)
    }

    fn exchange<T>(
        &mut self,
        command: u16,
        flags: u16,
        attributes: &[(u16, &[u8])],
        parse: fn(Attributes<'_>) -> Result<T, Errno>,
    ) -> Result<Vec<T>, Errno> {
        self.sequence = self.sequence.wrapping_add(1);
        let request = wire::request(command, flags, self.sequence, attributes);
        rustix::net::send(&self.fd, &request, SendFlags::empty())?;

        // The kernel makes no datagram larger than 8 KiB, unless it has been offered more room.
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let mut items = Vec::new();
        loop {
            let ((received, _), length) =
                rustix::net::recv(&self.fd, &mut buffer[..], RecvFlags::TRUNC)?;
            let datagram = received.get(..length).ok_or(Errno::MSGSIZE)?;
            let progress = wire::read_replies(datagram, self.sequence, |attributes| {
                items.push(parse(attributes)?);
                Ok(())
            })?;
            // Only a dump has an end marker; any other request has one reply.
            let answered = flags & flags::DUMP == 0 && !items.is_empty();
            if progress == Progress::Done || answered {
                return Ok(items);
            }
        }
    }
}

#[cfg(test)]
mod tests;
