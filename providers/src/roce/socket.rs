//! A port's UDP socket, with batches and segmentation offload in both directions.
#![allow(unsafe_code)]

use super::protocol::wire::{MAX_PACKET, UDP_PORT};
use super::protocol::{Arrival, Burst, Envelope, Link, Route};
use crate::uninherited::Uninherited;
use libc::{c_int, cmsghdr, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use memmap2::MmapMut;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

/// What is asked for. The kernel grants twice that, or twice `net.core.rmem_max`.
const BUFFER_BYTES: usize = 4 << 20;
/// A send waits this long for a busy interface, and then its packets count as lost.
const SEND_TIMEOUT: Duration = Duration::from_millis(20);
/// One receive may bring a whole burst.
const SLOT_BYTES: usize = 1 << 16;
const SLOTS: usize = 16;
/// Large bursts are taken this many at a time, so that they stay in the cache and are acknowledged soon.
const BULK_SLOTS: usize = 3;
// From `linux/udp.h`.
const UDP_NO_CHECK6_RX: c_int = 102;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;

pub(super) struct Socket {
    fd: Uninherited,
    address: IpAddr,
    /// The interface of link-local addresses.
    scope: u32,
}

impl Socket {
    /// It stays unconnected, and never fragments, as only then does the kernel number IPv4 packets from 0.
    pub(super) fn bind(address: IpAddr, scope: u32) -> io::Result<Self> {
        let (family, local) = match address {
            IpAddr::V4(ip) => (AddressFamily::INET, SocketAddr::from((ip, UDP_PORT))),
            IpAddr::V6(ip) => {
                (AddressFamily::INET6, SocketAddrV6::new(ip, UDP_PORT, 0, scope).into())
            }
        };
        let open = || socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = Self { fd: Uninherited::open(open)?, address, scope };
        if address.is_ipv4() {
            sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
            sockopt::set_ip_ttl(&socket, Route::HOP_LIMIT.into())?;
        } else {
            sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?;
            sockopt::set_ipv6_unicast_hops(&socket, Some(Route::HOP_LIMIT))?;
            // Other implementations leave the UDP checksum out.
            socket.enable(libc::SOL_UDP, UDP_NO_CHECK6_RX)?;
        }
        socket.enable(libc::SOL_UDP, UDP_GRO)?;
        sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(SEND_TIMEOUT))?;
        bind(&socket, &local)?;
        Ok(socket)
    }

    pub(super) fn receive_buffer(&self) -> io::Result<usize> {
        Ok(sockopt::socket_recv_buffer_size(self)?)
    }

    /// From now on, arrivals tell their traffic class and their hop limit.
    pub(super) fn report_ip_fields(&self) -> io::Result<()> {
        let (level, options) = match self.address {
            IpAddr::V4(_) => (libc::SOL_IP, [libc::IP_RECVTOS, libc::IP_RECVTTL]),
            IpAddr::V6(_) => (libc::SOL_IPV6, [libc::IPV6_RECVTCLASS, libc::IPV6_RECVHOPLIMIT]),
        };
        options.into_iter().try_for_each(|option| self.enable(level, option))
    }

    fn enable(&self, level: c_int, option: c_int) -> io::Result<()> {
        let (on, size): (c_int, _) = (1, size_of::<c_int>() as _);
        // SAFETY: the value is readable, and has that size.
        let outcome =
            unsafe { libc::setsockopt(self.raw(), level, option, (&raw const on).cast(), size) };
        if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn raw(&self) -> c_int {
        self.as_fd().as_raw_fd()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[repr(C)]
union Name {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// A control message of up to four bytes. Its padding is what the kernel expects between two.
#[repr(C)]
struct Note {
    header: cmsghdr,
    value: [u8; 4],
}

/// What a message's header points to.
struct Parts {
    name: Name,
    data: iovec,
    notes: [Note; 3],
}

/// The arguments of one `sendmmsg` or `recvmmsg`.
struct Batch<const N: usize> {
    headers: [mmsghdr; N],
    parts: [Parts; N],
}

// SAFETY: its pointers lead into itself, and to memory that its owner holds during each call.
unsafe impl<const N: usize> Send for Batch<N> {}

impl<const N: usize> Batch<N> {
    fn new() -> Box<Self> {
        // SAFETY: zeros are valid for these C types.
        Box::new(unsafe { mem::zeroed() })
    }

    /// Points a header at its parts, of which so many notes count.
    #[inline]
    fn link(&mut self, index: usize, notes: usize) {
        let (header, parts) = (&mut self.headers[index].msg_hdr, &mut self.parts[index]);
        (header.msg_name, header.msg_namelen) =
            ((&raw mut parts.name).cast(), size_of::<Name>() as _);
        (header.msg_iov, header.msg_iovlen) = (&raw mut parts.data, 1);
        header.msg_control = (&raw mut parts.notes).cast();
        header.msg_controllen = (notes * size_of::<Note>()) as _;
    }
}

pub(super) struct Sender {
    socket: Arc<Socket>,
    batch: Box<Batch<{ Burst::AT_ONCE }>>,
}

impl Sender {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, batch: Batch::new() }
    }

    #[inline]
    fn prepare(&mut self, index: usize, route: &Route, bytes: &[u8], segment: usize) {
        let Parts { name, data, notes } = &mut self.batch.parts[index];
        *data = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let (level, class, hops) = match route.peer {
            IpAddr::V4(ip) => {
                name.v4 = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: UDP_PORT.to_be(),
                    sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) },
                    sin_zero: [0; 8],
                };
                (libc::SOL_IP, libc::IP_TOS, libc::IP_TTL)
            }
            IpAddr::V6(ip) => {
                name.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: UDP_PORT.to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr { s6_addr: ip.octets() },
                    sin6_scope_id: self.socket.scope,
                };
                (libc::SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
        };
        let mut count = 0;
        let mut note = |level, kind, value: &[u8]| {
            let Note { header, value: place } = &mut notes[count];
            (header.cmsg_level, header.cmsg_type) = (level, kind);
            header.cmsg_len = (size_of::<cmsghdr>() + value.len()) as _;
            place[..value.len()].copy_from_slice(value);
            count += 1;
        };
        if bytes.len() > segment {
            note(libc::SOL_UDP, UDP_SEGMENT, &(segment as u16).to_ne_bytes());
        }
        if route.traffic_class != 0 {
            note(level, class, &c_int::from(route.traffic_class).to_ne_bytes());
        }
        if route.hop_limit != Route::HOP_LIMIT {
            note(level, hops, &c_int::from(route.hop_limit.max(1)).to_ne_bytes());
        }
        self.batch.link(index, count);
    }

    /// Sends prepared messages, and gives how many went.
    #[inline]
    fn call(&mut self, first: usize, count: usize) -> Result<usize, Errno> {
        let headers = self.batch.headers[first..first + count].as_mut_ptr();
        // The C library's wrapper would let a thread be cancelled here, under the port's lock.
        // SAFETY: the callers have just prepared these headers, and still hold their bytes.
        let call = || unsafe {
            libc::syscall(libc::SYS_sendmmsg, self.socket.raw(), headers, count, 0usize)
        };
        let failure = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        rustix::io::retry_on_intr(|| usize::try_from(call()).map_err(failure))
    }

    /// For a route that refuses segmentation. Each packet then has the id 0.
    #[cold]
    fn send_singly(&mut self, index: usize, burst: &Burst, bytes: &[u8]) {
        let (source, destination) = (self.socket.address, burst.route.peer);
        let mut copy = [0; MAX_PACKET];
        for packet in bytes[burst.range.clone()].chunks(burst.segment) {
            let copy = &mut copy[..packet.len()];
            copy.copy_from_slice(packet);
            Envelope { source, source_port: UDP_PORT, destination }.seal(copy, 0);
            self.prepare(index, &burst.route, copy, copy.len());
            let _ = self.call(index, 1);
        }
    }
}

impl Link for Sender {
    fn send(&mut self, bursts: &[Burst], bytes: &[u8]) {
        for (index, burst) in bursts.iter().enumerate() {
            self.prepare(index, &burst.route, &bytes[burst.range.clone()], burst.segment);
        }
        let mut done = 0;
        while done < bursts.len() {
            let outcome = self.call(done, bursts.len() - done);
            match outcome {
                // Before Linux 6.11, an interface that computes no checksums.
                Err(Errno::IO) => self.send_singly(done, &bursts[done], bytes),
                Err(Errno::AGAIN) => return,
                // Any other failure is a loss, which the transport mends or reports.
                _ => {}
            }
            done += outcome.unwrap_or(1);
        }
    }
}

pub(super) struct Receiver {
    batch: Box<Batch<SLOTS>>,
    slots: MmapMut,
    wanted: usize,
}

impl Receiver {
    pub(super) fn new() -> io::Result<Self> {
        let (mut batch, mut slots) = (Batch::new(), MmapMut::map_anon(SLOTS * SLOT_BYTES)?);
        for (index, slot) in slots.chunks_mut(SLOT_BYTES).enumerate() {
            batch.parts[index].data =
                iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            batch.link(index, 3);
        }
        Ok(Self { batch, slots, wanted: SLOTS })
    }

    /// Takes one batch without waiting, and gives the number of its bursts.
    #[inline]
    pub(super) fn fetch(&mut self, socket: &Socket) -> usize {
        let (headers, count) = (self.batch.headers.as_mut_ptr(), self.wanted);
        let (flags, no_timeout) = (libc::MSG_DONTWAIT, ptr::null_mut::<libc::timespec>());
        // SAFETY: every header leads to its own parts and its own slot.
        let outcome = unsafe {
            libc::syscall(libc::SYS_recvmmsg, socket.raw(), headers, count, flags, no_timeout)
        };
        if outcome <= 0 {
            // The next packet is likely to come alone, and looking for a second would delay it.
            self.wanted = 1;
        }
        outcome.try_into().unwrap_or(0)
    }

    /// Hands over each packet of the bursts just fetched, with its place in its burst.
    #[inline]
    pub(super) fn deliver(&mut self, bursts: usize, mut take: impl FnMut(&Arrival, &[u8], u16)) {
        for index in 0..bursts {
            let (header, parts) = (&self.batch.headers[index], &self.batch.parts[index]);
            let bytes = &self.slots[index * SLOT_BYTES..][..header.msg_len as usize];
            // SAFETY: all bytes of the union are set, and both forms begin with the family and the port.
            let (v4, v6) = unsafe { (parts.name.v4, parts.name.v6) };
            let ip = match c_int::from(v4.sin_family) {
                libc::AF_INET => IpAddr::from(v4.sin_addr.s_addr.to_ne_bytes()),
                _ => IpAddr::from(v6.sin6_addr.s6_addr),
            };
            let source = SocketAddr::new(ip, u16::from_be(v4.sin_port));
            let mut arrival = Arrival { source, traffic_class: 0, hop_limit: 0 };
            let mut segment = bytes.len();
            let filled: usize = header.msg_hdr.msg_controllen as _;
            let notes = filled.div_ceil(size_of::<Note>());
            for Note { header, value } in parts.notes.iter().take(notes) {
                let number = c_int::from_ne_bytes(*value);
                match (header.cmsg_level, header.cmsg_type) {
                    (libc::SOL_UDP, UDP_GRO) => segment = number as usize,
                    (libc::SOL_IP, libc::IP_TOS) => arrival.traffic_class = value[0],
                    (libc::SOL_IPV6, libc::IPV6_TCLASS) => arrival.traffic_class = number as u8,
                    (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                        arrival.hop_limit = number as u8;
                    }
                    _ => {}
                }
            }
            for (place, packet) in bytes.chunks(segment.max(1)).enumerate() {
                take(&arrival, packet, place as u16);
            }
            self.wanted = if bytes.len() > SLOT_BYTES / 2 { BULK_SLOTS } else { SLOTS };
            self.batch.link(index, 3);
        }
    }
}
