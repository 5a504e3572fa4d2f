//! libibverbs and librdmacm, over the raw level.
//!
//! Both live in this one archive, which becomes `libibverbs.so.1`, so that a process has one copy of
//! the providers' state. `librdmacm.so.1` only jumps to the `rdma_verbs_cm_*` functions here.
//!
//! Only C calls the exported functions, under the contracts of rdma-core's manual pages. A reference
//! or a `Handle` among their parameters stands for a pointer that the manual requires to be
//! valid.
#![allow(unsafe_code)]

mod abi;
mod boundary;
mod cm;
mod lock;
mod object;
mod unsupported;
mod verbs;
mod wait;

/// Tells the `system` provider that this is no rdma-core.
#[unsafe(export_name = "rdma_verbs_c_library")]
static MARKER: u8 = 1;
