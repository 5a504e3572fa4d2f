//! The safe level.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use rdma_verbs::{
    CompletionQueueHandle, Error, Memory, ProtectionDomain, QueuePair, QueuePairHandle, cm,
};

use super::worker::{ACCESS, CQ_ENTRIES, Level, TIMEOUT};

pub struct Safe {
    listener: cm::Listener,
    pd: ProtectionDomain,
    cq: CompletionQueueHandle,
}

impl Level for Safe {
    type QueuePair = QueuePair;

    fn open(address: IpAddr) -> Result<Self> {
        let listener = cm::Listener::bind((address, 0))?;
        let context = cm::resolve(listener.local_addr())?.context().clone();
        // A closed queue pair's room may come back a moment after the next one is made.
        let cq = context.create_cq(4 * CQ_ENTRIES)?.handle();
        Ok(Self { listener, pd: context.alloc_pd()?, cq })
    }

    fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    fn register(&self, memory: Memory) -> Result<Memory> {
        let region = memory.into_region(&self.pd, ACCESS).map_err(Error::from)?;
        Ok(region.into_memory().map_err(Error::from)?)
    }

    fn cycle_cq(&self, has_channel: bool) -> Result<()> {
        ensure!(has_channel, "a safe completion queue always has a channel");
        Ok(self.pd.context().create_cq(CQ_ENTRIES).map(drop)?)
    }

    fn create_qp(&self) -> Result<QueuePair> {
        Ok(self.pd.rc_queue_pair(&self.cq).build()?)
    }

    fn dial(&self, connected: impl FnOnce(&QueuePairHandle) -> Result<()>) -> Result<()> {
        let (route, qp) = (cm::resolve(self.listener.local_addr())?, self.create_qp()?);
        route.connect(&qp, &[]).map_err(Error::from)?;
        connected(&qp)
    }

    fn answer(&self, connected: impl FnOnce() -> Result<()>) -> Result<()> {
        let (request, qp) = (self.listener.next(TIMEOUT)?, self.create_qp()?);
        let connection = request.accept(&qp, &[])?;
        connection.wait_established(TIMEOUT)?;
        connected()?;
        Ok(connection.wait_closed(TIMEOUT)?)
    }
}
