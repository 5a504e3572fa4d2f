//! The same steps on rdma-core and on this library, in turns.
//!
//! Each side is a process of its own, as the two C libraries have one name. It reads lines of
//! `CASE TURNS`, and answers each with the nanoseconds that those turns took.

mod compare;
mod raw;
mod safe;
mod side;
mod worker;

pub use compare::compare;
pub use worker::serve;
