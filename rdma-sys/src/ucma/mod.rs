//! The commands of `/dev/infiniband/rdma_cm`, the kernel's connection manager.
#![allow(unsafe_code)]

pub(crate) mod abi;

pub use abi::*;

use crate::{Errno, last_errno};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

mod sealed {
    pub trait Sealed {
        /// Tells the kernel where to put the reply, if there is one.
        fn reply_to(&mut self, _address: u64) {}
    }
}

/// A request, tied to its number and its reply.
pub trait Command: IntoBytes + Immutable + Sized + sealed::Sealed {
    /// The command number.
    const NUMBER: u32;
    /// What the kernel answers; `()` if nothing.
    type Reply: FromBytes + IntoBytes;

    /// Runs the command.
    fn call(mut self, file: BorrowedFd<'_>) -> Result<Self::Reply, Errno> {
        let mut reply = Self::Reply::new_zeroed();
        self.reply_to((&raw mut reply).expose_provenance() as u64);
        send(file, Self::NUMBER, self.as_bytes(), size_of::<Self::Reply>())?;
        Ok(reply)
    }
}

macro_rules! commands {
    ($($request:ident $(=> $reply:ty)? = $number:ident;)*) => {$(
        impl sealed::Sealed for $request {
            $(fn reply_to(&mut self, address: u64) {
                const { assert!(size_of::<$reply>() > 0) };
                self.response = address;
            })?
        }

        impl Command for $request {
            const NUMBER: u32 = number::$number;
            #[allow(unused_parens)]
            type Reply = ($($reply)?);
        }
    )*};
}

commands! {
    CreateId => u32 = CREATE_ID;
    DestroyId => u32 = DESTROY_ID;
    BindIp = BIND_IP;
    ResolveIp = RESOLVE_IP;
    ResolveRoute = RESOLVE_ROUTE;
    QueryRoute => QueryRouteResp = QUERY_ROUTE;
    Connect = CONNECT;
    Listen = LISTEN;
    Accept = ACCEPT;
    Reject = REJECT;
    Disconnect = DISCONNECT;
    InitQpAttr => QpAttr = INIT_QP_ATTR;
    GetEvent => EventResp = GET_EVENT;
    MigrateId => u32 = MIGRATE_ID;
}

/// Sets the option `name` of an id.
pub fn set_option(file: BorrowedFd<'_>, id: u32, name: u32, value: &[u8]) -> Result<(), Errno> {
    let optval = value.as_ptr().expose_provenance() as u64;
    let request =
        SetOption { optval, id, level: option::ID, optname: name, optlen: value.len() as u32 };
    send(file, number::SET_OPTION, request.as_bytes(), 0)
}

/// A command starts with its number and two sizes in bytes. It is not repeated after a signal, as
/// an interrupted connect has spent its id.
fn send(file: BorrowedFd<'_>, number: u32, request: &[u8], reply_size: usize) -> Result<(), Errno> {
    let sizes = [request.len() as u16, reply_size as u16];
    let message = [number.as_bytes(), sizes.as_bytes(), request].concat();
    // Not rustix's `write`: it tells the compiler that no memory changes, and the reply does.
    // SAFETY: `message` is readable, and a reply is as large as the header says.
    if unsafe { libc::write(file.as_raw_fd(), message.as_ptr().cast(), message.len()) } < 0 {
        return Err(last_errno());
    }
    Ok(())
}

impl EventResp {
    /// The parameters of an event in the TCP port space.
    pub fn conn(&self) -> ConnParam {
        ConnParam::read_from_prefix(self.param.as_bytes()).expect("the union holds its member").0
    }
}

impl From<SocketAddr> for SockAddr {
    fn from(address: SocketAddr) -> Self {
        let port = Self { sin6_port: address.port().to_be_bytes(), ..Self::default() };
        match address {
            SocketAddr::V4(v4) => {
                Self { sin6_family: libc::AF_INET as u16, sin6_flowinfo: v4.ip().octets(), ..port }
            }
            SocketAddr::V6(v6) => Self {
                sin6_family: libc::AF_INET6 as u16,
                sin6_addr: v6.ip().octets(),
                sin6_scope_id: v6.scope_id(),
                ..port
            },
        }
    }
}

impl SockAddr {
    /// The address, if it is one of IP's.
    pub fn to_ip(self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.sin6_port);
        match i32::from(self.sin6_family) {
            libc::AF_INET => Some((self.sin6_flowinfo, port).into()),
            libc::AF_INET6 => {
                Some(SocketAddrV6::new(self.sin6_addr.into(), port, 0, self.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}
