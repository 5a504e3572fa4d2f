use crate::table;
use anyhow::{Result, bail};
use rdma_verbs::tokio::{BufferPool, CompletionQueue, QueuePair, cm};
use rdma_verbs::{QueuePairBuilder, RemoteRegion};
use std::net::SocketAddr;

/// Reads of a slot that keeps changing, before giving up.
const ATTEMPTS: usize = 1000;

/// What a process's connections to one server share.
pub struct Session {
    server: SocketAddr,
    cq: CompletionQueue,
    builder: QueuePairBuilder,
    pool: BufferPool,
}

pub struct Client {
    qp: QueuePair,
    pool: BufferPool,
    table: RemoteRegion,
}

impl Session {
    pub async fn new(address: &str, connections: u16) -> Result<Self> {
        let route = cm::resolve(address).await?;
        let pd = route.context().alloc_pd()?;
        let cq = CompletionQueue::new(route.context().create_cq(2 * u32::from(connections))?)?;
        let builder = pd.rc_queue_pair(&cq).depth(1);
        let pool = pd.buffer_pool(64, table::REQUEST)?.into();
        Ok(Self { server: route.peer_addr(), cq, builder, pool })
    }

    pub async fn connect(&self) -> Result<Client> {
        let qp = self.cq.queue_pair(self.builder.build()?)?;
        let connection = cm::resolve(self.server).await?.connect(&qp, table::GREETING).await?;
        let descriptor = connection.private_data().get(..RemoteRegion::LEN).unwrap_or_default();
        Ok(Client { qp, pool: self.pool.clone(), table: RemoteRegion::from_bytes(descriptor)? })
    }
}

impl Client {
    pub async fn put(&self, key: u16, value: &[u8]) -> Result<()> {
        self.start_put(key, value).await?;
        self.qp.recv().await?;
        Ok(())
    }

    /// Sends the request, and does not wait for the server's answer, which is an empty message.
    pub async fn start_put(&self, key: u16, value: &[u8]) -> Result<()> {
        let mut request = self.pool.take().await;
        table::write_request(&mut request, key, value)?;
        self.qp.recv.post_recv((), 0).await?;
        self.qp.send(request).await?;
        Ok(())
    }

    pub async fn get(&self, key: u16) -> Result<Vec<u8>> {
        let start = table::offset(key) as u64;
        let slot = self.table.slice(start..start + table::SLOT as u64)?;
        for _ in 0..ATTEMPTS {
            let read = self.qp.read(self.pool.take().await, slot).await?;
            if let Some(value) = table::value(read.bytes()) {
                return Ok(value.to_vec());
            }
        }
        bail!("key {key} changed during each of {ATTEMPTS} reads")
    }
}
