//! The lock of a queue, which every post and poll takes.
//!
//! It is freed by a plain store, where one that puts waiters to sleep would need an exchange.
//! libibverbs spins here too; this one yields meanwhile.

use parking_lot::lock_api;
use spin::mutex::SpinMutex;

pub type Mutex<T> = lock_api::Mutex<SpinMutex<(), spin::Yield>, T>;
pub use lock_api::MutexGuard;
