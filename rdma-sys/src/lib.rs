//! Linux's RDMA kernel ABI: layouts, constants and their encodings, with no policy. Beside it
//! are the public structs of libibverbs.
//!
//! Structs keep the kernel's field names and spell out their padding. So every byte of a command
//! is initialised, and a 64-bit field has the same offset on 32-bit targets as on 64-bit ones.

#[doc(hidden)]
pub mod declare;
pub mod libibverbs;
pub mod nldev;
pub mod rxe;
pub mod siw;
pub mod ucma;
pub mod uverbs;

pub use rustix::io::Errno;

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
