//! Device discovery over RDMA netlink.

pub(crate) mod abi;
mod wire;

use std::os::fd::OwnedFd;

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::Errno;
use abi::{attribute, command, flags};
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
        Ok(Self { fd, sequence: 0 })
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

        // The kernel makes no datagram of a dump larger than 32 KiB.
        let mut buffer = vec![0; 32 << 10];
        let mut items = Vec::new();
        loop {
            let (_, length) = rustix::net::recv(&self.fd, &mut buffer[..], RecvFlags::TRUNC)?;
            let datagram = buffer.get(..length).ok_or(Errno::MSGSIZE)?;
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
