//! The commands of `/dev/infiniband/uverbs*`, which all kernel drivers share.

pub(crate) mod command;
pub(crate) mod cq;
pub(crate) mod datagram;
pub(crate) mod device;
pub(crate) mod doorbell;
pub(crate) mod ioctl;
pub(crate) mod memory;
pub(crate) mod placement;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod srq;
pub(crate) mod values;

pub use command::{Command, Contained, Encoding};
pub use cq::*;
pub use datagram::*;
pub use device::*;
pub use doorbell::Doorbell;
pub use memory::*;
pub use placement::*;
pub use port::*;
pub use qp::*;
pub use srq::*;
pub use values::*;
