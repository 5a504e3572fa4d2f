//! Socket addresses, and `rdma_getaddrinfo`.

use crate::abi::{self, AddrInfo};
use crate::boundary::{failure, guard, set_errno};
use libc::{sockaddr, sockaddr_storage};
use nix::errno::Errno;
use rdma_verbs::{QpType, Result};
use socket2::{SockAddr, SockAddrStorage};
use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::{mem, ptr};

/// `None` for null and for `AF_UNSPEC`.
///
/// # Safety
///
/// `address` is null, or is as long as its family needs.
pub unsafe fn decode(verb: &'static str, address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: every address starts with its family.
    let length = match unsafe { (*address).sa_family }.into() {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        family => {
            let explanation = format_args!("the address is of family {family}, and not IP");
            return Err(failure(verb, Errno::EAFNOSUPPORT, explanation));
        }
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: both are that long, and it is the family's length.
    unsafe {
        let to = ptr::from_mut(storage.view_as::<sockaddr_storage>());
        to.cast::<u8>().copy_from_nonoverlapping(address.cast(), length);
        Ok(SockAddr::new(storage, length as _).as_socket())
    }
}

pub fn encode(address: Option<SocketAddr>) -> sockaddr_storage {
    let storage = address.map(|address| SockAddr::from(address).as_storage());
    // SAFETY: that is the type inside.
    unsafe { *storage.unwrap_or_else(SockAddrStorage::zeroed).view_as() }
}

/// One block holds an answer and its addresses.
#[repr(C)]
struct Answer {
    info: AddrInfo,
    source: sockaddr_storage,
    destination: sockaddr_storage,
}

/// The first address of a name, or the code of `getaddrinfo`.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &AddrInfo,
) -> Result<Option<SocketAddr>, c_int> {
    let flag = |ours, theirs| if hints.ai_flags & ours != 0 { theirs } else { 0 };
    // SAFETY: all zeros is no hints, the names are the caller's strings, and the list is freed once.
    unsafe {
        let wishes = libc::addrinfo {
            ai_flags: flag(abi::RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(abi::RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: libc::SOCK_STREAM,
            ..mem::zeroed()
        };
        let mut found = ptr::null_mut();
        let outcome = guard(|| match libc::getaddrinfo(node, service, &wishes, &mut found) {
            0 => decode("getaddrinfo", (*found).ai_addr).map(Ok),
            code => Ok(Err(code)),
        });
        if !found.is_null() {
            libc::freeaddrinfo(found);
        }
        outcome.unwrap_or(Err(-1))
    }
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_getaddrinfo")]
unsafe extern "C" fn getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&AddrInfo>,
    result: *mut *mut AddrInfo,
) -> c_int {
    let has_name = !node.is_null() || !service.is_null();
    if !has_name && hints.is_none() {
        set_errno(libc::EINVAL);
        return -1;
    }
    let hints = hints.copied().unwrap_or_default();
    // SAFETY: the caller's addresses are whole where they have a length.
    let given = |address, length| unsafe {
        if length == 0 { Ok(None) } else { decode("getaddrinfo", address) }
    };
    let Ok((mut source, mut destination)) = guard(|| {
        let source = given(hints.ai_src_addr, hints.ai_src_len)?;
        Ok((source, given(hints.ai_dst_addr, hints.ai_dst_len)?))
    }) else {
        return -1;
    };
    if has_name {
        let named =
            if hints.ai_flags & abi::RAI_PASSIVE != 0 { &mut source } else { &mut destination };
        // SAFETY: the names are the caller's strings.
        match unsafe { look_up(node, service, &hints) } {
            Ok(address) => *named = address,
            Err(code) => return code,
        }
    }
    // SAFETY: the caller gave it for this.
    unsafe { result.write(answer(&hints, source, destination)) };
    0
}

fn answer(
    hints: &AddrInfo,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
) -> *mut AddrInfo {
    let is_datagram =
        hints.ai_qp_type == QpType::UD.0.into() || hints.ai_port_space == abi::RDMA_PS_UDP;
    let (qp_type, port_space) =
        if is_datagram { (QpType::UD, abi::RDMA_PS_UDP) } else { (QpType::RC, abi::RDMA_PS_TCP) };
    let or = |given, default| if given == 0 { default } else { given };
    let length = |address: Option<SocketAddr>| address.map_or(0, |at| SockAddr::from(at).len());
    let family = destination.or(source).map(|at| SockAddr::from(at).family().into());
    let info = AddrInfo {
        ai_flags: hints.ai_flags,
        ai_family: family.unwrap_or(hints.ai_family),
        ai_qp_type: or(hints.ai_qp_type, qp_type.0.into()),
        ai_port_space: or(hints.ai_port_space, port_space),
        ai_src_len: length(source),
        ai_dst_len: length(destination),
        ..Default::default()
    };
    let answer = Answer { info, source: encode(source), destination: encode(destination) };
    let answer = Box::into_raw(Box::new(answer));
    // SAFETY: it was just made.
    unsafe {
        if source.is_some() {
            (*answer).info.ai_src_addr = (&raw mut (*answer).source).cast();
        }
        if destination.is_some() {
            (*answer).info.ai_dst_addr = (&raw mut (*answer).destination).cast();
        }
    }
    answer.cast()
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_freeaddrinfo")]
unsafe extern "C" fn freeaddrinfo(mut list: *mut AddrInfo) {
    while !list.is_null() {
        // SAFETY: each came from `answer`.
        list = unsafe { Box::from_raw(list.cast::<Answer>()) }.info.ai_next;
    }
}
