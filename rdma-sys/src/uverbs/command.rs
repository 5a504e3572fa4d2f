//! Write commands, and their two encodings.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::ioctl::{Method, attribute, method};
use crate::Errno;
use crate::declare::abi;
use crate::last_errno;

abi! {
    /// Starts every command that is sent by `write()`.
    struct CmdHdr = "struct ib_uverbs_cmd_hdr" {
        command: u32,
        in_words: u16,
        out_words: u16,
    }

    /// Follows [`CmdHdr`] in an extended command.
    struct ExCmdHdr = "struct ib_uverbs_ex_cmd_hdr" {
        response: u64,
        provider_in_words: u16,
        provider_out_words: u16,
        cmd_hdr_reserved: u32,
    }

    /// Command numbers.
    constants number: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0,
        QUERY_DEVICE = 1,
        QUERY_PORT = 2,
        ALLOC_PD = 3,
        DEALLOC_PD = 4,
        CREATE_AH = 5,
        DESTROY_AH = 8,
        REG_MR = 9,
        REREG_MR = 11,
        DEREG_MR = 13,
        ALLOC_MW = 14,
        DEALLOC_MW = 16,
        CREATE_COMP_CHANNEL = 17,
        CREATE_CQ = 18,
        RESIZE_CQ = 19,
        DESTROY_CQ = 20,
        REQ_NOTIFY_CQ = 23,
        CREATE_QP = 24,
        QUERY_QP = 25,
        MODIFY_QP = 26,
        DESTROY_QP = 27,
        POST_SEND = 28,
        ATTACH_MCAST = 30,
        DETACH_MCAST = 31,
        CREATE_SRQ = 32,
        MODIFY_SRQ = 33,
        QUERY_SRQ = 34,
        DESTROY_SRQ = 35,
        FLAG_EXTENDED = 1 << 31,
    }
}

impl CmdHdr {
    /// The header of a plain command: it counts 4-byte words, its own included.
    pub(super) fn plain(command: u32, request_size: usize, reply_size: usize) -> Self {
        Self {
            command,
            in_words: ((size_of::<Self>() + request_size) / 4) as u16,
            out_words: (reply_size / 4) as u16,
        }
    }
}

pub(super) mod sealed {
    pub trait Sealed {}
}

/// A request, tied to its number and its reply. The encoding fills in its `response` field.
pub trait Command: IntoBytes + Immutable + sealed::Sealed {
    /// The command number, with the flag that marks an extended command.
    const NUMBER: u32;
    /// What the kernel answers; `()` if nothing.
    type Reply: FromBytes + IntoBytes;
}

/// A command that gives the kernel no memory to use after the call.
pub trait Contained: Command {}

/// Declares [`Contained`] commands, as `Request => Reply = number;`.
macro_rules! commands {
    ($($request:ty => $reply:ty = $number:expr;)*) => {$(
        const _: () = {
            use $crate::uverbs::command::{Command, Contained, sealed};
            impl sealed::Sealed for $request {}
            impl Contained for $request {}
            impl Command for $request {
                const NUMBER: u32 = $number;
                type Reply = $reply;
            }
        };
    )*};
}
pub(super) use commands;

/// How a command reaches the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Wrapped in the ioctl's `INVOKE_WRITE` method.
    Ioctl {
        /// The device's driver. The kernel refuses any other with `EINVAL`.
        driver_id: u32,
    },
    /// By `write()`, which needs the very credentials that opened the descriptor.
    Write,
}

impl Encoding {
    /// Runs a command. `Out` is the driver's part of the reply, or `()`.
    pub fn call<C: Contained, Out: FromBytes + IntoBytes>(
        self,
        fd: BorrowedFd<'_>,
        request: &C,
    ) -> Result<(C::Reply, Out), Errno> {
        // SAFETY: the command is contained, and there is no driver data to hold an address.
        unsafe { self.call_unchecked(fd, request, &()) }
    }

    /// Runs any command, with `driver_in` as the driver's part of the request.
    ///
    /// # Safety
    ///
    /// The kernel may read and write memory whose address is in `request` or `driver_in`, for as
    /// long as the object that the command makes exists. That must not break Rust's rules.
    pub unsafe fn call_unchecked<
        C: Command,
        In: IntoBytes + Immutable,
        Out: FromBytes + IntoBytes,
    >(
        self,
        fd: BorrowedFd<'_>,
        request: &C,
        driver_in: &In,
    ) -> Result<(C::Reply, Out), Errno> {
        const {
            let word = if is_extended(C::NUMBER) { 8 } else { 4 };
            let headers = size_of::<CmdHdr>() + size_of::<ExCmdHdr>();
            assert!(size_of::<In>().is_multiple_of(word) && size_of::<Out>().is_multiple_of(word));
            assert!(headers + size_of::<C>() + size_of::<In>() <= MAX_MESSAGE);
            assert!(size_of::<C::Reply>() + size_of::<Out>() <= MAX_MESSAGE);
            assert!(size_of::<C::Reply>() > 0 || size_of::<Out>() == 0);
        }
        let (mut reply, mut driver_out) = (C::Reply::new_zeroed(), Out::new_zeroed());
        let parts = Parts {
            number: C::NUMBER,
            request: request.as_bytes(),
            driver_in: driver_in.as_bytes(),
            reply: reply.as_mut_bytes(),
            driver_out: driver_out.as_mut_bytes(),
        };
        // SAFETY: the sizes belong to the command, and the caller answers for addresses.
        unsafe {
            match self {
                Self::Ioctl { driver_id } => parts.into_method().invoke(fd, driver_id),
                Self::Write => parts.write(fd),
            }
        }?;
        Ok((reply, driver_out))
    }
}

/// Room for the largest request or reply, with headers and driver data.
const MAX_MESSAGE: usize = 512;

const fn is_extended(command: u32) -> bool {
    command & number::FLAG_EXTENDED != 0
}

/// A command without its types, so that the encodings are compiled once.
struct Parts<'a> {
    number: u32,
    request: &'a [u8],
    driver_in: &'a [u8],
    reply: &'a mut [u8],
    driver_out: &'a mut [u8],
}

impl<'a> Parts<'a> {
    fn into_method(self) -> Method<'a> {
        Method::of_device(method::INVOKE_WRITE)
            .constant(attribute::WRITE_CMD, self.number.into())
            .input(attribute::CORE_IN, self.request)
            .output(attribute::CORE_OUT, self.reply)
            .input(attribute::UHW_IN, self.driver_in)
            .output(attribute::UHW_OUT, self.driver_out)
    }

    /// Lays the command out for `write()`, with its answer due at the address `response`.
    fn encode<'m>(&self, response: u64, message: &'m mut [u8; MAX_MESSAGE]) -> &'m [u8] {
        let mut length = 0;
        let mut append = |bytes: &[u8]| {
            message[length..][..bytes.len()].copy_from_slice(bytes);
            length += bytes.len();
        };
        let response = if self.reply.is_empty() { 0 } else { response };
        if is_extended(self.number) {
            let words = |bytes: &[u8]| (bytes.len() / 8) as u16;
            let header = CmdHdr {
                command: self.number,
                in_words: words(self.request),
                out_words: words(self.reply),
            };
            let extension = ExCmdHdr {
                response,
                provider_in_words: words(self.driver_in),
                provider_out_words: words(self.driver_out),
                cmd_hdr_reserved: 0,
            };
            append(header.as_bytes());
            append(extension.as_bytes());
            append(self.request);
        } else {
            let request_size = self.request.len() + self.driver_in.len();
            let reply_size = self.reply.len() + self.driver_out.len();
            append(CmdHdr::plain(self.number, request_size, reply_size).as_bytes());
            // A plain request that has a reply starts with its `response` field.
            if self.reply.is_empty() {
                append(self.request);
            } else {
                append(response.as_bytes());
                append(&self.request[size_of_val(&response)..]);
            }
        }
        append(self.driver_in);
        &message[..length]
    }

    /// # Safety
    ///
    /// As for [`Encoding::call_unchecked`].
    unsafe fn write(self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        let (mut message, mut answer) = ([0; MAX_MESSAGE], [0u8; MAX_MESSAGE]);
        let message = self.encode(answer.as_mut_ptr().expose_provenance() as u64, &mut message);
        // Not rustix's `write`: it tells the compiler that no memory changes, and `answer` does.
        // SAFETY: `message` is readable, and `answer` is as large as the header says.
        if unsafe { libc::write(fd.as_raw_fd(), message.as_ptr().cast(), message.len()) } < 0 {
            return Err(last_errno());
        }
        let (reply, driver_out) = answer.split_at(self.reply.len());
        self.reply.copy_from_slice(reply);
        self.driver_out.copy_from_slice(&driver_out[..self.driver_out.len()]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::{DeallocPd, DestroyQp, ExQueryDevice};

    const RESPONSE: u64 = 0x1122_3344_5566_7788;

    fn encoded<C: Command>(request: &C, driver_in: &[u8], driver_out: &mut [u8]) -> Vec<u8> {
        let mut reply = C::Reply::new_zeroed();
        let parts = Parts {
            number: C::NUMBER,
            request: request.as_bytes(),
            driver_in,
            reply: reply.as_mut_bytes(),
            driver_out,
        };
        parts.encode(RESPONSE, &mut [0xff; MAX_MESSAGE]).to_vec()
    }

    #[test]
    fn a_plain_command_counts_its_header_and_driver_data_in_short_words() {
        let request = DestroyQp { response: 1, qp_handle: 5, reserved: 0 };
        let expected = [
            27u32.as_bytes(),
            [8u16, 5].as_bytes(),
            RESPONSE.as_bytes(),
            [5u32, 0].as_bytes(),
            &[9; 8],
        ];
        assert_eq!(encoded(&request, &[9; 8], &mut [0; 16]), expected.concat());
    }

    #[test]
    fn a_command_without_a_reply_keeps_its_first_field() {
        let expected = [4u32.as_bytes(), [3u16, 0].as_bytes(), 6u32.as_bytes()];
        assert_eq!(encoded(&DeallocPd { pd_handle: 6 }, &[], &mut []), expected.concat());
    }

    #[test]
    fn an_extended_command_counts_each_part_in_long_words() {
        let expected = [
            0x8000_0001u32.as_bytes(),
            [1u16, 38].as_bytes(),
            RESPONSE.as_bytes(),
            [2u16, 3, 0, 0].as_bytes(),
            &[0; 8],
            &[9; 16],
        ];
        let message = encoded(&ExQueryDevice::default(), &[9; 16], &mut [0; 24]);
        assert_eq!(message, expected.concat());
    }
}
