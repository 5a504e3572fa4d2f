//! One end's queue pair and memory, and the work that it does with them.

use super::dialogue::DEVICE_PATIENCE;
use crate::pattern;
use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    Access, CompletionQueue, ConnectOptions, Context, QueuePair, Region, RemoteRegion,
};
use std::thread;
use std::time::{Duration, Instant};

/// The length of a write and of a read: two packets of the largest MTU. Two ends in one process
/// still fit under a locked-memory limit of 64 KiB.
pub const LONGEST: usize = 8192;

/// One for the small packet, and one for each MTU.
const RECEIVES: u32 = 6;

/// Each message has the pattern of its `number`.
pub struct End {
    pub qp: QueuePair,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// The source of sends and writes, and the sink of reads.
    scratch: Region,
    /// What the peer sends to, writes and reads.
    exposed: Region,
}

fn message(number: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    pattern::generate(number, &mut bytes);
    bytes
}

fn finish(cq: &mut CompletionQueue) -> Result<usize> {
    let completion = cq.wait(DEVICE_PATIENCE)?.next();
    Ok(completion.with_context(|| format!("nothing completed in {DEVICE_PATIENCE:?}"))?.result()?)
}

impl End {
    /// Its receives are posted, as iWARP needs before it connects.
    pub fn new(context: &Context, path: ConnectOptions) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let (sends, receives) = (context.create_cq(1)?, context.create_cq(RECEIVES)?);
        let builder = pd.rc_queue_pair(&sends).recv_cq(&receives).options(path);
        let mut qp = builder.send_depth(1).recv_depth(RECEIVES).build()?;
        // iWARP adapters place a read's data as a remote write.
        let scratch = pd.region(LONGEST, Access::REMOTE_WRITE)?;
        let exposed = pd.region(LONGEST, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        for _ in 0..RECEIVES {
            qp.post_recv(exposed.clone(), 0)?;
        }
        Ok(Self { qp, sends, receives, scratch, exposed })
    }

    pub fn exposed(&self) -> Result<RemoteRegion> {
        Ok(self.exposed.remote()?)
    }

    fn source(&self, number: u64, length: usize) -> Result<Region> {
        let source = self.scratch.slice(..length)?;
        source.write(0, &message(number, length))?;
        Ok(source)
    }

    pub fn send(&mut self, number: u64, length: usize) -> Result<()> {
        self.qp.post_send(self.source(number, length)?, 0)?;
        finish(&mut self.sends).map(drop)
    }

    pub fn receive(&mut self, number: u64, length: usize) -> Result<()> {
        let received = finish(&mut self.receives)?;
        let bytes = self.exposed.to_vec();
        ensure!(bytes.get(..received) == Some(&message(number, length)), "other bytes arrived");
        Ok(())
    }

    pub fn write(&mut self, number: u64, to: RemoteRegion) -> Result<()> {
        self.qp.post_write(self.source(number, LONGEST)?, to, 0)?;
        finish(&mut self.sends).map(drop)
    }

    /// On iWARP, a write may complete before it arrives.
    pub fn await_write(&self, number: u64) -> Result<()> {
        let (expected, deadline) = (message(number, LONGEST), Instant::now() + DEVICE_PATIENCE);
        while self.exposed.to_vec() != expected {
            ensure!(Instant::now() < deadline, "the write completed, but its bytes never arrived");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn read(&mut self, number: u64, from: RemoteRegion) -> Result<()> {
        let sink = self.source(!number, LONGEST)?;
        self.qp.post_read(sink.clone(), from, 0)?;
        finish(&mut self.sends)?;
        ensure!(sink.to_vec() == message(number, LONGEST), "the read brought other bytes");
        Ok(())
    }
}
