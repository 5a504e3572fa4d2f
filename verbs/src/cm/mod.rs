//! Connecting queue pairs by IP address and port, on RoCE, InfiniBand, iWARP and `shm0`.
//!
//! The address picks the device, so it comes first: [`resolve`] it or [listen](Listener) on it, build
//! a queue pair on the context that you are shown, post its receives, and then connect or accept.
//!
//! ```
//! use rdma_verbs::cm;
//! use std::time::Duration;
//!
//! let timeout = Duration::from_secs(20);
//! let listener = cm::Listener::bind("127.0.0.1:0")?;
//! let address = listener.local_addr();
//! let server = std::thread::spawn(move || -> rdma_verbs::Result<Vec<u8>> {
//!     let request = listener.next(timeout)?;
//!     assert!(request.private_data().starts_with(b"v1"));
//!     let pd = request.context().alloc_pd()?;
//!     let mut cq = request.context().create_cq(128)?;
//!     let mut qp = pd.rc_queue_pair(&cq).build()?;
//!     qp.post_recv(pd.buffer_pool(1, 64)?.take()?, 0)?;
//!     request.accept(&qp, b"")?;
//!     Ok(cq.wait_one(timeout)?.bytes().to_vec())
//! });
//!
//! let route = cm::resolve(address)?;
//! let pd = route.context().alloc_pd()?;
//! let cq = route.context().create_cq(128)?;
//! let mut qp = pd.rc_queue_pair(&cq).build()?;
//! let connection = route.connect(&qp, b"v1")?;
//! let mut greeting = pd.buffer_pool(1, 64)?.take()?;
//! greeting.extend_from_slice(b"hello")?;
//! qp.post_send(greeting, 0)?;
//!
//! // The server's queue pair closes when its thread ends, and the connection with it.
//! assert_eq!(server.join().unwrap()?, b"hello");
//! connection.wait_closed(timeout)?;
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! A connection belongs to its queue pair. When either end closes, resets, disconnects or dies, both
//! queue pairs go to the error state and flush. One thread in each process sees to that, and sleeps
//! otherwise. A machine that loses power tells nobody, nor does a process that dies on a `roce` device:
//! only a request to it finds that out, such as a [probe](crate::Request::probe).

mod connection;
mod error;
mod handshake;
mod link;
mod listener;
mod options;
mod route;
mod service;
mod watch;

pub use connection::Connection;
pub use error::{ConnectError, Refusal};
pub use listener::{Listener, Request};
pub use options::{ListenOptions, ResolveOptions};
pub use route::{Route, resolve, resolve_with};
#[cfg(feature = "tokio")]
pub(crate) use {options::found, watch::Waiter};
