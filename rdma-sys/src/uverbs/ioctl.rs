//! The one uverbs ioctl, which calls a method with a list of attributes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::Errno;
use crate::declare::abi;
use crate::last_errno;

abi! {
    /// Names the method. Its attributes follow directly.
    struct Header = "struct ib_uverbs_ioctl_hdr" {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }

    /// One argument of a method.
    struct Attribute = "struct ib_uverbs_attr" {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        /// An input of up to 8 bytes, or else an address.
        data: u64,
    }

    /// The request number.
    constants request: u32 = "RDMA_" {
        VERBS_IOCTL = 0xc018_1b01,
    }

    /// Kinds of object.
    constants object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0,
    }

    /// Methods of the device object.
    constants method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0,
        QUERY_PORT = 2,
        QUERY_GID_TABLE = 5,
        QUERY_GID_ENTRY = 6,
    }

    /// Attribute ids, which each method numbers for itself.
    constants attribute: u16 = "UVERBS_ATTR_" {
        CORE_IN = 0,
        CORE_OUT = 1,
        WRITE_CMD = 2,
        UHW_IN = 0x1000,
        UHW_OUT = 0x1001,
        QUERY_PORT_PORT_NUM = 0,
        QUERY_PORT_RESP = 1,
        QUERY_GID_TABLE_ENTRY_SIZE = 0,
        QUERY_GID_TABLE_RESP_ENTRIES = 2,
        QUERY_GID_TABLE_RESP_NUM_ENTRIES = 3,
        QUERY_GID_ENTRY_PORT = 0,
        QUERY_GID_ENTRY_GID_INDEX = 1,
        QUERY_GID_ENTRY_FLAGS = 2,
        QUERY_GID_ENTRY_RESP_ENTRY = 3,
    }

    /// Flags of an attribute.
    constants attribute_flags: u16 = "UVERBS_ATTR_F_" {
        MANDATORY = 1,
    }
}

/// The most attributes that any call in this crate has.
const MAX_ATTRIBUTES: usize = 5;

/// A method call under construction. It borrows the buffers that its attributes point to.
#[repr(C)] // The kernel reads the attributes straight after the header.
pub(super) struct Method<'a> {
    header: Header,
    attributes: [Attribute; MAX_ATTRIBUTES],
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Method<'a> {
    pub(super) fn of_device(method_id: u16) -> Self {
        Self {
            header: Header {
                length: size_of::<Header>() as u16,
                object_id: object::DEVICE,
                method_id,
                ..Header::default()
            },
            attributes: Default::default(),
            buffers: PhantomData,
        }
    }

    /// Adds a number or a set of flags.
    pub(super) fn constant(self, id: u16, value: u64) -> Self {
        self.with(id, size_of_val(&value), value)
    }

    /// Adds bytes for the kernel to read, unless there are none.
    pub(super) fn input(self, id: u16, bytes: &'a [u8]) -> Self {
        let mut inline = [0; size_of::<u64>()];
        let data = match inline.get_mut(..bytes.len()) {
            Some(start) => {
                start.copy_from_slice(bytes);
                u64::from_ne_bytes(inline)
            }
            None => bytes.as_ptr().expose_provenance() as u64,
        };
        self.with(id, bytes.len(), data)
    }

    /// Adds room for the kernel to fill, unless there is none.
    pub(super) fn output(self, id: u16, room: &'a mut [u8]) -> Self {
        self.with(id, room.len(), room.as_mut_ptr().expose_provenance() as u64)
    }

    fn with(mut self, attr_id: u16, len: usize, data: u64) -> Self {
        if len > 0 {
            self.attributes[usize::from(self.header.num_attrs)] = Attribute {
                attr_id,
                len: len.try_into().expect("callers keep attributes under 64 KiB"),
                flags: attribute_flags::MANDATORY,
                attr_data: 0,
                data,
            };
            self.header.num_attrs += 1;
            self.header.length += size_of::<Attribute>() as u16;
        }
        self
    }

    /// Calls the method.
    ///
    /// # Safety
    ///
    /// The attributes that the method writes through must have been added as outputs, and whatever
    /// it does with addresses inside its inputs must be sound.
    pub(super) unsafe fn invoke(mut self, fd: BorrowedFd<'_>, driver_id: u32) -> Result<(), Errno> {
        self.header.driver_id = driver_id;
        // SAFETY: `self` is writable and holds `header.length` bytes, and the buffers that it
        // points to are borrowed for `'a`. The caller answers for the rest.
        match unsafe { libc::ioctl(fd.as_raw_fd(), request::VERBS_IOCTL as _, &raw mut self) } {
            0.. => Ok(()),
            _ => Err(last_errno()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_inputs_are_inline_and_empty_buffers_are_left_out() {
        let (long, mut room) = ([7; 9], [0; 4]);
        let room_address = room.as_ptr().addr() as u64;
        let call = Method::of_device(3)
            .input(1, &[1, 2, 3, 4, 5, 6, 7, 8])
            .input(2, &[])
            .input(3, &long)
            .output(4, &mut [])
            .output(5, &mut room);

        assert_eq!((call.header.num_attrs, call.header.length), (3, 24 + 3 * 16));
        let expected = [
            (1, 8, u64::from_ne_bytes([1, 2, 3, 4, 5, 6, 7, 8])),
            (3, 9, long.as_ptr().addr() as u64),
            (5, 4, room_address),
        ];
        assert_eq!(call.attributes.map(|a| (a.attr_id, a.len, a.data))[..3], expected);
    }
}
