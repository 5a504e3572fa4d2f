//! Netlink messages to and from bytes. Nothing here trusts a length.

use zerocopy::{FromBytes, IntoBytes};

use super::abi::{AttributeHeader, MessageHeader, client, flags, message};
use crate::Errno;

const ALIGNMENT: usize = message::ALIGNTO as usize;

/// Encodes an nldev request with these `(type, value)` attributes.
pub(super) fn request(
    command: u16,
    extra_flags: u16,
    sequence: u32,
    attributes: &[(u16, &[u8])],
) -> Vec<u8> {
    let mut body = Vec::new();
    for &(nla_type, value) in attributes {
        let nla_len = (size_of::<AttributeHeader>() + value.len()) as u16;
        body.extend(AttributeHeader { nla_len, nla_type }.as_bytes());
        body.extend(value);
        body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
    }
    let header = MessageHeader {
        nlmsg_len: (size_of::<MessageHeader>() + body.len()) as u32,
        nlmsg_type: (client::NLDEV << 10) + command,
        nlmsg_flags: flags::REQUEST | extra_flags,
        nlmsg_seq: sequence,
        nlmsg_pid: 0,
    };
    [header.as_bytes(), &body].concat()
}

/// Whether the kernel has marked the end of its answer.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Open,
    Done,
}

/// Passes on each reply to the request `sequence` that is in `datagram`.
pub(super) fn read_replies(
    mut datagram: &[u8],
    sequence: u32,
    mut each: impl FnMut(Attributes<'_>) -> Result<(), Errno>,
) -> Result<Progress, Errno> {
    while !datagram.is_empty() {
        let (header, body) = take_record(&mut datagram, |h: &MessageHeader| h.nlmsg_len as usize)?;
        match header.nlmsg_type {
            // Left over from a request that failed half-way.
            _ if header.nlmsg_seq != sequence => {}
            message::DONE | message::ERROR => {
                return match i32::read_from_prefix(body) {
                    Ok((0.., _)) => Ok(Progress::Done),
                    Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                    _ => Err(Errno::BADMSG),
                };
            }
            _ => each(Attributes(body))?,
        }
    }
    Ok(Progress::Open)
}

/// The attributes of one reply.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub(super) fn number<T: FromBytes>(self, wanted: u16) -> Result<T, Errno> {
        T::read_from_bytes(self.find(wanted)?).map_err(|_| Errno::BADMSG)
    }

    pub(super) fn text(self, wanted: u16) -> Result<String, Errno> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.find(wanted)?);
        Ok(text.map_err(|_| Errno::BADMSG)?.to_string_lossy().into_owned())
    }

    /// The attributes inside one.
    pub(super) fn nested(self, wanted: u16) -> Result<Self, Errno> {
        self.find(wanted).map(Self)
    }

    /// The attributes inside each one of this type.
    pub(super) fn entries(mut self, wanted: u16) -> Result<Vec<Self>, Errno> {
        let mut entries = Vec::new();
        while !self.0.is_empty() {
            let (header, value) = take_record(&mut self.0, |h: &AttributeHeader| h.nla_len.into())?;
            if header.nla_type == wanted {
                entries.push(Self(value));
            }
        }
        Ok(entries)
    }

    fn find(mut self, wanted: u16) -> Result<&'a [u8], Errno> {
        loop {
            let (header, value) = take_record(&mut self.0, |h: &AttributeHeader| h.nla_len.into())?;
            if header.nla_type == wanted {
                return Ok(value);
            }
        }
    }
}

/// Takes a header and its body off `bytes`. The header's length covers both, but not the padding.
fn take_record<'a, H: FromBytes>(
    bytes: &mut &'a [u8],
    length: fn(&H) -> usize,
) -> Result<(H, &'a [u8]), Errno> {
    let (header, _) = H::read_from_prefix(bytes).map_err(|_| Errno::BADMSG)?;
    let length = length(&header);
    let body = bytes.get(size_of::<H>()..length).ok_or(Errno::BADMSG)?;
    *bytes = bytes.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    Ok((header, body))
}
