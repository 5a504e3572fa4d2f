//! [Connection management](crate::cm) as futures. Each type derefs to its blocking form, for the
//! addresses, the device and the private data.
//!
//! ```
//! use rdma_verbs::tokio::{self as rdma, cm};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> rdma_verbs::Result<()> {
//! let listener = cm::Listener::bind("127.0.0.1:0").await?;
//! let route = cm::resolve(listener.local_addr()).await?;
//! let pd = route.context().alloc_pd()?;
//! let cq = rdma::CompletionQueue::new(route.context().create_cq(256)?)?;
//! let client = cq.queue_pair(pd.rc_queue_pair(&cq).build()?)?;
//! let server = cq.queue_pair(pd.rc_queue_pair(&cq).build()?)?;
//!
//! let accepting = async { listener.next().await?.accept(&server, b"welcome").await };
//! let (connected, accepted) = tokio::join!(route.connect(&client, b""), accepting);
//! let connection = connected?;
//! assert_eq!(connection.private_data(), b"welcome");
//!
//! accepted?.disconnect();
//! connection.closed().await;
//! # Ok(()) }
//! ```
//!
//! The runtime needs its timer enabled.

use crate::cm::{self, Waiter};
pub use crate::cm::{ConnectError, ListenOptions, Refusal, ResolveOptions};
use crate::{QueuePairHandle, Result};
use std::ops::Deref;
use std::time::Duration;
use tokio::net::{ToSocketAddrs, lookup_host};

/// Waits as a task.
struct Runtime;

impl Waiter for Runtime {
    async fn within<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
        tokio::time::timeout(timeout, future).await.ok()
    }

    async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        match tokio::task::spawn_blocking(work).await.map_err(|failure| failure.try_into_panic()) {
            Ok(result) => result,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and drops this task next.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}

macro_rules! wrappers {
    ($($(#[$meta:meta])* $name:ident,)*) => {$(
        $(#[$meta])*
        #[derive(Debug)]
        pub struct $name(cm::$name);

        impl Deref for $name {
            type Target = cm::$name;

            fn deref(&self) -> &cm::$name {
                &self.0
            }
        }

        impl From<cm::$name> for $name {
            fn from(blocking: cm::$name) -> Self {
                Self(blocking)
            }
        }
    )*};
}

wrappers! {
    /// The way to a listener, for one connection.
    Route,
    /// Takes requests for connections. Any number of tasks may wait on it.
    Listener,
    /// A client that waits for an answer. Dropping it rejects the client.
    Request,
    /// A view of a queue pair's connection. Dropping it changes nothing.
    #[derive(Clone)]
    Connection,
}

/// Finds the device that reaches a listener, as [`cm::resolve`] does.
pub async fn resolve(address: impl ToSocketAddrs) -> Result<Route> {
    resolve_with(address, &ResolveOptions::default()).await
}

/// Resolves in a chosen way.
pub async fn resolve_with(address: impl ToSocketAddrs, options: &ResolveOptions) -> Result<Route> {
    let addresses = cm::found("resolve_addr", lookup_host(address).await)?;
    cm::Route::find::<Runtime>(addresses, options).await.map(Route)
}

impl Route {
    /// Connects `qp`, as [`cm::Route::connect`] does.
    ///
    /// Dropping the future once it has been polled withdraws the request, and `qp` flushes.
    pub async fn connect(
        self,
        qp: &QueuePairHandle,
        private_data: &[u8],
    ) -> Result<Connection, ConnectError> {
        self.0.connect_by::<Runtime>(qp, private_data).await.map(Connection)
    }
}

impl Listener {
    /// Listens, as [`cm::Listener::bind`] does.
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &ListenOptions::default()).await
    }

    /// Listens in a chosen way.
    pub async fn bind_with(address: impl ToSocketAddrs, options: &ListenOptions) -> Result<Self> {
        let addresses = cm::found("bind", lookup_host(address).await)?;
        cm::Listener::bind_with(&addresses[..], options).map(Self)
    }

    /// Waits for the next request. Dropping the future loses none.
    pub async fn next(&self) -> Result<Request> {
        self.0.until_request().await.map(Request)
    }
}

impl Request {
    /// Connects `qp` to the client, as [`cm::Request::accept`] does.
    ///
    /// Dropping the future turns the client away or disconnects it. Once it has been polled, `qp` flushes.
    pub async fn accept(self, qp: &QueuePairHandle, private_data: &[u8]) -> Result<Connection> {
        self.0.accept_by::<Runtime>(qp, private_data).await.map(Connection)
    }

    /// Turns the client away, as [`cm::Request::reject`] does. It does not wait.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.reject(private_data)
    }
}

impl Connection {
    /// Waits until the connection has ended.
    pub async fn closed(&self) {
        self.0.until_closed().await;
    }

    /// Waits until the client is ready too, as [`cm::Connection::wait_established`] does.
    pub async fn established(&self) -> Result<()> {
        self.0.until_established().await
    }
}
