//! The three ways in which a peer reaches memory.

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{Access, ProtectionDomain, Region};
use rdma_verbs_tests::*;
use seccompiler::SeccompAction;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The library's memory, which the peer maps.
    Library,
    /// The program's own memory, which the kernel copies.
    Foreign,
    /// The same with the kernel's copy refused, so that it goes through the bounce buffer.
    Bounced,
}

impl Mode {
    pub const ALL: [(Self, &str); 3] =
        [(Self::Library, "library"), (Self::Foreign, "foreign"), (Self::Bounced, "bounced")];

    /// Comes before the device is opened, so that its thread and the second process are bound too.
    pub fn enter(self) -> Result<()> {
        if self == Self::Bounced {
            refuse(libc::SYS_process_vm_readv)?;
            refuse(libc::SYS_process_vm_writev)?;
            // Without the filter, copying nothing succeeds.
            let nothing: &[RemoteIoVec] = &[];
            assert_eq!(process_vm_readv(Pid::this(), &mut [], nothing), Err(Errno::EPERM));
            assert_eq!(process_vm_writev(Pid::this(), &[], nothing), Err(Errno::EPERM));
        }
        Ok(())
    }

    pub fn blank(self, pd: &ProtectionDomain, length: usize) -> Result<Guarded> {
        match self {
            Self::Library => Guarded::blank(pd, length),
            Self::Foreign | Self::Bounced => Guarded::foreign(pd, length),
        }
    }

    pub fn holding(self, pd: &ProtectionDomain, bytes: &[u8]) -> Result<Guarded> {
        let memory = self.blank(pd, bytes.len())?;
        memory.write(0, bytes)?;
        Ok(memory)
    }

    /// Zeroed memory that is open to peers, and whose registration can be ended.
    pub fn region(self, pd: &ProtectionDomain, length: usize) -> Result<Region> {
        let memory = match self {
            Self::Library => pd.alloc_memory(length)?,
            Self::Foreign | Self::Bounced => MmapMut::map_anon(length)?.into(),
        };
        Ok(memory.into_region(pd, Access::REMOTE_ALL).map_err(|rejected| rejected.error)?)
    }
}

/// From now on `call` fails, as under a container's filter.
pub fn refuse(call: i64) -> Result<()> {
    filter(call, Vec::new(), SeccompAction::Errno(libc::EPERM as u32))
}

/// Like `cases!` for functions that take a [`Mode`] too, once for each.
macro_rules! cases_in_every_mode {
    ($suite:ident: $($case:ident),* $(,)?) => {$(
        for (mode, label) in $crate::mode::Mode::ALL {
            let name = rdma_verbs_tests::case_name(module_path!(), stringify!($case));
            $suite.case(format!("{name}/{label}"), move |device| {
                mode.enter()?;
                $case(device, mode)
            });
        }
    )*};
}

pub(crate) use cases_in_every_mode;
