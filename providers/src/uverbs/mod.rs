//! Entry points that the rest of the workspace calls:
//!
//! - `pub fn devices() -> Result<Vec<Arc<dyn contract::Device>>>`: every kernel device, sorted by
//!   name; empty (no error) on a machine with no RDMA stack. `open` picks the provider; on a device
//!   with none (siw, for now) it is an `Unsupported` error that names the driver. The choice of
//!   provider may move to `lib.rs` or a file beside it, so that `uverbs` does not import `rxe`.
//! - `pub struct Doorbell` (Send + Sync), with `#[inline(always)] pub fn ring(&mut self) -> Result<(), i32>`:
//!   one direct write(); a `#[cold]` path retries EINTR, and sends it through the ioctl on EACCES
//!   (a server that dropped privileges) unless the process is a forked child. It keeps the fd open.
