//! The system call that tells a software driver to look at its send ring.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use zerocopy::{FromBytes, IntoBytes};

use super::command::{CmdHdr, Encoding, commands, number};
use crate::Errno;
use crate::declare::abi;

abi! {
    /// Posts the requests that follow it; a doorbell has none.
    struct PostSend = "struct ib_uverbs_post_send" {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }

    /// The reply to [`PostSend`].
    struct PostSendResp = "struct ib_uverbs_post_send_resp" {
        bad_wr: u32,
    }

    /// A request in a [`PostSend`]. The kernel demands its size even when there are none.
    struct SendWr = "struct ib_uverbs_send_wr" {
        wr_id: u64,
        num_sge: u32,
        opcode: u32,
        send_flags: u32,
        ex: u32,
        wr: [u64; 4],
    }
}

commands! {
    PostSend => PostSendResp = number::POST_SEND;
}

const MESSAGE_SIZE: usize = size_of::<CmdHdr>() + size_of::<PostSend>();

/// A prebuilt, empty `POST_SEND` for one queue pair.
#[derive(Debug)]
pub struct Doorbell {
    message: [u8; MESSAGE_SIZE],
    /// A copy of the number in `file`, which saves a load on each ring.
    fd: RawFd,
    file: Arc<OwnedFd>,
    /// `message` points here, and the kernel stores to it on each ring. It is on the heap to stay
    /// put when the doorbell moves, and not in a `Box`, which would claim sole access.
    _reply: Arc<AtomicU32>,
}

impl Doorbell {
    /// Prepares the doorbell of the queue pair `qp_handle` on the command descriptor `file`.
    pub fn new(file: Arc<OwnedFd>, qp_handle: u32) -> Self {
        const { assert!(size_of::<PostSendResp>() == size_of::<AtomicU32>()) };
        let reply = Arc::new(AtomicU32::new(0));
        let header =
            CmdHdr::plain(number::POST_SEND, size_of::<PostSend>(), size_of::<PostSendResp>());
        let request = PostSend {
            response: reply.as_ptr().expose_provenance() as u64,
            qp_handle,
            wr_count: 0,
            sge_count: 0,
            wqe_size: size_of::<SendWr>() as u32,
        };
        let mut message = [0; MESSAGE_SIZE];
        let (head, body) = message.split_at_mut(size_of::<CmdHdr>());
        head.copy_from_slice(header.as_bytes());
        body.copy_from_slice(request.as_bytes());
        Self { message, fd: file.as_raw_fd(), file, _reply: reply }
    }

    /// Makes the driver work through what has been published in the send ring.
    ///
    /// This is one `write()`, which the kernel refuses with `EACCES` in a forked child and after a
    /// change of credentials.
    #[inline(always)]
    pub fn ring(&self) -> Result<(), Errno> {
        // SAFETY: `file` keeps the descriptor open, and an open descriptor is never -1. Saying so
        // drops the check in `borrow_raw`.
        let fd = unsafe {
            std::hint::assert_unchecked(self.fd != -1);
            BorrowedFd::borrow_raw(self.fd)
        };
        write(fd, &self.message)
    }

    /// Rings by any encoding, as an ordinary command.
    pub fn ring_by(&self, encoding: Encoding) -> Result<(), Errno> {
        let (request, _) = PostSend::read_from_prefix(&self.message[size_of::<CmdHdr>()..])
            .expect("the message is a header and a request");
        encoding.call::<_, ()>(self.file.as_fd(), &request).map(drop)
    }
}

/// The bare system call. rustix's test for failure takes six instructions here, and this one two.
#[cfg(all(target_arch = "x86_64", target_pointer_width = "64"))]
#[inline(always)]
fn write(fd: BorrowedFd<'_>, message: &[u8; MESSAGE_SIZE]) -> Result<(), Errno> {
    let result: i64;
    // SAFETY: this is Linux's calling convention, under which `rcx` and `r11` are lost. The kernel
    // reads `message`, and stores only to the doorbell's reply word.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") libc::SYS_write => result,
            in("edi") fd.as_raw_fd(),
            in("rsi") message.as_ptr(),
            in("rdx") MESSAGE_SIZE,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack, preserves_flags),
        );
    }
    if result < 0 {
        std::hint::cold_path();
        return Err(Errno::from_raw_os_error(-result as i32));
    }
    Ok(())
}

/// rustix tells the compiler that `write` changes no memory. That is harmless here: the reply is
/// never read, and rings are read as if another thread wrote them.
#[cfg(not(all(target_arch = "x86_64", target_pointer_width = "64")))]
#[inline(always)]
fn write(fd: BorrowedFd<'_>, message: &[u8; MESSAGE_SIZE]) -> Result<(), Errno> {
    rustix::io::write(fd, message).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_moved_doorbell_writes_an_empty_post_that_points_at_its_reply() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let doorbell = Box::new(Doorbell::new(Arc::new(writer.into()), 7));
        doorbell.ring().unwrap();

        let mut written = [0; 64];
        assert_eq!(reader.read(&mut written).unwrap(), 32);
        let (header, rest) = CmdHdr::read_from_prefix(&written).unwrap();
        assert_eq!(header, CmdHdr { command: 28, in_words: 8, out_words: 1 });
        let (post, _) = PostSend::read_from_prefix(rest).unwrap();
        assert_eq!(post.response, doorbell._reply.as_ptr().addr() as u64);
        assert_eq!((post.qp_handle, post.wr_count, post.wqe_size), (7, 0, 56));
    }

    #[test]
    fn a_refused_ring_gives_its_errno() {
        let (read_only, _writer) = std::io::pipe().unwrap();
        let doorbell = Doorbell::new(Arc::new(read_only.into()), 7);
        assert_eq!(doorbell.ring(), Err(Errno::BADF));
    }
}
