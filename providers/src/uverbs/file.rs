//! A context's command descriptor, and the choice between `ioctl` and `write`.
#![allow(unsafe_code)]

use crate::contract::{CommandPath, Error, ErrorKind, Result};
use crate::process::Process;
use memmap2::{MmapOptions, MmapRaw};
use rdma_verbs_sys::Errno;
use rdma_verbs_sys::uverbs::{Command, Contained, Encoding, GetContext, GetContextResp};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A driver's part of a reply; `()` for none.
pub(crate) trait DriverReply: FromBytes + IntoBytes {}
impl<T: FromBytes + IntoBytes> DriverReply for T {}

/// An open device node. Every command goes through it, and none does in a forked child.
pub(crate) struct CommandFile {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) encoding: Encoding,
    pub(super) driver_id: u32,
    owner: Process,
}

impl CommandFile {
    /// Makes the kernel's context on `fd`. The encoding that succeeds serves every later command.
    pub(super) fn start<Out: DriverReply>(
        fd: OwnedFd,
        driver_id: u32,
        forced: Option<CommandPath>,
    ) -> Result<(Self, (GetContextResp, Out))> {
        let get_context = |encoding: Encoding| encoding.call(fd.as_fd(), &GetContext::default());
        let (encoding, reply) = choose_encoding(driver_id, forced, get_context)
            .map_err(|errno| Error::os("open_device", errno))?;
        Ok((Self { fd: Arc::new(fd), encoding, driver_id, owner: Process::current() }, reply))
    }

    /// Refuses `verb` in a forked child, where it would act on the parent's objects.
    pub(crate) fn check_process(&self, verb: &'static str) -> Result<()> {
        self.owner.check(verb)
    }

    pub(super) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    /// Runs a command that has no driver data.
    pub(super) fn call<C: Contained>(&self, verb: &'static str, request: &C) -> Result<C::Reply> {
        self.call_driver(verb, request).map(|(reply, ())| reply)
    }

    /// Runs a command whose reply has a part from the driver.
    pub(super) fn call_driver<C: Contained, Out: DriverReply>(
        &self,
        verb: &'static str,
        request: &C,
    ) -> Result<(C::Reply, Out)> {
        self.run(verb, |fd| self.encoding.call(fd, request))
    }

    /// Runs any command.
    ///
    /// # Safety
    ///
    /// As for [`Encoding::call_unchecked`].
    pub(super) unsafe fn call_unchecked<C: Command, Out: DriverReply>(
        &self,
        verb: &'static str,
        request: &C,
        driver_in: &(impl IntoBytes + Immutable),
    ) -> Result<(C::Reply, Out)> {
        // SAFETY: the caller's contract is passed on unchanged.
        self.run(verb, |fd| unsafe { self.encoding.call_unchecked(fd, request, driver_in) })
    }

    /// Runs a method that only the ioctl has. `None` means that the caller must find another way:
    /// commands go by `write`, or the kernel is older than the method.
    pub(super) fn call_native<T>(
        &self,
        verb: &'static str,
        method: impl FnOnce(BorrowedFd<'_>, u32) -> Result<T, Errno>,
    ) -> Result<Option<T>> {
        self.run(verb, |fd| match self.encoding {
            Encoding::Write => Ok(None),
            Encoding::Ioctl { driver_id } => match method(fd, driver_id) {
                Err(Errno::PROTONOSUPPORT) => Ok(None),
                outcome => outcome.map(Some),
            },
        })
    }

    /// Maps memory that the driver shares, by the offset that it gave.
    pub(crate) fn map(&self, verb: &'static str, offset: u64, length: usize) -> Result<MmapRaw> {
        let mapping = MmapOptions::new().offset(offset).len(length).map_raw(&*self.fd);
        mapping.map_err(|cause| {
            let error = Error::os(verb, cause);
            error.context(format_args!("cannot map a ring of {length} bytes"))
        })
    }

    fn run<T>(
        &self,
        verb: &'static str,
        command: impl FnOnce(BorrowedFd<'_>) -> Result<T, Errno>,
    ) -> Result<T> {
        self.check_process(verb)?;
        command(self.fd.as_fd()).map_err(|errno| match (errno, self.encoding) {
            (Errno::ACCESS, Encoding::Write) => Error::os(verb, errno).explain(
                ErrorKind::PermissionDenied,
                "the kernel takes commands by write() only with the credentials that opened the \
                 device; open it again after changing user or capabilities",
            ),
            _ => Error::os(verb, errno),
        })
    }
}

/// Tries a first command by the ioctl and, where that is missing or filtered out, by `write`.
fn choose_encoding<T>(
    driver_id: u32,
    forced: Option<CommandPath>,
    mut attempt: impl FnMut(Encoding) -> Result<T, Errno>,
) -> Result<(Encoding, T), Errno> {
    let mut by = |encoding| attempt(encoding).map(|reply| (encoding, reply));
    let ioctl = Encoding::Ioctl { driver_id };
    match forced {
        Some(CommandPath::Ioctl) => by(ioctl),
        Some(CommandPath::Write) => by(Encoding::Write),
        None => by(ioctl).or_else(|errno| match errno {
            // Not EINVAL: that means another driver, and `write` would not notice.
            Errno::NOTTY | Errno::PROTONOSUPPORT | Errno::NOSYS | Errno::PERM | Errno::ACCESS => {
                by(Encoding::Write)
            }
            _ => Err(errno),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake;

    const IOCTL: Encoding = Encoding::Ioctl { driver_id: 14 };

    fn choice(forced: Option<CommandPath>, ioctl: Result<(), Errno>) -> Result<Encoding, Errno> {
        let attempt = |encoding| if encoding == IOCTL { ioctl } else { Ok(()) };
        choose_encoding(14, forced, attempt).map(|(encoding, ())| encoding)
    }

    #[test]
    fn write_serves_only_where_the_ioctl_is_unavailable() {
        assert_eq!(choice(None, Ok(())), Ok(IOCTL));
        assert_eq!(choice(None, Err(Errno::NOTTY)), Ok(Encoding::Write));
        assert_eq!(choice(None, Err(Errno::PERM)), Ok(Encoding::Write));
        assert_eq!(choice(None, Err(Errno::INVAL)), Err(Errno::INVAL));
    }

    #[test]
    fn a_forced_path_has_no_fallback() {
        assert_eq!(choice(Some(CommandPath::Write), Ok(())), Ok(Encoding::Write));
        assert_eq!(choice(Some(CommandPath::Ioctl), Err(Errno::NOTTY)), Err(Errno::NOTTY));
    }

    #[test]
    fn a_forked_child_counts_as_a_stranger() {
        let (file, _kernel) = fake::command_file();
        // SAFETY: the child reads one byte and exits, with no lock and no allocation.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(if file.is_inherited() { 42 } else { 1 });
            }
            let mut status = 0;
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        };
        assert_eq!(libc::WEXITSTATUS(status), 42);
        assert!(!file.is_inherited());
    }
}
